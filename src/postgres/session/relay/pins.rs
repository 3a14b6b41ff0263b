//! Keeping a client on its connection, while it has state there that cannot follow it.

use std::mem;

use super::Relay;
use crate::config::Mode;
use crate::postgres::session::Action;
use crate::postgres::signal::Signal;
use crate::postgres::sql::{Pin, Pins};

impl Relay<'_> {
    /// Whether the client keeps its connection between transactions.
    pub(super) fn is_kept(&self) -> bool {
        self.client.mode == Mode::Session || !self.server.visit.pins.is_empty()
    }

    /// Whether the client has been told of state that only this connection has.
    pub(super) fn is_irreplaceable(&self) -> bool {
        self.is_kept() || self.server.visit.suspicion.exposed || self.client.statements.any_verbatim()
    }

    /// Gets the right to pin, before a statement that may need it.
    pub(super) fn reserve_pin(&mut self) -> Result<(), Signal> {
        let (terms, slot) = (&self.client.terms, &mut self.server.visit.pin_slot);
        if slot.is_none() && self.client.mode == Mode::Auto {
            *slot = Some(terms.pins.take().ok_or_else(Signal::pin_limit)?);
        }
        Ok(())
    }

    /// Takes in the pins that an audit has found, which cannot see large statements.
    pub(super) fn pin_for(&mut self, mut found: Pins) {
        if self.server.visit.pins.contains(Pin::LargeStatement) {
            found.insert(Pin::LargeStatement);
        }
        self.set_pins(found);
    }

    /// Brings the pins up to date at the end of a transaction.
    #[inline]
    pub(super) fn settle_pins(&mut self) {
        let mut pins = self.server.visit.pins;
        pins.remove(Pin::LargeStatement);
        if (self.client.statements.any_verbatim() || self.server.visit.large_unbound) && self.reserve_pin().is_ok() {
            pins.insert(Pin::LargeStatement);
        }
        self.set_pins(pins);
        if pins.is_empty() {
            self.server.visit.pin_slot = None;
        }
        self.server.visit.suspicion.transaction_ended();
    }

    #[inline]
    fn set_pins(&mut self, pins: Pins) {
        let before = mem::replace(&mut self.server.visit.pins, pins);
        if before != pins && self.client.mode == Mode::Auto {
            self.client.act(Action::Pinned(pins));
        }
    }
}
