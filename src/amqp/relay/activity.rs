//! What a connection holds, for the list of clients. It is worked out only when somebody asks.

use std::collections::BTreeSet;
use std::time::Instant;

#[derive(Default)]
pub struct Activity<'a> {
    pub queues: BTreeSet<&'a [u8]>,
    /// The messages that the client has, and those that wait in riprap.
    pub unsettled: usize,
    pub waiting: usize,
    /// When the client was sent its oldest unsettled message.
    pub held_since: Option<Instant>,
    /// The size of riprap's copies of them all.
    pub bytes: usize,
}
