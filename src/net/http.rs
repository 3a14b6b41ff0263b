//! The HTTP client, as every caller wants it: no redirects, no proxy, and errors that name their cause.

use std::error::Error;
use std::path::PathBuf;

use reqwest::redirect::Policy;
use reqwest::{Client, ClientBuilder};

use super::tls::{self, TlsError};
use crate::config::{ServerTls, TlsMode};

pub fn client(is_https: bool, ca: Option<PathBuf>) -> Result<ClientBuilder, TlsError> {
    // Plain HTTP must not need the system's root certificates, which a small image may lack.
    let mode = if is_https { TlsMode::VerifyFull } else { TlsMode::Require };
    let client = Client::builder().redirect(Policy::none()).no_proxy().user_agent("riprap");
    Ok(match tls::connector(&ServerTls::new(mode, ca), b"")? {
        Some(connector) => client.tls_backend_preconfigured(rustls::ClientConfig::clone(connector.config())),
        None => client,
    })
}

/// The URL may hold a key, and the innermost error is the one that names the cause.
pub fn cause(error: reqwest::Error) -> String {
    let error = error.without_url();
    let cause = std::iter::successors(Some(&error as &dyn Error), |&error| error.source()).last();
    cause.map(ToString::to_string).unwrap_or_default()
}
