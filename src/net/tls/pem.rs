//! Reads certificates and keys from PEM files.

use std::{fs, path::Path, sync::Arc};

use rustls::{
    crypto::ring::sign::any_supported_type,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    sign::SigningKey,
};
use zeroize::Zeroizing;

use super::{TlsError, certificate::Certificate};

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
    let mut text =
        fs::read(path).map(Zeroizing::new).map_err(|cause| TlsError::Unreadable { path: path.into(), cause })?;
    text.retain(u8::is_ascii);
    Ok(text)
}
