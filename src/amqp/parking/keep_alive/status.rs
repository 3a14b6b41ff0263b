//! The dead-letter queues in `/status` and in the metrics.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::time::Instant;

use serde::Serialize;

use super::age::Age;
use super::causes::CauseCount;
use crate::amqp::wire::text;
use crate::health::Timestamp;

/// The longest queues are listed. This also bounds the series that clients can cause.
const MAX_LISTED: usize = 200;

#[derive(Serialize)]
pub struct DeadLetterStatus {
    pub vhost: String,
    /// The original queue.
    pub queue: String,
    pub name: String,
    pub depth: u32,
    oldest: Option<String>,
    pub age_seconds: Option<u64>,
    causes: Vec<CauseCount>,
    checked_at: Timestamp,
}

impl DeadLetterStatus {
    pub(super) fn new(vhost: &[u8], queue: &[u8], name: &[u8], depth: u32, checked_at: Instant, age: &Age) -> Self {
        let [vhost, queue, name] = [vhost, queue, name].map(|name| text(name).into_owned());
        let oldest = age.oldest().filter(|_| depth > 0);
        Self {
            vhost,
            queue,
            name,
            depth,
            oldest: oldest.map(|time| humantime::format_rfc3339_seconds(time).to_string()),
            age_seconds: oldest.map(|time| time.elapsed().unwrap_or_default().as_secs()),
            causes: if depth > 0 { age.causes().list() } else { Vec::new() },
            checked_at: Timestamp(checked_at),
        }
    }

    /// Lists each queue once, though several users and forwards may watch it.
    pub fn merge(all: impl Iterator<Item = Self>) -> Vec<Self> {
        let (mut all, mut seen) = (Vec::from_iter(all), BTreeSet::new());
        all.sort_by_key(|it| (it.depth > 0 && it.oldest.is_none(), Reverse(it.checked_at.0)));
        all.retain(|it| seen.insert((it.vhost.clone(), it.name.clone())));
        all.sort_by(|a, b| (b.depth, &a.vhost, &a.name).cmp(&(a.depth, &b.vhost, &b.name)));
        all.truncate(MAX_LISTED);
        all
    }
}
