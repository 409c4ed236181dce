//! The side that uses a model which runs elsewhere.

mod array;
mod http;
mod link;
mod model;

use std::env;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

pub(crate) use self::array::RemoteArray;
use self::http::Http;
pub(crate) use self::link::Connection;
pub(crate) use self::model::RemoteModel;
use super::tls;
use super::token::Token;
use crate::device::Place;
use crate::{Device, Error, Result};

const CERTIFICATE_SETTING: &str = "TENSORWELD_CERTIFICATE";

/// Connects to a [`Server`](super::Server) with options. Parsing the address as a [`Device`] does
/// so with the defaults.
#[derive(Debug)]
#[must_use]
pub struct Client {
    address: String,
    token: Result<Token>,
    certificate: Option<PathBuf>,
    timeout: Duration,
}

impl Client {
    /// `address` is `remote://host:port`, or `remotes://host:port` for TLS.
    pub fn new(address: &str) -> Client {
        let certificate = env::var_os(CERTIFICATE_SETTING).filter(|path| !path.is_empty());
        Client {
            address: address.to_owned(),
            token: Token::from_environment(),
            certificate: certificate.map(PathBuf::from),
            timeout: Duration::from_secs(120),
        }
    }

    /// The server's secret, in place of `TENSORWELD_TOKEN`.
    pub fn token(mut self, token: &str) -> Client {
        self.token = Token::new(token);
        self
    }

    /// Trusts the certificates in this PEM file alone, in place of those in
    /// `TENSORWELD_CERTIFICATE` or, without that, the public authorities.
    pub fn certificate(mut self, path: impl AsRef<Path>) -> Client {
        self.certificate = Some(path.as_ref().to_owned());
        self
    }

    /// How long one request may take. The default is two minutes.
    pub fn timeout(mut self, timeout: Duration) -> Client {
        self.timeout = timeout;
        self
    }

    /// The server's device. What it holds there is freed once the device, its clones, its models
    /// and its arrays have been dropped.
    pub fn connect(self) -> Result<Device> {
        // An address that is refused is not repeated, since it may have a password in it.
        let (authority, is_secure) = split(&self.address).ok_or_else(|| {
            Error::input(
                "a server's address is `remote://host:port`, or `remotes://host:port` for TLS",
            )
        })?;
        let connect = || {
            let tls = is_secure.then(|| tls::client(self.certificate.as_deref())).transpose()?;
            let http = Http::new(authority, tls, self.token?, self.timeout);
            Connection::open(self.address.clone(), http)
        };
        let connection = connect()
            .map_err(|error| error.during(format_args!("{} cannot be used", self.address)))?;
        Ok(Device(Place::Remote(Arc::new(connection))))
    }
}

/// `host:port`, and whether TLS is wanted.
fn split(address: &str) -> Option<(&str, bool)> {
    let (scheme, authority) = address.strip_suffix('/').unwrap_or(address).split_once("://")?;
    let secure = scheme.strip_prefix("remote").filter(|rest| matches!(*rest, "" | "s"))?;
    let (host, port) = authority.rsplit_once(':')?;
    let is_plain = host.chars().all(|c| c.is_ascii_alphanumeric() || ".-_[]:".contains(c));
    (is_plain && !host.is_empty() && port.parse::<u16>().is_ok())
        .then_some((authority, secure == "s"))
}
