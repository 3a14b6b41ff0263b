//! Checks the certificate that a client presents. Whether it had to present one is decided at its login.

use std::path::Path;

use rustls::client::danger::HandshakeSignatureValid;
use rustls::pki_types::{CertificateDer, UnixTime};
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::{DigitallySignedStruct, DistinguishedName, Error, SignatureScheme};

use super::pem::TlsError;
use super::trust::{self, Authorities};

#[derive(Debug)]
pub struct ClientVerifier {
    authorities: Authorities,
    subjects: Vec<DistinguishedName>,
}

impl ClientVerifier {
    pub fn load(ca: &Path) -> Result<Self, TlsError> {
        let authorities = Authorities::load(Some(ca))?;
        Ok(Self { subjects: authorities.subjects(), authorities })
    }
}

impl ClientCertVerifier for ClientVerifier {
    /// A cancel comes without a certificate, and a refusal at login can say what is missing.
    fn client_auth_mandatory(&self) -> bool {
        false
    }

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &self.subjects
    }

    fn verify_client_cert(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        now: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        let outcome = self.authorities.check_client(leaf, intermediates, now);
        outcome.inspect_err(|error| tracing::info!(%error, "refused a client's certificate"))?;
        Ok(ClientCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        trust::check_tls12_signature(message, leaf, signed)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        trust::check_tls13_signature(message, leaf, signed)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        trust::schemes()
    }
}
