//! Noticing that a client has hung up while it waits, so that nothing of what it sent runs.
//!
//! The end of its stream comes behind all its bytes, so riprap reads on while memory is plentiful. After that the end may
//! not even have left the client's host. But a closed socket answers any data with a reset, so riprap sends it probes.

use std::time::{Duration, Instant};

use super::client::Client;
use super::{READ_AHEAD, ServerConnection};

const MAX_WAITING_BYTES: usize = 4 * 1024 * 1024;
/// A client that waits only for a connection to be opened and set up sees nothing that a server would not send.
const FIRST_PROBE: Duration = Duration::from_millis(500);
const PROBE_INTERVAL: Duration = Duration::from_millis(100);
/// A server may report a parameter at any time, and every server reports this one.
const PROBED_PARAMETER: &[u8] = b"standard_conforming_strings";
/// A Terminate that comes later than this after a request was not sent along with it.
const TOGETHER: Duration = Duration::from_millis(25);

/// A client that may be waiting, and the server connection that it has.
pub struct Waiter<'a> {
    client: &'a Client,
    connection: Option<&'a ServerConnection>,
}

pub fn probe(client: &mut Client, now: Instant) {
    let value = client.state.reported.get(PROBED_PARAMETER);
    value.into_iter().for_each(|value| client.writer.repeat_parameter(PROBED_PARAMETER, value));
    client.last_activity = now;
    client.reader.set_probed();
}

impl<'a> Waiter<'a> {
    #[inline]
    pub fn new(client: &'a Client, connection: Option<&'a ServerConnection>) -> Self {
        Self { client, connection }
    }

    #[inline]
    pub fn probe_time(&self) -> Option<Instant> {
        let delay = || if self.client.reader.is_probed() { PROBE_INTERVAL } else { FIRST_PROBE };
        (self.is_unread() && self.may_probe()).then(|| self.client.last_activity + delay())
    }

    /// Whether the client has sent as much as riprap takes behind a held message.
    #[inline]
    pub fn has_read_ahead(&self) -> bool {
        let reader = &self.client.reader;
        reader.is_held()
            && reader.inbox().len() >= READ_AHEAD
            && reader.bytes_past_first() >= READ_AHEAD
            && !self.reads_on()
    }

    /// A client that leaves replies unread needs none of this: its socket is reset when it closes.
    fn reads_on(&self) -> bool {
        let Client { reader, writer, state, .. } = self.client;
        // The inbox grows by doubling.
        let has_room = reader.inbox().len() < MAX_WAITING_BYTES && state.login.memory.has_plenty_for(reader.size());
        has_room && writer.backlog() == 0 && self.is_kept_waiting()
    }

    /// Whether bytes that come `now` were not sent along with the held message.
    #[inline]
    pub fn is_late(&self, now: Instant) -> bool {
        self.client.reader.is_held() && now > self.client.last_activity + TOGETHER
    }

    /// Whether a client that has hung up meant its held requests to run. A driver that gives up on a wait also sends a
    /// Terminate, but not along with the request.
    pub fn left_work_to_finish(&self) -> bool {
        let reader = &self.client.reader;
        let has_given_up = reader.is_late() && reader.bytes_past_first() > 0 && self.is_kept_waiting();
        reader.holds_terminate() && !has_given_up
    }

    /// Whether a message is held for something other than the client's own statements.
    fn is_kept_waiting(&self) -> bool {
        let is_own_doing = |it: &ServerConnection| it.is_using_data() || it.waits_for_client(self.client);
        self.client.reader.is_held() && !self.connection.is_some_and(is_own_doing)
    }

    #[inline]
    pub fn is_unread(&self) -> bool {
        self.has_read_ahead() && self.is_kept_waiting() && self.client.is_connected()
    }

    /// Bytes that are still to be sent serve as a probe too.
    fn may_probe(&self) -> bool {
        self.client.writer.backlog() == 0 && !self.connection.is_some_and(ServerConnection::is_streaming_to_client)
    }
}
