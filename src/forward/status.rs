//! A forwarder's part of `/status`.

use std::time::Instant;

use serde::Serialize;

use crate::health::Timestamp;

#[derive(Clone, Debug, Default, Serialize)]
pub struct Status {
    pub vhost: String,
    pub queue: String,
    pub to: String,
    pub state: State,
    /// All messages in memory, including those in flight and waiting.
    pub held: usize,
    pub in_flight: usize,
    pub waiting: usize,
    pub delivered: u64,
    pub parked: u64,
    /// Since when its broker has left a ping unanswered.
    pub silent_since: Option<Timestamp>,
    /// The posts that have failed since one last succeeded.
    pub failures: u64,
    pub last_failed_at: Option<Timestamp>,
    /// The latest failure of a post, or of the broker.
    pub last_error: Option<String>,
}

impl Status {
    pub(super) fn post_failed(&mut self, why: String) {
        self.failures += 1;
        (self.last_failed_at, self.last_error) = (Some(Timestamp(Instant::now())), Some(why));
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    Forwarding,
    /// A dependency is down, or the endpoint fails every message.
    Paused,
    /// The endpoint has refused the token.
    Unauthorized,
    #[default]
    Disconnected,
}
