//! Reads the certificates that libpq takes and rustls does not: version 1, or named only by CN.
//!
//! The recipes in the Postgres manual make both kinds.

use rustls::pki_types::{ServerName, SignatureVerificationAlgorithm, SubjectPublicKeyInfoDer, UnixTime};
use rustls::{CertificateError, Error};
use webpki::RawPublicKeyEntity;
use x509_parser::prelude::{FromDer, ParsedExtension, X509Certificate, X509Extension, X509Version};

type Algorithms = [&'static dyn SignatureVerificationAlgorithm];

pub struct Certificate<'a>(X509Certificate<'a>);

impl<'a> Certificate<'a> {
    pub fn parse(der: &'a [u8]) -> Result<Self, Error> {
        match X509Certificate::from_der(der) {
            Ok(([], parsed)) => Ok(Self(parsed)),
            _ => Err(CertificateError::BadEncoding.into()),
        }
    }

    pub fn public_key(&self) -> SubjectPublicKeyInfoDer<'_> {
        self.0.public_key().raw.into()
    }

    /// Such a certificate has no extensions, so only its dates and its issuer are left to check.
    pub fn is_version_1(&self) -> bool {
        self.0.version() == X509Version::V1 && self.0.extensions().is_empty()
    }

    /// Whether it calls itself an authority, as all that `openssl req -x509` makes do, and limits its own use no further.
    pub fn is_plain_authority(&self) -> bool {
        let is_understood = |extension: &X509Extension<'_>| match extension.parsed_extension() {
            ParsedExtension::BasicConstraints(_) | ParsedExtension::KeyUsage(_) => true,
            ParsedExtension::ExtendedKeyUsage(_) => false,
            _ => !extension.critical,
        };
        self.0.is_ca() && self.0.extensions().iter().all(is_understood)
    }

    /// Whether it may head a chain that has this many authorities below it.
    pub fn may_issue(&self, below: usize) -> bool {
        let most = self.0.basic_constraints().ok().flatten().and_then(|limits| limits.value.path_len_constraint);
        self.is_plain_authority()
            && most.is_none_or(|most| below <= most as usize)
            && self.0.key_usage().is_ok_and(|usage| usage.is_none_or(|usage| usage.value.key_cert_sign()))
    }

    pub fn check_dates(&self, now: UnixTime) -> Result<(), Error> {
        let now = i64::try_from(now.as_secs()).unwrap_or(i64::MAX);
        match self.0.validity() {
            dates if now < dates.not_before.timestamp() => Err(CertificateError::NotValidYet.into()),
            dates if now > dates.not_after.timestamp() => Err(CertificateError::Expired.into()),
            _ => Ok(()),
        }
    }

    pub fn signed(&self, message: &[u8], signature: &[u8], algorithms: &Algorithms) -> bool {
        RawPublicKeyEntity::try_from(&self.public_key())
            .is_ok_and(|key| algorithms.iter().any(|&by| key.verify_signature(by, message, signature).is_ok()))
    }

    /// Whether this certificate signed `other`, and may do so for any name.
    pub fn issued_freely(&self, other: &Certificate<'_>, algorithms: &Algorithms) -> bool {
        let (body, signature) = (other.0.tbs_certificate.as_ref(), &other.0.signature_value.data);
        (self.0.is_ca() || self.is_version_1())
            && matches!(self.0.name_constraints(), Ok(None))
            && self.0.subject().as_raw() == other.0.issuer().as_raw()
            && self.signed(body, signature, algorithms)
    }

    /// The common name counts only where there are no alternative names (RFC 6125, 6.4.4).
    pub fn has_only_common_name(&self, server: &ServerName<'_>) -> bool {
        let common = self.0.subject().iter_common_name().next().and_then(|cn| cn.as_str().ok());
        let (Some(common), Ok(None)) = (common, self.0.subject_alternative_name()) else { return false };
        let host = server.to_str();
        match (common.strip_prefix("*."), server) {
            (Some(domain), ServerName::DnsName(_)) => {
                host.split_once('.').is_some_and(|(_, rest)| rest.eq_ignore_ascii_case(domain))
            }
            _ => host.eq_ignore_ascii_case(common),
        }
    }
}
