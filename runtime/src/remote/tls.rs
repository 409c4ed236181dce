//! TLS settings from PEM files.

use std::fmt::Display;
use std::path::Path;
use std::sync::Arc;

use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ClientConfig, RootCertStore, ServerConfig};

use crate::{Error, Result};

pub(super) fn server(chain: &Path, key: &Path) -> Result<Arc<ServerConfig>> {
    let certificates = certificates(chain)?;
    let secret = PrivateKeyDer::from_pem_file(key).map_err(|why| unusable(key, "key", why))?;
    ServerConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()
        .and_then(|config| config.with_no_client_auth().with_single_cert(certificates, secret))
        .map(Arc::new)
        .map_err(|why| unusable(key, "key", why))
}

/// For a client that trusts only the certificates in a file, or else the public authorities.
pub(super) fn client(trusted: Option<&Path>) -> Result<Arc<ClientConfig>> {
    let mut roots = RootCertStore::empty();
    match trusted {
        Some(path) => (certificates(path)?.into_iter().try_for_each(|root| roots.add(root)))
            .map_err(|why| unusable(path, "certificate", why))?,
        None => roots.extend(webpki_roots::TLS_SERVER_ROOTS.iter().cloned()),
    }
    let config = ClientConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()
        .map_err(|why| Error::connection(why.to_string()))?;
    Ok(Arc::new(config.with_root_certificates(roots).with_no_client_auth()))
}

/// rustls discourages ring, which has no post-quantum key exchange, but it builds far faster.
#[allow(deprecated)]
fn provider() -> Arc<CryptoProvider> {
    rustls::crypto::ring::default_provider().into()
}

fn certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>> {
    match CertificateDer::pem_file_iter(path).and_then(Iterator::collect::<Result<Vec<_>, _>>) {
        Ok(found) if found.is_empty() => Err(unusable(path, "certificate", "it holds none in PEM")),
        found => found.map_err(|why| unusable(path, "certificate", why)),
    }
}

fn unusable(path: &Path, what: &str, why: impl Display) -> Error {
    Error::input(format!("cannot use {} as a TLS {what}: {why}", path.display()))
}
