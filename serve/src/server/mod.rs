//! The OpenAI protocol, over HTTP.

mod error;
mod request;
mod response;
mod routes;

use std::io::Write;
use std::net::{TcpListener, ToSocketAddrs};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use axum::Router;
use axum::http::StatusCode;
use error::Failure;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::server::graceful::GracefulShutdown;
use hyper_util::service::TowerToHyperService;

use crate::Result;
use crate::engine::Engine;
use crate::network::Network;
use crate::text::Vocabulary;

/// How long a client may take to send a request's headers, and then its body.
const PATIENCE: Duration = Duration::from_secs(30);
/// How long clients have to read their answers, once the last one is complete.
const GRACE: Duration = Duration::from_secs(5);

/// Where and how to serve. These are the flags of `serve`.
#[derive(Clone, clap::Args)]
#[non_exhaustive]
pub struct ServerOptions {
    /// Where to listen. Anything but loopback needs a key
    #[arg(long, default_value = "127.0.0.1:8000")]
    pub address: String,
    /// What clients must send as their API key
    #[arg(long, env = "TENSORWELD_API_KEY", hide_env_values = true, value_name = "KEY")]
    pub api_key: Option<String>,
    /// How many requests may wait beside those that run
    #[arg(long, default_value_t = 256)]
    pub queue: usize,
    /// The most bytes in a request's body
    #[arg(long, default_value_t = 4 << 20, value_name = "BYTES")]
    pub body_limit: usize,
}

/// A socket that will serve a model.
pub struct Server {
    listener: TcpListener,
    options: ServerOptions,
}

/// What the requests share.
struct Service {
    name: String,
    engine: Engine,
    vocabulary: Arc<Vocabulary>,
    key: Option<String>,
    body_limit: usize,
    started: u64,
}

impl Service {
    fn check_name(&self, name: &str) -> std::result::Result<(), Failure> {
        if name == self.name {
            return Ok(());
        }
        let why = format!("this server has the model `{}`, not `{name:.100}`", self.name);
        Err(Failure::new(StatusCode::NOT_FOUND, "model_not_found", why))
    }
}

impl Server {
    /// Takes the address, so that a mistake shows before a model is loaded.
    pub fn bind(options: ServerOptions) -> Result<Server> {
        let blame = |error| format!("cannot listen on {}: {error}", options.address);
        let addresses = Vec::from_iter(options.address.to_socket_addrs().map_err(blame)?);
        match &options.api_key {
            Some(key) if key.is_empty() || !key.bytes().all(|byte| byte.is_ascii_graphic()) => {
                return Err(
                    "the API key must be letters, digits and punctuation, and not empty".into()
                );
            }
            None if addresses.iter().any(|address| !address.ip().is_loopback()) => {
                let address = &options.address;
                return Err(format!("{address} is not loopback, so it needs a key: set TENSORWELD_API_KEY or --api-key").into());
            }
            _ => {}
        }
        Ok(Server { listener: TcpListener::bind(&addresses[..]).map_err(blame)?, options })
    }

    /// Serves the model under this name, until SIGTERM or an interrupt. Then it takes no more requests
    /// and lets the others finish, unless there is a second signal.
    pub fn run(self, name: &str, network: Box<dyn Network>, vocabulary: Vocabulary) -> Result<()> {
        let ServerOptions { api_key: key, queue, body_limit, .. } = self.options;
        let (engine, vocabulary) = (Engine::start(network, queue)?, Arc::new(vocabulary));
        let service = Arc::new(Service {
            name: name.to_owned(),
            engine,
            vocabulary,
            key,
            body_limit,
            started: seconds_now(),
        });
        // More would only take turns from the model's threads.
        let mut builder = tokio::runtime::Builder::new_multi_thread();
        builder
            .worker_threads(2)
            .max_blocking_threads(4)
            .enable_all()
            .build()?
            .block_on(serve(self.listener, service))
    }
}

async fn serve(listener: TcpListener, service: Arc<Service>) -> Result<()> {
    let mut signals = signals()?;
    listener.set_nonblocking(true)?;
    eprintln!("listening on http://{}", listener.local_addr()?);
    let (listener, connections) =
        (tokio::net::TcpListener::from_std(listener)?, GracefulShutdown::new());
    let failure = tokio::select! {
        () = accept(listener, routes::router(service.clone()), &connections) => None,
        () = signals() => None,
        why = service.engine.failure() => Some(why),
    };
    let _ = writeln!(std::io::stderr(), "finishing the requests that have begun");
    tokio::select! {
        () = connections.shutdown() => {}
        () = abandon(&service.engine, failure.is_some()) => {}
        () = signals() => return Err("stopped before all requests had finished".into()),
    }
    failure.map_or(Ok(()), |why| Err(why.into()))
}

/// `axum::serve` would keep a connection that sends nothing for ever.
async fn accept(
    mut listener: tokio::net::TcpListener,
    router: Router,
    connections: &GracefulShutdown,
) {
    let mut http = hyper::server::conn::http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(PATIENCE);
    loop {
        let (stream, _) = axum::serve::Listener::accept(&mut listener).await;
        // A token is a small write, which must not wait for the next.
        let _ = stream.set_nodelay(true);
        let connection =
            http.serve_connection(TokioIo::new(stream), TowerToHyperService::new(router.clone()));
        tokio::spawn(connections.watch(connection));
    }
}

/// Waits until the only connections left are those whose clients do not read, which would never end.
async fn abandon(engine: &Engine, has_failed: bool) {
    if has_failed {
        return tokio::time::sleep(GRACE).await;
    }
    // A connection takes no further request now, so after this all have arrived or been refused.
    tokio::time::sleep(2 * PATIENCE).await;
    let progress = || engine.metrics.generated_tokens.get();
    loop {
        let before = progress();
        tokio::time::sleep(GRACE).await;
        if engine.metrics.running.get() == 0 && progress() == before {
            return;
        }
    }
}

/// A function that waits for the next request to stop.
#[cfg(unix)]
fn signals() -> Result<impl AsyncFnMut()> {
    use tokio::signal::unix::{SignalKind, signal};
    let (mut terminate, mut interrupt) =
        (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    Ok(async move || {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    })
}

#[cfg(not(unix))]
fn signals() -> Result<impl AsyncFnMut()> {
    Ok(async || _ = tokio::signal::ctrl_c().await)
}

fn seconds_now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_secs())
}
