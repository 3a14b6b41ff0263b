//! A throwaway certificate authority, and a certificate that it signed.

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};

pub struct Certificate {
    pub ca_pem: String,
    pub cert_pem: String,
    pub key_pem: String,
}

impl Certificate {
    /// A certificate for one host name or IP address.
    pub fn new(name: &str) -> Self {
        let mut authority = CertificateParams::default();
        authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        authority.distinguished_name.push(DnType::CommonName, "test authority");
        let authority = CertifiedIssuer::self_signed(authority, KeyPair::generate().unwrap()).unwrap();
        let key = KeyPair::generate().unwrap();
        let leaf = CertificateParams::new([name.to_owned()]).unwrap();
        Self {
            ca_pem: authority.pem(),
            cert_pem: leaf.signed_by(&key, &authority).unwrap().pem(),
            key_pem: key.serialize_pem(),
        }
    }
}
