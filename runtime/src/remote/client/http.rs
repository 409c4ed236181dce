//! Blocking requests to a server, made on the caller's thread.

use std::error::Error as StdError;
use std::io;
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use http_body_util::{BodyExt, Full};
use hyper::body::Bytes;
use hyper::client::conn::http1::{SendRequest, handshake};
use hyper::header::{AUTHORIZATION, HOST};
use hyper::{Request, StatusCode};
use hyper_util::rt::TokioIo;
use rustls::ClientConfig;
use rustls::pki_types::ServerName;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::runtime::{Builder, Handle, Runtime};
use tokio::time::timeout;
use tokio_rustls::TlsConnector;

use crate::remote::token::Token;
use crate::{Error, Result, lock};

/// The pauses before a request whose connection was dropped is made again.
const RETRIES: [Duration; 3] = [Duration::ZERO, Duration::from_millis(100), Duration::from_secs(1)];

type Sender = SendRequest<Full<Bytes>>;
type Attempt<T> = Result<T, Box<dyn StdError + Send + Sync>>;

pub(super) struct Http {
    /// `host:port`.
    authority: String,
    tls: Option<Arc<ClientConfig>>,
    token: Token,
    timeout: Duration,
    idle: Mutex<Vec<Channel>>,
}

/// A connection, and the runtime that drives it while a request is waited for.
struct Channel {
    runtime: Option<Runtime>,
    sender: Option<Sender>,
}

enum Failure {
    Dropped(Error),
    Final(Error),
}

impl Http {
    pub fn new(
        authority: &str,
        tls: Option<Arc<ClientConfig>>,
        token: Token,
        timeout: Duration,
    ) -> Http {
        Http { authority: authority.to_owned(), tls, token, timeout, idle: Mutex::default() }
    }

    /// Makes a request that has no body, and should take no longer than `limit`.
    pub fn brief(&self, method: &str, path: &str, limit: Duration) -> Result<Bytes> {
        // The server may have closed an idle connection.
        let retries = if lock(&self.idle).is_empty() { &[] } else { &RETRIES[..1] };
        self.persist(retries, || self.send(method, path, Bytes::new(), limit.min(self.timeout)))
    }

    /// Makes a request that is safe to repeat, and repeats it if its connection is dropped.
    pub fn put(&self, path: &str, body: Vec<u8>) -> Result<Bytes> {
        let body = Bytes::from(body);
        self.persist(&RETRIES, || self.send("PUT", path, body.clone(), self.timeout))
    }

    fn persist(
        &self,
        pauses: &[Duration],
        send: impl Fn() -> Result<Bytes, Failure> + Sync,
    ) -> Result<Bytes> {
        let attempts = || {
            let mut pauses = pauses.iter();
            loop {
                match send() {
                    Ok(reply) => return Ok(reply),
                    Err(Failure::Dropped(error)) => thread::sleep(*pauses.next().ok_or(error)?),
                    Err(Failure::Final(error)) => return Err(error),
                }
            }
        };
        if Handle::try_current().is_err() {
            return attempts();
        }
        // Tokio panics if a thread that runs the caller's runtime runs another.
        thread::scope(|scope| {
            let outcome = thread::Builder::new().spawn_scoped(scope, attempts).ok()?.join();
            outcome.ok()
        })
        .unwrap_or_else(|| Err(Error::connection("cannot start a thread for the request")))
    }

    fn send(
        &self,
        method: &str,
        path: &str,
        body: Bytes,
        limit: Duration,
    ) -> Result<Bytes, Failure> {
        let mut channel = lock(&self.idle).pop().unwrap_or(Channel { runtime: None, sender: None });
        let request = Request::builder().method(method).uri(path).header(HOST, &self.authority);
        let request = request.header(AUTHORIZATION, self.token.header()).body(Full::new(body));
        let exchange = || -> Attempt<_> {
            let runtime = match &mut channel.runtime {
                Some(runtime) => runtime,
                none => none.insert(Builder::new_current_thread().enable_all().build()?),
            };
            let exchange = self.exchange(&mut channel.sender, request?);
            runtime.block_on(async { timeout(limit, exchange).await }).ok().transpose()
        };
        match exchange() {
            Ok(Some((StatusCode::OK, reply))) => {
                lock(&self.idle).push(channel);
                Ok(reply)
            }
            Ok(Some((status, why))) => {
                let why = String::from_utf8_lossy(&why[..why.len().min(400)]);
                Err(Failure::Final(Error::connection(format!("the server says {status}: {why}"))))
            }
            Ok(None) => Err(Failure::Final(Error::connection(format!(
                "the server did not answer in time ({limit:?})"
            )))),
            Err(why) => {
                // Whatever cut this connection has probably cut the others.
                lock(&self.idle).clear();
                let (cause, hint) = (why.source().unwrap_or(&*why), hint(&*why));
                let message = format!("the connection failed: {cause}{hint}");
                Err(Failure::Dropped(Error::connection(message)))
            }
        }
    }

    async fn exchange(
        &self,
        sender: &mut Option<Sender>,
        request: Request<Full<Bytes>>,
    ) -> Attempt<(StatusCode, Bytes)> {
        let sender = match sender {
            Some(sender) => sender,
            none => none.insert(self.connect().await?),
        };
        sender.ready().await?;
        let response = sender.send_request(request).await?;
        Ok((response.status(), response.collect().await?.to_bytes()))
    }

    async fn connect(&self) -> Attempt<Sender> {
        let stream = TcpStream::connect(&self.authority).await?;
        stream.set_nodelay(true)?;
        let Some(tls) = self.tls.clone() else { return start(stream).await };
        let host = self.authority.rsplit_once(':').map_or("", |(host, _)| host);
        let name = ServerName::try_from(host.trim_matches(['[', ']']).to_owned())?;
        start(TlsConnector::from(tls).connect(name, stream).await?).await
    }
}

/// What to change, if only one of the two sides speaks TLS.
fn hint(failure: &(dyn StdError + 'static)) -> &'static str {
    let inner = failure.downcast_ref().and_then(io::Error::get_ref);
    if let Some(rustls::Error::InvalidMessage(_)) = inner.and_then(|own| own.downcast_ref()) {
        "; for a server without TLS, write `remote://`"
    } else if failure.downcast_ref().is_some_and(hyper::Error::is_parse) {
        "; for a server with TLS, write `remotes://`"
    } else {
        ""
    }
}

async fn start(stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static) -> Attempt<Sender> {
    let (sender, connection) = handshake(TokioIo::new(stream)).await?;
    tokio::spawn(connection);
    Ok(sender)
}

impl Drop for Channel {
    fn drop(&mut self) {
        // A plain drop would wait for a name lookup, and panic inside the caller's runtime.
        self.runtime.take().into_iter().for_each(Runtime::shutdown_background);
    }
}
