//! Decides whether a certificate comes from a trusted authority, and whether a server's will do for the configured mode.

use std::path::Path;
use std::sync::{Arc, LazyLock};

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{verify_server_cert_signed_by_trust_anchor, verify_server_name};
use rustls::crypto::{CryptoProvider, WebPkiSupportedAlgorithms, ring, verify_tls13_signature_with_raw_key};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::WebPkiClientVerifier;
use rustls::{CertificateError, DigitallySignedStruct, DistinguishedName, Error, RootCertStore, SignatureScheme};

use super::certificate::Certificate;
use super::pem::{self, TlsError};

const MAX_INTERMEDIATES: usize = 6;

static ALGORITHMS: LazyLock<WebPkiSupportedAlgorithms> = LazyLock::new(|| provider().signature_verification_algorithms);

/// rustls deprecates ring for having no post-quantum key exchange.
#[allow(deprecated)]
pub fn provider() -> CryptoProvider {
    ring::default_provider()
}

#[derive(Debug)]
pub enum Trust {
    Anyone,
    Chain(Authorities),
    ChainAndName(Authorities),
}

#[derive(Debug)]
pub struct Authorities {
    roots: Arc<RootCertStore>,
    /// The `ca` file's certificates. The system's roots get none of the leniency that these do.
    listed: Vec<CertificateDer<'static>>,
}

impl Authorities {
    pub fn load(ca: Option<&Path>) -> Result<Self, TlsError> {
        let mut roots = RootCertStore::empty();
        let Some(path) = ca else {
            roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
            if roots.is_empty() {
                return Err(TlsError::NoSystemRoots);
            }
            return Ok(Self { roots: roots.into(), listed: Vec::new() });
        };
        let listed = pem::certificates(path)?;
        for der in &listed {
            roots.add(der.clone()).map_err(|_| TlsError::Certificate(path.into()))?;
        }
        Ok(Self { roots: roots.into(), listed })
    }

    pub fn subjects(&self) -> Vec<DistinguishedName> {
        self.roots.subjects()
    }

    pub fn check_client(
        &self,
        der: &CertificateDer,
        intermediates: &[CertificateDer],
        now: UnixTime,
    ) -> Result<(), Error> {
        let leaf = Certificate::parse(der)?;
        if self.listed.contains(der) {
            return leaf.check_dates(now);
        }
        if leaf.is_version_1() || leaf.is_plain_authority() {
            return self.check_signatures(leaf, intermediates, now);
        }
        let verifier = WebPkiClientVerifier::builder_with_provider(self.roots.clone(), provider().into()).build();
        let verifier = verifier.map_err(|error| Error::General(error.to_string()))?;
        verifier.verify_client_cert(der, intermediates, now).map(drop)
    }

    /// Follows the chain of a certificate that OpenSSL takes and rustls does not, in the order in which it was sent.
    fn check_signatures<'a>(
        &self,
        mut certificate: Certificate<'a>,
        intermediates: &'a [CertificateDer],
        now: UnixTime,
    ) -> Result<(), Error> {
        let mut issuers = intermediates.iter().take(MAX_INTERMEDIATES).enumerate();
        while !self.issued_directly(&certificate) {
            certificate.check_dates(now)?;
            let (below, issuer) = issuers.next().ok_or(CertificateError::UnknownIssuer)?;
            let issuer = Certificate::parse(issuer)?;
            if !(issuer.may_issue(below) && issuer.issued_freely(&certificate, ALGORITHMS.all)) {
                return Err(CertificateError::UnknownIssuer.into());
            }
            certificate = issuer;
        }
        certificate.check_dates(now)
    }

    fn check_chain(&self, der: &CertificateDer, intermediates: &[CertificateDer], now: UnixTime) -> Result<(), Error> {
        let leaf = Certificate::parse(der)?;
        if self.listed.contains(der) || (leaf.is_version_1() && self.issued_directly(&leaf)) {
            return leaf.check_dates(now);
        }
        let leaf = der.try_into()?;
        verify_server_cert_signed_by_trust_anchor(&leaf, &self.roots, intermediates, now, ALGORITHMS.all)
    }

    fn check_name(&self, der: &CertificateDer<'_>, server: &ServerName<'_>) -> Result<(), Error> {
        let leaf = Certificate::parse(der)?;
        // Name constraints are not checked against a common name, so it is believed only where
        // no intermediate could have had any.
        if leaf.has_only_common_name(server) && (self.listed.contains(der) || self.issued_directly(&leaf)) {
            return Ok(());
        }
        if leaf.is_version_1() {
            return Err(CertificateError::NotValidForName.into());
        }
        verify_server_name(&der.try_into()?, server)
    }

    fn issued_directly(&self, leaf: &Certificate<'_>) -> bool {
        let mut listed = self.listed.iter().filter_map(|der| Certificate::parse(der).ok());
        listed.any(|issuer| issuer.issued_freely(leaf, ALGORITHMS.all))
    }
}

impl ServerCertVerifier for Trust {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        server: &ServerName<'_>,
        _ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        if let Self::Chain(authorities) | Self::ChainAndName(authorities) = self {
            authorities.check_chain(leaf, intermediates, now)?;
        }
        if let Self::ChainAndName(authorities) = self {
            authorities.check_name(leaf, server)?;
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        check_tls12_signature(message, leaf, signed)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        check_tls13_signature(message, leaf, signed)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        schemes()
    }
}

/// rustls's own checks refuse version 1 certificates.
pub fn check_tls12_signature(
    message: &[u8],
    leaf: &CertificateDer<'_>,
    signed: &DigitallySignedStruct,
) -> Result<HandshakeSignatureValid, Error> {
    let leaf = Certificate::parse(leaf)?;
    let mut offered = ALGORITHMS.mapping.iter().filter(|(scheme, _)| *scheme == signed.scheme);
    if offered.any(|(_, algorithms)| leaf.signed(message, signed.signature(), algorithms)) {
        Ok(HandshakeSignatureValid::assertion())
    } else {
        Err(CertificateError::BadSignature.into())
    }
}

pub fn check_tls13_signature(
    message: &[u8],
    leaf: &CertificateDer<'_>,
    signed: &DigitallySignedStruct,
) -> Result<HandshakeSignatureValid, Error> {
    let leaf = Certificate::parse(leaf)?;
    verify_tls13_signature_with_raw_key(message, &leaf.public_key(), signed, &ALGORITHMS)
}

pub fn schemes() -> Vec<SignatureScheme> {
    ALGORITHMS.supported_schemes()
}
