//! What a session tells the rest of riprap.

use std::collections::VecDeque;
use std::time::Instant;

use crate::postgres::continuity::Outcome;
use crate::postgres::session::process_ids::Address;
use crate::postgres::signal::Reason;
use crate::postgres::sql::Pins;
use crate::postgres::wire::SqlState;

/// Something that the rest of riprap must hear of.
pub enum Event {
    /// A statement needs this database to have no connections, so the idle ones are to be closed.
    CloseIdle(Box<[u8]>),
    /// The client has been sent a signal, for a request that `began` then.
    Signalled { reason: Reason, began: Instant, is_expected: bool },
    /// The client has been sent an error.
    Failed(SqlState),
    /// The reasons for which the client is pinned have changed.
    Pinned(Pins),
    /// A transaction was lost, and this is what came of it.
    Recovered(Outcome),
    /// The pool needs its listening connection.
    Listening,
    /// These clients are to be found, and the answer given to `Session::located`.
    Locate(Box<[Address]>),
    /// The server has run a call that interrupts another client.
    Interrupt { address: Address, is_on_peer: bool },
    /// Something that an operator should know about the client's database.
    Warning(String),
    /// The session has been ended for holding this many bytes.
    OutOfMemory(usize),
}

/// The events that the driver has yet to take, oldest first.
#[derive(Default)]
#[expect(clippy::box_collection, reason = "it is nearly always empty, and every idle client has one")]
pub struct Events(Option<Box<VecDeque<Event>>>);

impl Events {
    #[cold]
    pub fn push(&mut self, event: Event) {
        self.0.get_or_insert_default().push_back(event);
    }

    pub fn extend(&mut self, events: impl IntoIterator<Item = Event>) {
        events.into_iter().for_each(|event| self.push(event));
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.is_none()
    }

    pub fn pop(&mut self) -> Option<Event> {
        let event = self.0.as_mut()?.pop_front();
        self.0.take_if(|events| events.is_empty());
        event
    }
}
