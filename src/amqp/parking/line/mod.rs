//! Export format 1: one message as one line of JSON. Exports are stored data, so every later release must read them.

mod value;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value as Json};

use super::format::DELIVERY_COUNTS;
use crate::amqp::wire::{Header, MAX_NAME, Property, Table, Value};
use crate::amqp::{Message, Origin};
use crate::escape::escape_json;

const VERSION: u64 = 1;

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields, expecting = "an object such as export writes")]
struct Line {
    version: u64,
    properties: Option<Map<String, Json>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    headers: Option<Json>,
    #[serde(skip_serializing_if = "Option::is_none")]
    body: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    body_base64: Option<String>,
}

/// Only the version, so that a later format is named as such whatever its fields.
#[derive(Deserialize)]
struct Versioned {
    version: u64,
}

pub fn write(message: &Message) -> String {
    let header = Header::parse(message.header()).unwrap_or_default();
    let properties = header.properties().filter(|(_, value)| value.kind != b'F');
    let body = str::from_utf8(message.body()).ok();
    let line = Line {
        version: VERSION,
        properties: Some(properties.map(|(name, it)| (name.into(), value::write(it))).collect()),
        headers: headers(&header),
        body: body.map(Into::into),
        body_base64: body.is_none().then(|| value::base64(message.body())),
    };
    let line = serde_json::to_string(&line).unwrap_or_default();
    // Some readers end a line at the Unicode separators too.
    let escape = |line| escape_json(line).replace('\u{2028}', r"\u2028").replace('\u{2029}', r"\u2029");
    (if line.is_ascii() { line.clone() } else { escape(&line) }) + "\n"
}

/// Without the count that a quorum queue adds to each delivery, nor a table that it made for the count.
fn headers(header: &Header<'_>) -> Option<Json> {
    let table = Table(header.get(Property::Headers)?);
    let Ok(own) = table.without(&DELIVERY_COUNTS) else { return Some(value::write(table.into())) };
    (table.0.is_empty() || !own.as_table().0.is_empty()).then(|| value::write(own.as_table().into()))
}

/// `None` for a blank line. An error is for a person.
pub fn read(text: &[u8]) -> Result<Option<Message>, String> {
    let text = str::from_utf8(text).map_err(|_| "it is not UTF-8; save the file as UTF-8")?;
    // Files that were joined may each have a byte-order mark.
    let text = text.trim_start_matches('\u{feff}').trim_end();
    if text.is_empty() {
        return Ok(None);
    } else if text.starts_with('[') {
        return Err("it is an array; write one message on each line, as `jq -c '.[]'` does".into());
    }
    let line = serde_json::from_str::<Line>(text);
    let version =
        line.as_ref().map(|it| it.version).or_else(|_| serde_json::from_str(text).map(|it: Versioned| it.version));
    if let Some(version) = version.ok().filter(|&version| version != VERSION) {
        return Err(format!("its version is {version}, and this riprap reads version {VERSION}"));
    }
    line.map_err(|error| explain(&error))?.into_message().map(Some)
}

fn explain(error: &serde_json::Error) -> String {
    let what = error.to_string().replace(" at line 1 column ", " at column ");
    if error.is_data() {
        what
    } else {
        format!("{what}; each message must be whole JSON on one line, as `jq -c` writes")
    }
}

impl Line {
    fn into_message(self) -> Result<Message, String> {
        let body = match (self.body, self.body_base64) {
            (Some(text), None) => text.into_bytes(),
            (None, Some(encoded)) => value::from_base64(&encoded).map_err(|why| format!("body_base64: {why}"))?,
            _ => return Err("it needs either `body` or `body_base64`".into()),
        };
        let persistent = || Map::from_iter([("delivery_mode".into(), 2.into())]);
        let mut values = Vec::new();
        for (name, json) in self.properties.unwrap_or_else(persistent) {
            let bytes = property(&name, &json).map_err(|why| format!("property `{name}`: {why}"))?;
            values.push((name, bytes));
        }
        if let Some(json) = &self.headers {
            values.push(("headers".into(), value::read(b'F', json).map_err(|why| format!("headers: {why}"))?));
        }
        let header = Header::from_properties(body.len() as u64, |name| {
            values.iter().find_map(|(given, bytes)| (given == name).then_some(bytes.as_slice()))
        });
        check(&header)?;
        let origin = Origin { exchange: b"", routing_key: b"" };
        let mut message = Message::new(origin, &header.encode(), header.body_size, None);
        message.extend(&body);
        Ok(message)
    }
}

fn property(name: &str, json: &Json) -> Result<Vec<u8>, String> {
    let kind = Header::kind_of(name).filter(|&kind| kind != b'F').ok_or("AMQP has no property of that name")?;
    let bytes = value::read(kind, json)?;
    if bytes.len() > MAX_NAME { Err(format!("it is over {MAX_NAME} bytes")) } else { Ok(bytes) }
}

/// Refuses what the broker would, in the middle of the import.
fn check(header: &Header<'_>) -> Result<(), String> {
    if header.get(Property::Expiration).is_some() && header.expiration().is_none() {
        return Err("property `expiration`: write a number of milliseconds, in quotes".into());
    }
    Value::from(header.headers()).check().map_err(|why| format!("headers: {why}"))
}

#[cfg(test)]
mod tests;
