//! What a session holds of `postgres.max_memory`, and how it ends when it holds most.

use std::time::{Duration, Instant};

use super::client::{Client, Event};
use super::link::{Link, ServerLink};
use super::loss::{Cause, LossHandler};
use super::server::ServerConnection;
use crate::postgres::memory::{Held, Verdict};
use crate::postgres::signal::Signal;

/// How long a client that must end may wait for the server's answers, so that no outcome is left unknown.
const ANSWER_GRACE: Duration = Duration::from_secs(1);

/// Reports what the session and its socket hold, and does what the budget asks. Says whether that may have left something to do.
#[inline]
pub fn check(client: &mut Client, link: &mut Link, socket_bytes: usize, now: Instant) -> bool {
    client.reader.trim();
    let (size, optional) = link.connection().map_or((0, 0), |it| (it.size(), it.optional_size()));
    let held = Held { required: client.size() + size + socket_bytes, optional };
    let login = &mut client.state.login;
    match login.memory.report(held, &login.waker) {
        Verdict::Keep => false,
        Verdict::DropOptional => {
            link.connection_mut().into_iter().for_each(ServerConnection::drop_optional);
            true
        }
        verdict => end(client, link, verdict == Verdict::End, now),
    }
}

#[cold]
pub fn end(client: &mut Client, link: &mut Link, may_wait: bool, now: Instant) -> bool {
    if may_wait && link.connection().is_some_and(ServerConnection::is_answer_due) && !client.writer.is_closed() {
        client.ends_at.get_or_insert(now + ANSWER_GRACE);
        return false;
    }
    let (size, was_over) = (client.state.login.memory.size(), client.writer.is_closed() && link.connection().is_none());
    client.ends_at = None;
    LossHandler::new(client, link, now).lose(Cause::OutOfMemory);
    // Only a client that needs nothing of riprap until its next request can get the error then.
    if matches!(link.state(), ServerLink::Broken(..)) && !client.is_quiet() {
        LossHandler::new(client, link, now).end(Some(Signal::out_of_memory().into()));
    }
    client.state.free();
    if !was_over {
        client.events.push(Event::OutOfMemory(size));
    }
    !was_over
}
