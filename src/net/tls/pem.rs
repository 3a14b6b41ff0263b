//! Reads certificates and keys from PEM files.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustls::crypto::ring::sign::any_supported_type;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::SigningKey;
use zeroize::Zeroizing;

use super::certificate::Certificate;
use crate::config::text_file;

#[derive(Debug, thiserror::Error)]
pub enum TlsError {
    #[error("cannot read {}: {cause}; check the path and its permissions", path.display())]
    Unreadable { path: PathBuf, cause: io::Error },
    #[error(
        "{} holds no certificate, or a damaged one; give a PEM file, with a BEGIN CERTIFICATE line",
        .0.display()
    )]
    Certificate(PathBuf),
    #[error(
        "{} holds no usable private key; give an RSA (2048 to 4096 bits), P-256, P-384 or Ed25519 \
         key as PEM with no passphrase, as `openssl pkey -in OLD -out NEW` writes it",
        .0.display()
    )]
    Key(PathBuf),
    #[error(
        "the key in {} does not belong to the first certificate in {}; \
         give the matching pair, with riprap's own certificate first",
        key.display(), cert.display()
    )]
    Mismatch { cert: PathBuf, key: PathBuf },
    #[error("{} is only half of a pair; set both `cert` and `key`, or neither", .0.display())]
    HalfPair(PathBuf),
    #[error("this system has no root certificates; install them, or set `ca`")]
    NoSystemRoots,
    #[error("cannot make a self-signed certificate: {0}; set `cert` and `key`")]
    SelfSigned(#[from] rcgen::Error),
    #[error("cannot set up TLS: {0}")]
    Library(#[from] rustls::Error),
}

/// At least one certificate, each well formed.
pub fn certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>, TlsError> {
    CertificateDer::pem_slice_iter(&read(path)?)
        .map(|der| der.ok().filter(|der| Certificate::parse(der).is_ok()))
        .collect::<Option<Vec<_>>>()
        .filter(|all| !all.is_empty())
        .ok_or_else(|| TlsError::Certificate(path.into()))
}

/// The parser's own error is dropped, because it can quote the file.
pub fn signing_key(path: &Path) -> Result<Arc<dyn SigningKey>, TlsError> {
    PrivateKeyDer::from_pem_slice(&read(path)?)
        .ok()
        .and_then(|der| any_supported_type(&Zeroizing::new(der)).ok())
        .ok_or_else(|| TlsError::Key(path.into()))
}

/// A byte-order mark hides the section after it, and joining files puts marks in the middle.
/// PEM is ASCII, so everything else can go.
fn read(path: &Path) -> Result<Zeroizing<Vec<u8>>, TlsError> {
    let mut text = text_file::read(path).map_err(|cause| TlsError::Unreadable { path: path.into(), cause })?;
    text.retain(u8::is_ascii);
    Ok(text)
}
