//! TLS toward clients and toward servers, built from the settings.

mod binding;
mod certificate;
mod clients;
mod pem;
mod subject;
#[cfg(test)]
mod tests;
mod trust;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustls::pki_types::PrivateKeyDer;
use rustls::server::NoServerSessionStorage;
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{ClientConfig, ServerConfig};
use tokio_rustls::{TlsAcceptor, TlsConnector};

pub use self::binding::end_point;
use self::certificate::Certificate;
use self::clients::ClientVerifier;
pub use self::pem::TlsError;
pub use self::subject::Subject;
use self::trust::{Authorities, Trust, provider};
use crate::config::{ListenerTls, ServerTls, TlsMode};

/// TLS toward clients, with the channel binding of the very certificate that it presents.
pub struct Listener {
    acceptor: TlsAcceptor,
    end_point: Option<Vec<u8>>,
}

impl Listener {
    /// Accepts clients that ask for `alpn`, or for no protocol at all.
    pub fn new(settings: &ListenerTls, alpn: &[u8]) -> Result<Self, TlsError> {
        let identity = configured_identity(&settings.cert, &settings.key)?.map_or_else(self_signed, Ok)?;
        let end_point = end_point(identity.end_entity_cert()?);
        Ok(Self { acceptor: accepting(identity, settings, alpn)?, end_point })
    }

    pub fn acceptor(&self) -> &TlsAcceptor {
        &self.acceptor
    }

    pub fn end_point(&self) -> Option<&[u8]> {
        self.end_point.as_deref()
    }
}

/// For a protocol that has no channel binding.
pub fn acceptor(settings: &ListenerTls, alpn: &[u8]) -> Result<TlsAcceptor, TlsError> {
    Listener::new(settings, alpn).map(|listener| listener.acceptor)
}

fn accepting(identity: CertifiedKey, settings: &ListenerTls, alpn: &[u8]) -> Result<TlsAcceptor, TlsError> {
    let builder = ServerConfig::builder_with_provider(provider().into()).with_safe_default_protocol_versions()?;
    let builder = match &settings.clients {
        Some(clients) => builder.with_client_cert_verifier(Arc::new(ClientVerifier::load(&clients.ca)?)),
        None => builder.with_no_client_auth(),
    };
    let mut config = builder.with_cert_resolver(Arc::new(SingleCertAndKey::from(identity)));
    config.alpn_protocols = protocols(alpn);
    // Postgres resumes no sessions either, so its drivers expect no ticket. A resumed session would also outlive the
    // certificates that it was bound to and checked against.
    config.send_tls13_tickets = 0;
    config.session_storage = Arc::new(NoServerSessionStorage {});
    Ok(Arc::new(config).into())
}

/// Connects with the checks of libpq's `sslmode`. `None` means no TLS.
pub fn connector(settings: &ServerTls, alpn: &[u8]) -> Result<Option<TlsConnector>, TlsError> {
    let ca = settings.ca.as_deref();
    let trust = match (settings.mode, ca) {
        (TlsMode::Disable, _) => return Ok(None),
        (TlsMode::Prefer, _) | (TlsMode::Require, None) => Trust::Anyone,
        (TlsMode::Require | TlsMode::VerifyCa, _) => Trust::Chain(Authorities::load(ca)?),
        (TlsMode::VerifyFull, _) => Trust::ChainAndName(Authorities::load(ca)?),
    };
    let builder = ClientConfig::builder_with_provider(provider().into())
        .with_safe_default_protocol_versions()?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(trust));
    let mut config = match configured_identity(&settings.cert, &settings.key)? {
        Some(identity) => builder.with_client_cert_resolver(Arc::new(SingleCertAndKey::from(identity))),
        None => builder.with_no_client_auth(),
    };
    config.alpn_protocols = protocols(alpn);
    Ok(Some(Arc::new(config).into()))
}

fn protocols(alpn: &[u8]) -> Vec<Vec<u8>> {
    Vec::from_iter((!alpn.is_empty()).then(|| alpn.to_vec()))
}

fn configured_identity(cert: &Option<PathBuf>, key: &Option<PathBuf>) -> Result<Option<CertifiedKey>, TlsError> {
    match (cert, key) {
        (Some(cert), Some(key)) => identity(cert, key).map(Some),
        (None, None) => Ok(None),
        (Some(half), None) | (None, Some(half)) => Err(TlsError::HalfPair(half.clone())),
    }
}

fn identity(cert: &Path, key: &Path) -> Result<CertifiedKey, TlsError> {
    let chain = pem::certificates(cert)?;
    let signer = pem::signing_key(key)?;
    // rustls's own check of the pair refuses version 1 certificates.
    let leaf = chain.first().and_then(|der| Certificate::parse(der).ok());
    if leaf.as_ref().map(Certificate::public_key) != signer.public_key() {
        return Err(TlsError::Mismatch { cert: cert.into(), key: key.into() });
    }
    Ok(CertifiedKey::new(chain, signer))
}

fn self_signed() -> Result<CertifiedKey, TlsError> {
    let made = rcgen::generate_simple_self_signed(["localhost".to_owned()])?;
    let key = PrivateKeyDer::Pkcs8(made.signing_key.serialize_der().into());
    Ok(CertifiedKey::from_der(vec![made.cert.into()], key, &provider())?)
}
