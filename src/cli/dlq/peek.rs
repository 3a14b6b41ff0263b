//! `riprap dlq peek`: shows parked messages as JSON or as text.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Map, Value as Json};

use super::dead_letters::DeadLetters;
use super::filter::Filter;
use super::read;
use crate::amqp::Message;
use crate::amqp::parking::{Record, format};
use crate::amqp::wire::{Header, text};
use crate::cli::failure::Failure;
use crate::cli::terminal::{escape, escape_json, print};

/// The text format shows this much of a body.
const PREVIEW: usize = 1024;

const SUMMARY: [(&str, &str); 12] = [
    ("queue", format::QUEUE),
    ("exchange", format::EXCHANGE),
    ("routing_key", format::ROUTING_KEY),
    ("reason", format::REASON),
    ("cause", format::CAUSE),
    ("sqlstate", format::SQLSTATE),
    ("consumer", format::CONSUMER),
    ("attempts", format::ATTEMPTS),
    ("first_failed_at", format::FIRST_FAILED_AT),
    ("failed_at", format::FAILED_AT),
    ("http_status", format::HTTP_STATUS),
    ("http_body", format::HTTP_BODY),
];

pub async fn peek(queue: &mut DeadLetters<'_>, filter: &Filter, limit: u32) -> Result<(), Failure> {
    if !queue.target().wants_json() {
        return read::print(queue, filter, limit, lines).await;
    }
    // The array is written an element at a time, so that any limit takes bounded memory.
    let mut is_first = true;
    let element = |message: &Message| {
        let opening = if std::mem::take(&mut is_first) { "[" } else { "," };
        opening.to_owned() + &escape_json(&format!("\n{:#}", json(message))).replace('\n', "\n  ")
    };
    read::print(queue, filter, limit, element).await?;
    print(if is_first { "[]\n" } else { "\n]\n" })
}

fn json(message: &Message) -> Json {
    let header = Header::parse(message.header()).unwrap_or_default();
    let mut fields: Map<_, _> = summary(message, &header).collect();
    fields.insert("properties".into(), properties(&header).collect());
    fields.insert("headers".into(), header.headers().to_json().collect());
    fields.insert("size".into(), message.body().len().into());
    match str::from_utf8(message.body()) {
        Ok(body) => fields.insert("body".into(), body.into()),
        Err(_) => fields.insert("body_base64".into(), BASE64_STANDARD.encode(message.body()).into()),
    };
    fields.into()
}

/// Control characters are escaped, so that a message cannot control the terminal.
fn lines(message: &Message) -> String {
    let header = Header::parse(message.header()).unwrap_or_default();
    let others = header.headers().to_json().filter(|(name, _)| !SUMMARY.iter().any(|(_, shown)| shown == name));
    let body = message.body();
    let preview = text(body.get(..PREVIEW).unwrap_or(body));
    let more = if body.len() > PREVIEW { "…" } else { "" };
    let fields = (summary(message, &header).chain(properties(&header)).chain(others))
        .map(|(name, value)| match value {
            Json::String(string) => (name, string),
            other => (name, other.to_string()),
        })
        .chain([("size".into(), body.len().to_string()), ("body".into(), format!("{preview}{more}"))]);
    let lines = fields.map(|(name, value)| format!("{:16} {}\n", escape(&name), escape(&value)));
    lines.chain(["\n".to_owned()]).collect()
}

fn summary(message: &Message, header: &Header<'_>) -> impl Iterator<Item = (String, Json)> {
    let (headers, id) = (header.headers(), ("id".into(), text(&Record::of(message).id()).into()));
    [id].into_iter()
        .chain(SUMMARY.into_iter().filter_map(move |(name, key)| Some((name.into(), headers.get(key)?.to_json()))))
}

fn properties(header: &Header<'_>) -> impl Iterator<Item = (String, Json)> {
    let shown = header.properties().filter(|(name, _)| !matches!(*name, "headers" | "delivery_mode" | "cluster_id"));
    shown.map(|(name, it)| (name.into(), it.to_json()))
}
