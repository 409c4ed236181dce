//! Accepting connections.
//!
//! Each has a thread of its own, on which its requests' commands run too: handing them to another
//! thread would add two wake-ups to every round trip.

use std::io;
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use axum::Router;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use rustls::ServerConfig;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::runtime::{self, Runtime};
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;

use super::{Service, routes};

/// How often leases and the stop flag are looked at.
const TICK: Duration = Duration::from_millis(100);
/// How long a connection may go without a request.
const IDLE: Duration = Duration::from_secs(20);
/// Connections for browsers and tools, beyond the few that each client needs.
const SPARE_CONNECTIONS: usize = 64;

pub(super) struct Listener {
    socket: tokio::net::TcpListener,
    runtime: Runtime,
    tls: Option<Arc<ServerConfig>>,
    service: Arc<Service>,
}

impl Listener {
    pub fn new(
        socket: TcpListener,
        tls: Option<Arc<ServerConfig>>,
        service: Arc<Service>,
    ) -> io::Result<Listener> {
        socket.set_nonblocking(true)?;
        let runtime = new_runtime()?;
        let entered = runtime.enter();
        let socket = tokio::net::TcpListener::from_std(socket)?;
        drop(entered);
        Ok(Listener { socket, runtime, tls, service })
    }

    pub fn run(self, is_stopped: &AtomicBool) {
        let Service { sessions, limits, .. } = &*self.service;
        let most = limits.clients.saturating_mul(4).saturating_add(SPARE_CONNECTIONS);
        let router = routes::router(self.service.clone());
        let mut open: Vec<(TcpStream, JoinHandle<()>)> = Vec::new();
        while !is_stopped.load(Relaxed) {
            let accepted =
                self.runtime.block_on(async { timeout(TICK, self.socket.accept()).await });
            sessions.expire(limits.lease);
            open.retain(|(_, thread)| !thread.is_finished());
            match accepted {
                Ok(Ok((stream, _))) if open.len() < most => {
                    open.extend(stream.into_std().and_then(|own| self.spawn(own, router.clone())));
                }
                // Such as having no descriptors left, which passes as connections close.
                Ok(Err(_)) => thread::sleep(TICK),
                _ => {}
            }
        }
        for (stream, thread) in open {
            let _ = stream.shutdown(Shutdown::Both);
            let _ = thread.join();
        }
    }

    fn spawn(&self, stream: TcpStream, router: Router) -> io::Result<(TcpStream, JoinHandle<()>)> {
        stream.set_nodelay(true)?;
        let (kept, closer, tls) = (stream.try_clone()?, stream.try_clone()?, self.tls.clone());
        let serve = async move {
            let stream = tokio::net::TcpStream::from_std(stream)?;
            match tls.map(TlsAcceptor::from) {
                Some(tls) => converse(timeout(IDLE, tls.accept(stream)).await??, router).await,
                None => converse(stream, router).await,
            }
        };
        let thread = thread::Builder::new().name("tensorweld-serve".to_owned()).spawn(move || {
            // A connection that fails is its client's to report.
            let _ = new_runtime().and_then(|runtime| runtime.block_on(serve));
            let _ = closer.shutdown(Shutdown::Both);
        });
        Ok((kept, thread?))
    }
}

async fn converse(stream: impl AsyncRead + AsyncWrite + Unpin, router: Router) -> io::Result<()> {
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(IDLE);
    let served = http.serve_connection(TokioIo::new(stream), TowerToHyperService::new(router));
    served.await.map_err(io::Error::other)
}

fn new_runtime() -> io::Result<Runtime> {
    runtime::Builder::new_current_thread().enable_all().build()
}
