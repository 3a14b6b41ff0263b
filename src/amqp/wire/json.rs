//! Field values as JSON, for people and for HTTP.

use serde_json::{Value as Json, json};

use super::{Table, Value, text};

/// Deeper tables are shown as `null`.
const MAX_DEPTH: usize = 32;

impl Table<'_> {
    pub fn to_json(self) -> impl Iterator<Item = (String, Json)> {
        table(self, MAX_DEPTH)
    }
}

impl Value<'_> {
    pub fn to_json(self) -> Json {
        value(self, MAX_DEPTH)
    }
}

fn table(table: Table<'_>, depth: usize) -> impl Iterator<Item = (String, Json)> {
    table.entries().flatten().map(move |(name, it)| (text(name).into_owned(), value(it, depth)))
}

fn value(it: Value<'_>, depth: usize) -> Json {
    let Some(depth) = depth.checked_sub(1) else {
        return Json::Null;
    };
    match (it.kind, it.as_time()) {
        (b'T', Some(time)) => humantime::format_rfc3339(time).to_string().into(),
        (b't', _) => it.is_true().into(),
        (b'S' | b'x', _) => text(it.bytes).into(),
        (b'A', _) => it.elements().map(|it| value(it, depth)).collect(),
        (b'F', _) => table(Table(it.bytes), depth).collect(),
        (b'f', _) => it.bytes.try_into().ok().map(f32::from_be_bytes).into(),
        (b'd', _) => it.bytes.try_into().ok().map(f64::from_be_bytes).into(),
        (b'D', _) => decimal(it.bytes).into(),
        _ => json!(it.as_integer()),
    }
}

fn decimal(bytes: &[u8]) -> Option<f64> {
    let (&scale, digits) = bytes.split_first()?;
    Some(f64::from(i32::from_be_bytes(digits.try_into().ok()?)) / 10f64.powi(scale.into()))
}
