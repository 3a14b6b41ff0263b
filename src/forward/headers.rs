//! The HTTP headers that describe a message. Whatever a publisher wrote stays text, and within a size that servers accept.

use http::{HeaderMap, HeaderName, HeaderValue};
use percent_encoding::{AsciiSet, CONTROLS, NON_ALPHANUMERIC, percent_encode};
use serde_json::Value as Json;

use crate::amqp::parking::format;
use crate::amqp::wire::{Header, Property, Value};
use crate::amqp::{Message, RESENT_HEADER};

/// Tomcat and Jetty accept 8 KiB of headers, and Apache and hyper 100 of them. The rest is for the URL and the token.
const MAX_BYTES: usize = 6 << 10;
const MAX_HEADERS: usize = 64;
/// The colon, the space and the line end.
const OVERHEAD: usize = 4;

const ESCAPED_IN_VALUES: &AsciiSet = &CONTROLS.add(b'%');
const ESCAPED_IN_NAMES: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');

/// The prefix keeps a publisher from setting a header that means something to a server, such as `Authorization`.
const PREFIX: &str = "x-riprap-header-";
const OMITTED: &str = "x-riprap-headers-omitted";
/// W3C Trace Context and Baggage, which work only under their own names.
const TRACING: [&str; 3] = ["traceparent", "tracestate", "baggage"];
const PROPERTIES: [&str; 8] =
    ["message_id", "correlation_id", "reply_to", "type", "app_id", "timestamp", "priority", "content_encoding"];
const CODINGS: [&str; 7] = ["gzip", "x-gzip", "deflate", "br", "zstd", "compress", "x-compress"];

#[derive(Default)]
struct Headers {
    map: HeaderMap,
    bytes: usize,
    omitted: u32,
}

/// The most useful come first, since a header that no longer fits is left out.
pub(super) fn describe(message: &Message) -> HeaderMap {
    let (header, mut headers) = (Header::parse(message.header()).unwrap_or_default(), Headers::default());
    if let Some(content_type) = header.get(Property::ContentType) {
        headers.add("content-type", Value::string(content_type));
    }
    if let Some(coding) = header.get(Property::ContentEncoding).and_then(http_coding) {
        headers.add_encoded("content-encoding", &coding);
    }
    let origin = format::first_origin(message.origin(), message.header());
    headers.add("x-riprap-routing-key", Value::string(origin.routing_key));
    headers.add("x-riprap-exchange", Value::string(origin.exchange));
    for (name, value) in header.properties().filter(|(name, _)| PROPERTIES.contains(name)) {
        headers.add(&format!("x-riprap-{}", name.replace('_', "-")), value);
    }
    if let Some(value) = header.headers().get(RESENT_HEADER) {
        headers.add(RESENT_HEADER, value);
    }
    let own = || header.headers().entries().flatten().filter(|(name, _)| !name.starts_with(b"x-riprap-"));
    own().filter_map(tracing).for_each(|(name, value)| headers.add_encoded(name, value));
    for (name, value) in own().filter(|&entry| tracing(entry).is_none()) {
        headers.add(&format!("{PREFIX}{}", percent_encode(name, ESCAPED_IN_NAMES)), value);
    }
    headers.finish()
}

impl Headers {
    fn add(&mut self, name: &str, value: Value<'_>) {
        if value.bytes.len() > MAX_BYTES || self.map.len() >= MAX_HEADERS {
            self.omitted += 1;
            return;
        }
        let text = match value.as_string().ok_or_else(|| value.to_json()) {
            Ok(bytes) => encode(bytes),
            Err(Json::String(text)) => encode(text.as_bytes()),
            Err(json) => encode(json.to_string().as_bytes()),
        };
        self.add_encoded(name, &text);
    }

