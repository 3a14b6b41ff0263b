//! Reads a status or a report as JSON. A peer may be of another version, so any field may be missing.

use std::time::Duration;

use serde_json::Value;

pub fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

pub(super) fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

pub fn number(value: &Value) -> u64 {
    value.as_u64().unwrap_or_default()
}

pub(super) fn sum<'a>(items: impl Iterator<Item = &'a Value>, field: &str) -> u64 {
    items.map(|item| number(&item[field])).sum()
}

/// The Postgres clusters in a status.
pub fn clusters(status: &Value) -> impl Iterator<Item = &Value> {
    items(&status["postgres"]["clusters"])
}

/// The pools of all clusters in a status.
pub fn pools(status: &Value) -> impl Iterator<Item = &Value> {
    clusters(status).flat_map(|cluster| items(&cluster["pools"]))
}

/// How long before the status a time in it was, by the replica's clock. Zero for a later time.
pub fn age(status: &Value, time: &Value) -> Option<Duration> {
    between(time, &status["now"])
}

/// How long after the status a time in it will be. Zero for an earlier time.
pub(super) fn time_left(status: &Value, time: &Value) -> Option<Duration> {
    between(&status["now"], time)
}

fn between(from: &Value, to: &Value) -> Option<Duration> {
    let parse = |time: &Value| humantime::parse_rfc3339(time.as_str()?).ok();
    Some(parse(to)?.duration_since(parse(from)?).unwrap_or_default())
}
