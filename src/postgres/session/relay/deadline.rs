//! Who is being waited for, and until when.

use std::time::{Duration, Instant};

use super::{Backend, Cause, Relay};
use crate::postgres::session::client::{Client, Presence};
use crate::postgres::wire::backend::Status;

/// What the server gets beyond its own `statement_timeout`, to say that it has passed.
const SLACK: Duration = Duration::from_secs(5);

impl Backend {
    /// Whether the server is left unread until the client has taken what it has been sent.
    #[inline]
    pub(in crate::postgres::session) fn waits_for_reader(&self, client: &Client) -> bool {
        !client.out.is_empty() && client.presence != Presence::Gone && self.visit.is_serving()
    }

    /// When the connection is given up for lost, and for what cause.
    #[inline]
    pub(in crate::postgres::session) fn deadline(&self, client: &Client) -> Option<(Instant, Cause)> {
        let terms = &*client.terms;
        let is_not_reading = self.waits_for_reader(client);
        // Outside a request, the only replies are to errands, or are notifications.
        let is_cut_short = self.requests.is_empty() && self.incoming.is_under_way();
        if (self.visit.errand.is_some() || is_cut_short) && !is_not_reading {
            let patience =
                terms.query_timeout.map(|timeout| timeout + SLACK).into_iter().chain(terms.connect_timeout).min();
            return Some((self.progress + patience?.max(SLACK), Cause::Silent));
        }
        let awaits_client = self.visit.copying || (self.requests.len() <= 1 && client.is_streaming());
        if !is_not_reading && (!self.out.is_empty() || (self.owed.is_due() && !awaits_client)) {
            if client.settings.has_own_query_timeout() || self.visit.suspicion.own_query_timeout {
                return None;
            }
            // The server flushes after each request, so only the oldest can explain a silence.
            let statements = self.requests.front().map_or(1, |request| request.statements.clamp(1, 10_000));
            return Some((self.progress + terms.query_timeout? * statements + SLACK, Cause::Silent));
        }
        // Between requests the server keeps the idle timeout itself, unless it is not being read.
        let is_under_way =
            !self.requests.is_empty() || self.visit.errand.is_some() || is_cut_short || client.is_streaming();
        if (is_under_way || (is_not_reading && self.status != Status::Idle)) && !self.visit.suspicion.own_idle_timeout {
            return Some((client.progress.max(self.progress) + client.idle_timeout()?, Cause::Stalled));
        }
        None
    }
}

impl Relay<'_> {
    /// The server is being read again after the client was slow, which was not the server's silence.
    pub fn resume(&mut self) {
        self.server.progress = self.now;
    }

    /// Taking bytes is a sign of life, but the kernel takes a pipeline's whatever the server does.
    pub fn sent(&mut self) {
        if self.server.requests.len() <= 1 {
            self.server.progress = self.now;
        }
    }
}
