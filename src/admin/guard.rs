//! Who may use the guarded routes: whoever has the token or, if there is none, this machine's own programs.

use std::net::IpAddr;

use axum::http::header::{AUTHORIZATION, HOST, ORIGIN, REFERER, WWW_AUTHENTICATE};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, HeaderName, HeaderValue, Method, StatusCode};
use axum::response::{AppendHeaders, IntoResponse, Response};
use base64::prelude::{BASE64_STANDARD, Engine};

use crate::config::Secret;

const BEARER_CHALLENGE: &str = r#"Bearer realm="riprap""#;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Denial {
    NoToken,
    NotLoopback,
    ForeignHost,
    CrossSite,
}

/// `ends` are the addresses of the connection's two ends.
pub fn check(token: Option<&Secret>, ends: [IpAddr; 2], method: &Method, headers: &HeaderMap) -> Result<(), Denial> {
    match token {
        // No page can make a browser add this header.
        Some(token) if credentials(headers, "bearer").is_some_and(|given| token.is(given)) => Ok(()),
        // A browser does add a password that it remembers, whichever page asks. But an alert's link must work.
        Some(_) if is_cross_site(headers) && !is_followed_link(method, headers) => Err(Denial::CrossSite),
        Some(token) if password(headers).is_some_and(|given| token.is(&given)) => Ok(()),
        Some(_) => Err(Denial::NoToken),
        // Istio's sidecar passes other hosts' connections on from 127.0.0.6, but to the address that they asked for.
        None if !ends.into_iter().all(is_loopback) || is_forwarded(headers) => Err(Denial::NotLoopback),
        // A site can point its own name at 127.0.0.1, and then its requests are not cross-site.
        None if !headers.get_all(HOST).iter().all(names_loopback) => Err(Denial::ForeignHost),
        None if is_cross_site(headers) || !is_own(headers, REFERER) => Err(Denial::CrossSite),
        None => Ok(()),
    }
}

fn credentials<'a>(headers: &'a HeaderMap, scheme: &str) -> Option<&'a [u8]> {
    let (given, rest) = headers.get(AUTHORIZATION)?.as_bytes().split_at_checked(scheme.len())?;
    (given.eq_ignore_ascii_case(scheme.as_bytes()) && rest.starts_with(b" ")).then(|| rest.trim_ascii())
}

/// Of Basic authentication, whatever the user's name.
fn password(headers: &HeaderMap) -> Option<Vec<u8>> {
    let pair = BASE64_STANDARD.decode(credentials(headers, "basic")?).ok()?;
    pair.splitn(2, |&byte| byte == b':').nth(1).map(|password| password.trim_ascii().to_vec())
}

/// Browsers send `Sec-Fetch-Site` only to HTTPS and loopback, but `Origin` with every POST.
fn is_cross_site(headers: &HeaderMap) -> bool {
    headers.get_all("sec-fetch-site").iter().any(|site| site != "same-origin" && site != "none")
        || !is_own(headers, ORIGIN)
}

/// Whether the URL in the header `name`, if there is one, has the host that was asked for.
fn is_own(headers: &HeaderMap, name: HeaderName) -> bool {
    headers.get_all(name).iter().all(|url| {
        let host = url.as_bytes().split(|&byte| byte == b'/').nth(2);
        host.zip(headers.get(HOST)).is_some_and(|(host, own)| host.eq_ignore_ascii_case(own.as_bytes()))
    })
}

/// It changes nothing, and the linking page cannot read the answer.
fn is_followed_link(method: &Method, headers: &HeaderMap) -> bool {
    method == Method::GET && headers.get("sec-fetch-dest").is_some_and(|target| target == "document")
}

/// Whether an HTTP proxy on this host says that its client is on another.
fn is_forwarded(headers: &HeaderMap) -> bool {
    let parts = |name: &'static str| {
        let parts = headers.get_all(name).into_iter().flat_map(|it| it.as_bytes().split(|byte| b",;".contains(byte)));
        parts.map(|part| String::from_utf8_lossy(part).trim().replace('"', "").to_ascii_lowercase())
    };
    let standard = parts("forwarded").filter_map(|part| part.strip_prefix("for=").map(String::from));
    let mut clients = standard.chain(parts("x-forwarded-for")).chain(parts("x-real-ip"));
    clients.any(|client| !client.parse().is_ok_and(is_loopback) && !names_loopback(&client))
}

fn is_loopback(ip: IpAddr) -> bool {
    ip.to_canonical().is_loopback()
}

