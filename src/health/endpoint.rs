//! Calling an HTTP service, and reading what its answer means.

use std::borrow::Cow;
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;
use reqwest::header::RETRY_AFTER;
use reqwest::{Client, Method, RequestBuilder, Response, StatusCode};
use url::Url;

use crate::config::{self, HttpUrl, Secret};
use crate::net::http;
use crate::net::tls::TlsError;

/// For an endpoint with no dependency to give it one.
const TIMEOUT: Duration = Duration::from_secs(30);
/// How much of an answer is read.
const MAX_BODY: usize = 1 << 20;
/// How much of a failure's body is kept.
const MAX_EXCERPT: usize = 512;
/// A shorter value in a query is no key, and hiding it would garble the excerpt.
const MIN_KEY: usize = 6;

#[derive(Debug, thiserror::Error)]
pub enum EndpointError {
    #[error(transparent)]
    Tls(#[from] TlsError),
    #[error("cannot set up the HTTP client: {0}")]
    Client(#[from] reqwest::Error),
}

#[derive(Clone, Debug, PartialEq)]
pub enum Answer {
    Done,
    /// The service is down or overloaded.
    Transient {
        why: String,
        retry_after: Option<Duration>,
    },
    /// Any other 5xx: it may be this request that the service cannot handle.
    Failed(StatusCode),
    Unauthorized,
    /// Any other 3xx or 4xx, which says nothing about the service's health.
    Refused(StatusCode),
}

/// The start of a response that was not a success.
#[derive(Clone, Debug, PartialEq)]
pub struct Excerpt {
    pub status: StatusCode,
    /// One line of text.
    pub body: String,
}

impl Excerpt {
    /// An error page may repeat the request, and so its `token` and any key in the query of its `url`.
    fn new(status: StatusCode, body: &[u8], token: Option<&str>, url: &Url) -> Self {
        let sent = url.query().unwrap_or_default().split('&').filter_map(|pair| pair.split_once('='));
        let sent = sent.map(|(_, value)| Cow::from(value));
        let values = sent.chain(url.query_pairs().map(|(_, value)| value)).filter(|value| value.len() >= MIN_KEY);
        let mut text = String::from_utf8_lossy(body);
        for secret in token.filter(|token| !token.is_empty()).map(Cow::from).into_iter().chain(values) {
            text = text.replace(&*secret, "<hidden>").into();
        }
        let text = text.trim();
        let start = text.get(..text.floor_char_boundary(MAX_EXCERPT)).unwrap_or_default();
        Self { status, body: start.replace(char::is_control, " ") }
    }
}

pub struct Endpoint {
    client: Client,
    url: String,
    token: Mutex<Option<Secret>>,
    transient_body: Option<String>,
}

impl Endpoint {
    pub fn new(url: &HttpUrl, dependency: Option<&config::Dependency>) -> Result<Self, EndpointError> {
        let mut client = http::client(url.0.starts_with("https:"), dependency.and_then(|it| it.ca.clone()))?;
        if let Some(timeout) = dependency.map_or(Some(TIMEOUT), |it| it.timeout.get()) {
            client = client.timeout(timeout);
        }
        Ok(Self {
            client: client.build()?,
            url: url.0.clone(),
            token: Mutex::new(dependency.and_then(|it| it.bearer_token.clone())),
            transient_body: dependency.and_then(|it| it.transient_body.clone()),
        })
    }

    /// The bearer token, as its file has it now.
    pub fn token(&self) -> Option<Secret> {
        let mut token = self.token.lock();
        token.iter_mut().for_each(Secret::refresh);
        token.clone()
    }

    pub fn request(&self, method: Method) -> RequestBuilder {
        self.client.request(method, &self.url)
    }

    pub async fn call(&self, mut request: RequestBuilder, token: Option<&Secret>) -> (Answer, Option<Excerpt>) {
        let token = token.map(Secret::expose);
        if let Some(token) = token {
            request = request.bearer_auth(token);
        }
        let answer = async { self.read(request.send().await?, token).await };
        answer.await.unwrap_or_else(|error| (Answer::Transient { why: http::cause(error), retry_after: None }, None))
    }

    async fn read(&self, mut response: Response, token: Option<&str>) -> reqwest::Result<(Answer, Option<Excerpt>)> {
        let status = response.status();
        let retry_after =
            response.headers().get(RETRY_AFTER).and_then(|value| delay(value.to_str().ok()?, SystemTime::now()));
        let transient = |why| Answer::Transient { why, retry_after };
        // Reading to the end also lets the connection be used again.
        let mut body = Vec::new();
        while body.len() < MAX_BODY {
            match response.chunk().await {
                Ok(Some(chunk)) => body.extend(chunk),
                Err(error) if status.is_success() && self.transient_body.is_some() => return Err(error),
                _ => break,
            }
        }
        let has_marker = |marker: &String| memchr::memmem::find(&body, marker.as_bytes()).is_some();
        let answer = match status.as_u16() {
            200..300 if self.transient_body.as_ref().is_some_and(has_marker) => {
                transient(format!("{status}, with transient_body"))
            }
            200..300 => Answer::Done,
            408 | 429 | 502..=504 => transient(status.to_string()),
            401 => Answer::Unauthorized,
            500.. => Answer::Failed(status),
            _ => Answer::Refused(status),
        };
        let excerpt = (answer != Answer::Done).then(|| Excerpt::new(status, &body, token, response.url()));
        Ok((answer, excerpt))
    }
}

/// A `Retry-After` is a number of seconds or a date.
fn delay(value: &str, now: SystemTime) -> Option<Duration> {
    let until_date = || httpdate::parse_http_date(value).ok()?.duration_since(now).ok();
    value.parse().ok().map(Duration::from_secs).or_else(until_date)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_excerpt_is_one_short_line_of_text_without_secrets() {
        let url = Url::parse("http://localhost/work?v=1&key=top%2Fsecret").unwrap();
        let excerpt = |body: &[u8]| Excerpt::new(StatusCode::BAD_REQUEST, body, Some("hush"), &url).body;
        assert_eq!(excerpt(b"?v=1&key=top%2Fsecret: top/secret"), "?v=1&key=<hidden>: <hidden>");
        assert_eq!(excerpt(b" no\r\n\x1b[0m\xff Bearer hush\n"), "no   [0m\u{fffd} Bearer <hidden>");
        assert_eq!(excerpt("€".repeat(1000).as_bytes()), "€".repeat(MAX_EXCERPT / 3));
    }

    #[test]
    fn a_key_with_an_equals_sign_is_hidden_whole() {
        let url = Url::parse("http://localhost/work?key=the%2Fstart=and%2Fend==").unwrap();
        let body = b"?key=the%2Fstart=and%2Fend== the/start=and/end==";
        assert_eq!(Excerpt::new(StatusCode::BAD_REQUEST, body, None, &url).body, "?key=<hidden> <hidden>");
    }

    #[test]
    fn retry_after_is_seconds_or_a_date() {
        let values = ["7", "Thu, 01 Jan 1970 00:01:00 GMT", "Thu, 01 Jan 1970 00:00:01 GMT", "soon"];
        let now = SystemTime::UNIX_EPOCH + Duration::from_secs(10);
        assert_eq!(values.map(|value| delay(value, now).map(|it| it.as_secs())), [Some(7), Some(50), None, None]);
    }
}
