//! URLs: of HTTP endpoints, which print, and of servers, which hold passwords and do not.

use std::fmt;

use http::Uri;

use super::Secret;
use crate::config::read::{Node, Section, Setting, fingerprint};

#[derive(Clone, Debug, Default)]
pub struct HttpUrl(pub Uri);

impl Setting for HttpUrl {
    fn parse(node: &Node) -> Result<Self, String> {
        let uri = node.string().and_then(|text| text.trim().parse::<Uri>().ok());
        match uri.filter(|uri| matches!(uri.scheme_str(), Some("http" | "https"))) {
            None => Err("write a URL that starts with http:// or https://".into()),
            Some(uri) if uri.authority().is_some_and(|authority| authority.as_str().contains('@')) => {
                Err("take the password out of the URL, and use the dependency's bearer_token".into())
            }
            Some(uri) => Ok(Self(uri)),
        }
    }

    fn show(&self) -> String {
        self.to_string().show()
    }

    fn fingerprint(&self) -> u64 {
        fingerprint(&self.0)
    }
}

impl fmt::Display for HttpUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let url = self.0.to_string();
        // Webhooks often carry their key in the query.
        match url.split_once('?') {
            Some((path, _)) => write!(f, "{path}?<hidden>"),
            None => f.write_str(&url),
        }
    }
}

/// Reads the section's `url` or `url_file`, which must start with one of `schemes`.
pub fn server_url(section: &mut Section, schemes: [&str; 2]) -> Secret {
    let url = section.secret("url").unwrap_or_default();
    let key = if section.has("url_file") && !section.has("url") { "url_file" } else { "url" };
    section.ensure(
        schemes.iter().any(|scheme| url.expose().starts_with(scheme)),
        key,
        format!("give a URL that starts with {}", schemes.join(" or ")),
    );
    url
}