/// `host` may have a port.
fn names_loopback(host: &impl AsRef<[u8]>) -> bool {
    Authority::try_from(host.as_ref()).is_ok_and(|authority| {
        let host = authority.host().trim_matches(['[', ']']);
        host.eq_ignore_ascii_case("localhost") || host.parse().is_ok_and(is_loopback)
    })
}

impl Denial {
    /// Offers no Basic authentication, for which a browser would hold the request and ask for a password.
    pub fn without_prompt(self) -> Response {
        let mut response = self.into_response();
        if self == Self::NoToken {
            response.headers_mut().insert(WWW_AUTHENTICATE, HeaderValue::from_static(BEARER_CHALLENGE));
        }
        response
    }
}

impl IntoResponse for Denial {
    fn into_response(self) -> Response {
        let why = match self {
            Self::NoToken => {
                let schemes = [BEARER_CHALLENGE, r#"Basic realm="riprap", charset="UTF-8""#];
                let how = "send the admin token as `Authorization: Bearer`, or in a browser as the password\n";
                return (StatusCode::UNAUTHORIZED, AppendHeaders(schemes.map(|it| (WWW_AUTHENTICATE, it))), how)
                    .into_response();
            }
            Self::NotLoopback => "this route serves only loopback; set admin.token to use it from elsewhere\n",
            Self::ForeignHost => "ask for localhost or 127.0.0.1; set admin.token to use another name\n",
            Self::CrossSite => "another site sent this request; to open the page, enter its address yourself\n",
        };
        (StatusCode::FORBIDDEN, why).into_response()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn decide(token: Option<&str>, address: &str, headers: &[(&str, &str)]) -> Result<(), Denial> {
        let headers = headers.iter().map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap()));
        let ends = [address, "127.0.0.1"].map(|end| end.parse().unwrap());
        check(token.map(|it| it.to_owned().into()).as_ref(), ends, &Method::GET, &headers.collect())
    }

    #[test]
    fn without_a_token_only_loopback_is_served_whatever_the_request_claims() {
        for address in ["127.0.0.1", "127.8.8.8", "::1", "::ffff:127.0.0.1"] {
            assert_eq!(decide(None, address, &[]), Ok(()), "{address}");
        }
        let claims = [("host", "127.0.0.1:9930"), ("x-forwarded-for", "127.0.0.1"), ("authorization", "Bearer ")];
        for address in ["10.0.0.7", "::ffff:10.0.0.7", "fd00::1"] {
            assert_eq!(decide(None, address, &claims), Err(Denial::NotLoopback), "{address}");
        }
    }

    #[test]
    fn without_a_token_a_proxy_may_pass_on_only_clients_on_loopback() {
        for header in [
            ("x-forwarded-for", "127.0.0.1, ::1"),
            ("x-real-ip", "::ffff:127.0.0.1"),
            ("forwarded", r#"for="[::1]:4711";proto=https;by=10.0.0.7"#),
        ] {
            assert_eq!(decide(None, "127.0.0.1", &[header]), Ok(()), "{header:?}");
        }
        for header in [
            ("x-forwarded-for", "127.0.0.1, 10.0.0.7"),
            ("x-real-ip", "fd00::1"),
            ("forwarded", "proto=http; For=10.0.0.7"),
            ("forwarded", "for=unknown"),
        ] {
            assert_eq!(decide(None, "127.0.0.1", &[header]), Err(Denial::NotLoopback), "{header:?}");
        }
    }

    #[test]
    fn without_a_token_the_host_must_name_loopback() {
        for host in ["localhost", "LOCALHOST:9930", "127.0.0.1:1", "[::1]:9930"] {
            assert_eq!(decide(None, "::1", &[("host", host)]), Ok(()), "{host}");
        }
        for host in ["evil.example", "localhost.evil.example:9930", "127.0.0.1.evil.example", "0.0.0.0:9930", ""] {
            assert_eq!(decide(None, "::1", &[("host", host)]), Err(Denial::ForeignHost), "{host}");
        }
    }

    #[test]
    fn the_token_serves_any_address_and_name_and_nothing_else_does() {
        let ask = |value| decide(Some("a:b"), "10.0.0.7", &[("host", "riprap.internal"), ("authorization", value)]);
        for right in ["Bearer a:b", "bearer  a:b", "Basic OmE6Yg==", "BASIC bWU6YTpi"] {
            assert_eq!(ask(right), Ok(()), "{right}");
        }
        for wrong in ["", "a:b", "Bearer", "Bearera:b", "Bearer a:", "Bearer a:bc", "Basic a:b", "Basic YTpi"] {
            assert_eq!(ask(wrong), Err(Denial::NoToken), "{wrong}");
        }
    }
}
