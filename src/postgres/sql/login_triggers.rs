//! What a database's login triggers mean for its sessions.
//!
//! A reset undoes what a trigger has set, and only a new login brings that back. So once a client has changed such a
//! session, its connection is closed instead of reset.

use super::{Behaviour, Effects, Index, Name, Pin, Use};

#[derive(Clone, Copy)]
pub struct LoginTriggers<'a>(&'a Behaviour);

impl<'a> LoginTriggers<'a> {
    /// `None` if the database has none that leaves anything in a session.
    pub fn of(index: &'a Index) -> Option<Self> {
        let behaviour = index.get(Name::LOGIN)?.behaviour(Use::Call);
        (behaviour.leaves_state() || behaviour.is_unreadable()).then_some(Self(behaviour))
    }

    /// Whether a client that brings a value for this `setting` may replace a trigger's.
    pub fn may_set(self, setting: &[u8]) -> bool {
        self.0.is_unreadable() || self.0.setting_names().any(|name| name.as_bytes() == setting)
    }

    /// Adds what follows from running a statement with these `effects` after the triggers.
    pub(super) fn extend(self, effects: &mut Effects) {
        effects.keeps_globals |=
            effects.runs_unreadable || effects.unpins || !effects.settings.is_empty() || !effects.pins.is_empty();
        // On a new connection the trigger would set again what the client has reset.
        if self.0.setting_names().any(|name| effects.resets(name.as_bytes())) {
            effects.pins.insert(Pin::ServerCode);
        }
    }
}
