//! The side that runs a model for clients.

mod board;
mod listener;
mod routes;
mod session;
mod sessions;

use std::net::{SocketAddr, TcpListener};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use self::board::Board;
use self::listener::Listener;
use self::sessions::Sessions;
use super::tls;
use super::token::Token;
use crate::builder::Recipe;
use crate::{Builder, Device, Error, Result};

/// Smaller requests could not hold a batch's own text.
const LEAST_REQUEST_BYTES: usize = 16 << 10;

/// Serves one model on one device. Each client gets instances of its own.
#[derive(Debug)]
#[must_use]
pub struct Server {
    recipe: Recipe,
    device: Device,
    address: String,
    token: Result<Token>,
    tls: Option<(PathBuf, PathBuf)>,
    limits: Limits,
}

#[derive(Clone, Copy, Debug)]
struct Limits {
    clients: usize,
    request_bytes: usize,
    lease: Duration,
}

/// What a running server's threads share.
struct Service {
    recipe: Recipe,
    device: Device,
    token: Token,
    limits: Limits,
    sessions: Sessions,
    board: Board,
}

/// A running server. Dropping it disconnects its clients and frees what they held.
#[derive(Debug)]
#[must_use = "dropping it stops the server; call `wait`"]
pub struct Serving {
    address: SocketAddr,
    is_stopped: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
}

impl Server {
    /// Clients choose their own seeds. If `model` has a checkpoint, they start from it.
    pub fn new<M>(model: Builder<M>, device: &Device) -> Server {
        Server {
            recipe: model.recipe,
            device: device.clone(),
            address: "7878".to_owned(),
            token: Token::from_environment(),
            tls: None,
            limits: Limits { clients: 8, request_bytes: 256 << 20, lease: Duration::from_secs(60) },
        }
    }

    /// Where to listen: `host:port`, or a port alone for loopback. The default is `127.0.0.1:7878`.
    pub fn address(mut self, address: &str) -> Server {
        self.address = address.to_owned();
        self
    }

    /// The secret that clients must give, in place of `TENSORWELD_TOKEN`.
    pub fn token(mut self, token: &str) -> Server {
        self.token = Token::new(token);
        self
    }

    /// Speaks TLS, with the certificate chain and the private key in these PEM files.
    pub fn tls(mut self, certificate: impl AsRef<Path>, key: impl AsRef<Path>) -> Server {
        self.tls = Some((certificate.as_ref().to_owned(), key.as_ref().to_owned()));
        self
    }

    /// How many clients may be connected at once. The default is 8.
    pub fn max_clients(mut self, clients: usize) -> Server {
        self.limits.clients = clients;
        self
    }

    /// Bounds one call's arguments, and one array. The default is 256 MiB. Checkpoints travel in
    /// parts, and may be larger.
    pub fn max_request_bytes(mut self, bytes: usize) -> Server {
        self.limits.request_bytes = bytes;
        self
    }

    /// How long a client may be out of reach before what it holds is freed. The default is a
    /// minute. A client that is merely idle keeps in touch by itself.
    pub fn lease(mut self, lease: Duration) -> Server {
        self.limits.lease = lease;
        self
    }

    /// Checks that the model loads, and starts listening on other threads.
    pub fn start(self) -> Result<Serving> {
        let Server { recipe, device, address, token, tls, limits } = self;
        if limits.clients == 0
            || limits.request_bytes < LEAST_REQUEST_BYTES
            || limits.lease < Duration::from_millis(100)
        {
            return Err(Error::input("a server needs at least 1 client, 16 KiB and a 0.1 s lease"));
        }
        if recipe.options.ranks.is_some() {
            return Err(Error::input("a rank of a job cannot be served"));
        }
        let token = token?;
        let tls = tls.map(|(chain, key)| tls::server(&chain, &key)).transpose()?;
        recipe.machine(&device, 0)?;

        let failed = |why| Error::connection(format!("cannot listen on `{address}`: {why}"));
        let socket = match address.trim_start_matches(':').parse::<u16>() {
            Ok(port) => TcpListener::bind(("127.0.0.1", port)),
            Err(_) => TcpListener::bind(address.as_str()),
        };
        let socket = socket.map_err(failed)?;
        let bound = socket.local_addr().map_err(failed)?;
        if tls.is_none() && !bound.ip().is_loopback() {
            eprintln!(
                "note: without TLS, the network can read the token and all that {bound} serves"
            );
        }
        let (sessions, board) = (Sessions::default(), Board::default());
        let service = Arc::new(Service { recipe, device, token, limits, sessions, board });
        let listener = Listener::new(socket, tls, service).map_err(failed)?;
        let is_stopped = Arc::new(AtomicBool::new(false));
        let flag = is_stopped.clone();
        let thread = thread::Builder::new().name("tensorweld-listen".to_owned());
        let thread = thread.spawn(move || listener.run(&flag)).map_err(failed)?;
        Ok(Serving { address: bound, is_stopped, thread: Some(thread) })
    }
}

impl Serving {
    /// Where it listens, with the port that the system chose if it was given 0.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Serves until the process ends.
    pub fn wait(self) -> ! {
        loop {
            thread::park();
        }
    }
}

impl Drop for Serving {
    fn drop(&mut self) {
        self.is_stopped.store(true, Relaxed);
        let _ = self.thread.take().map(JoinHandle::join);
    }
}