    fn add_encoded(&mut self, name: &str, value: &str) {
        let bytes = self.bytes + name.len() + value.len() + OVERHEAD;
        match (HeaderName::try_from(name), HeaderValue::try_from(value)) {
            (Ok(name), Ok(value)) if bytes <= MAX_BYTES && self.map.len() < MAX_HEADERS => {
                self.bytes = bytes;
                self.map.append(name, value);
            }
            _ => self.omitted += 1,
        }
    }

    fn finish(mut self) -> HeaderMap {
        if self.omitted > 0 {
            self.map.insert(OMITTED, self.omitted.into());
        }
        self.map
    }
}

/// HTTP drops the spaces around a value, so the outermost are encoded too.
fn encode(bytes: &[u8]) -> String {
    let text = percent_encode(bytes, ESCAPED_IN_VALUES).to_string();
    let text = text.strip_prefix(' ').map(|rest| format!("%20{rest}")).unwrap_or(text);
    text.strip_suffix(' ').map(|rest| format!("{rest}%20")).unwrap_or(text)
}

/// A tracing header has a percent-encoding of its own, so it is sent unchanged if it is printable.
fn tracing<'a>((name, value): (&[u8], Value<'a>)) -> Option<(&'static str, &'a str)> {
    let name = TRACING.into_iter().find(|known| name.eq_ignore_ascii_case(known.as_bytes()))?;
    let value = value.as_string().filter(|value| value.iter().all(|byte| (b' '..=b'~').contains(byte)))?;
    Some((name, str::from_utf8(value).ok()?))
}

/// The HTTP codings in a `content_encoding`. Celery puts a character set there, and Spring writes `gzip, UTF-8`
/// or `gzip:UTF-8` for text that it has compressed.
fn http_coding(property: &[u8]) -> Option<String> {
    let names = str::from_utf8(property).ok()?.split([',', ':']);
    let known = |name: &str| CODINGS.into_iter().find(|coding| coding.eq_ignore_ascii_case(name.trim()));
    Some(names.map_while(known).collect::<Vec<_>>().join(", ")).filter(|codings| !codings.is_empty())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::amqp::Origin;
    use crate::amqp::wire::TableBuf;

    fn described(table: &TableBuf) -> HeaderMap {
        let header = Header::default().encode_with(table.as_table());
        describe(&Message::new(Origin { exchange: b"", routing_key: b"q" }, &header, 0, None))
    }

    #[test]
    fn only_an_http_coding_is_sent_as_one() {
        for (property, sent) in [
            ("GZIP", Some("gzip")),
            ("gzip, UTF-8", Some("gzip")),
            ("deflate:UTF-8", Some("deflate")),
            ("deflate,br", Some("deflate, br")),
            ("base64, gzip", None),
            ("utf-8", None),
            ("binary", None),
            ("identity", None),
            ("", None),
        ] {
            assert_eq!(http_coding(property.as_bytes()).as_deref(), sent, "{property}");
        }
    }

    #[test]
    fn any_table_becomes_bounded_text_and_what_is_left_out_is_counted() {
        let bare = described(&TableBuf::default()).len();
        for seed in 0..200 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let (count, longest) = (rng.usize(..150), 1 << rng.u8(..14));
            let mut bytes = |most| (0..rng.usize(..most)).map(|_| rng.u8(..)).collect::<Vec<_>>();
            let mut table = TableBuf::default();
            (0..count).for_each(|_| table.push(bytes(20), Value::string(&bytes(longest))));

            let mut headers = described(&table);
            let omitted = headers.remove(OMITTED).map_or(0, |it| it.to_str().unwrap().parse().unwrap());
            assert_eq!(headers.len() + omitted, bare + count);
            let sizes = headers.iter().map(|(name, value)| name.as_str().len() + value.len() + OVERHEAD);
            assert!(sizes.sum::<usize>() <= MAX_BYTES && headers.len() <= MAX_HEADERS);
            for (name, value) in &headers {
                let value = value.to_str().unwrap();
                assert!(name.as_str().starts_with("x-riprap-") && value == value.trim());
            }
        }
    }
}
