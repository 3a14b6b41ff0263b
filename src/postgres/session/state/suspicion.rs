//! What a client's statements may have done to its session, until the server is asked.

use std::collections::BTreeMap;

use super::Settings;
use super::settings::{ROLE, SESSION_AUTHORIZATION};
use crate::postgres::sql::{Effects, PARSER_SETTINGS, Pin, Pins, SettingChange};
use crate::postgres::wire::frontend;

/// How many settings follow one client, and how long a name may be. Past either it is pinned.
const MAX_SETTINGS: usize = 1000;
const MAX_NAME: usize = 256;

/// Pins whose state a rollback undoes.
const TRANSACTIONAL: Pins = Pins::of(&[Pin::Listen, Pin::TemporaryObject, Pin::HeldCursor]);

#[derive(Default)]
pub struct Suspicion {
    pub(super) settings: BTreeMap<Box<[u8]>, Suspect>,
    pub pins: Pins,
    /// There is something that the server has not been asked about.
    pub unasked: bool,
    /// The client has been told of a change that a rollback would not undo.
    pub exposed: bool,
    /// A setting may have lost the client's startup value, inside a transaction.
    pub needs_restoring: bool,
    /// A statement has failed.
    pub(super) saw_error: bool,
    /// A `RESET ALL` has undone the settings whose names are unknown.
    pub(super) unknown_undone: bool,
    pub own_query_timeout: bool,
    pub own_idle_timeout: bool,
    pub own_parser: bool,
}

#[derive(Clone, Copy, Default)]
pub(super) struct Suspect {
    pub was_set: bool,
    pub was_reset: bool,
    pub reset_last: bool,
}

impl Suspicion {
    /// The pins that `effects` may cause, for a client with these `settings` and Bind `parameters`.
    pub fn pins_of(&self, effects: &Effects, parameters: &[u8], settings: &Settings) -> Pins {
        let mut pins = effects.pins;
        let crowded = self.settings.len() + settings.iter().count() + effects.settings.len() > 2 * MAX_SETTINGS;
        let unknown = |change: &SettingChange| match change {
            SettingChange::Set(_) => crowded,
            SettingChange::SetParameter(index) => crowded || bound_name(parameters, *index).is_none(),
            SettingChange::Reset(_) | SettingChange::ResetAll => false,
        };
        if effects.settings.iter().any(unknown) {
            pins.insert(Pin::UnknownSetting);
        }
        pins
    }

    /// Takes in the effects of a statement that is being sent, whose pins are `pins`.
    pub fn note(&mut self, effects: &Effects, pins: Pins, parameters: &[u8], settings: &Settings) {
        for change in &effects.settings {
            match change {
                SettingChange::Set(name) => self.suspect(name.as_bytes(), false),
                SettingChange::Reset(name) => self.suspect(name.as_bytes(), true),
                SettingChange::SetParameter(index) => {
                    if let Some(name) = bound_name(parameters, *index) {
                        // Its value may be a NULL, which resets.
                        self.suspect(&name, true);
                        self.suspect(&name, false);
                        self.may_be_set(&name);
                    }
                }
                SettingChange::ResetAll => {
                    let names = self.settings.keys().chain(settings.iter().map(|(name, _)| name));
                    let spared =
                        |name: &[u8]| !effects.deallocates_all && [ROLE, SESSION_AUTHORIZATION].contains(&name);
                    let names: Vec<_> = names.filter(|name| !spared(name)).cloned().collect();
                    names.iter().for_each(|name| self.suspect(name, true));
                    self.unknown_undone = true;
                }
            }
        }
        if pins.contains(Pin::UnknownSetting) {
            self.unknown_undone = false;
            [ROLE, SESSION_AUTHORIZATION].iter().for_each(|name| self.suspect(name, false));
        }
        if pins.contains(Pin::UnknownSetting) || pins.contains(Pin::Function) {
            self.anything_may_be_set();
        }
        self.pins = self.pins.with(pins);
        let may_change =
            !effects.settings.is_empty() || !pins.is_empty() || effects.unpins || !effects.prepared.is_empty();
        self.unasked |= may_change && self.is_any();
        self.own_query_timeout |= effects.sets_query_timeout;
        self.own_idle_timeout |= effects.sets_idle_timeout;
        self.own_parser |= effects.sets_parser;
    }

    pub fn is_any(&self) -> bool {
        !self.settings.is_empty() || !self.pins.is_empty()
    }

    pub fn failed(&mut self) {
        self.saw_error = true;
        self.unknown_undone = false;
    }

    /// Something was rolled back, perhaps to before a value was restored.
    pub fn rolled_back(&mut self) {
        self.unknown_undone = false;
        self.needs_restoring |= self.settings.values().any(|suspect| suspect.was_reset);
    }

    /// The client is being told that a request is over, and whether it `committed`.
    pub fn answered(&mut self, committed: bool) {
        self.exposed |= self.unasked && (committed || !self.pins.without(TRANSACTIONAL).is_empty());
    }

    /// The server has been asked, and has left these `pins` standing.
    pub fn audited(&mut self, pins: Pins) {
        let is_opaque = pins.contains(Pin::UnknownSetting) || pins.contains(Pin::Function);
        let before = std::mem::take(self);
        self.pins = pins;
        if pins.contains(Pin::SqlPrepare) {
            // An EXECUTE does again what its PREPARE was suspected of.
            (self.settings, self.pins) = (before.settings, before.pins.with(pins));
        } else if is_opaque {
            [ROLE, SESSION_AUTHORIZATION].iter().for_each(|name| self.suspect(name, false));
        }
    }

    /// What was set locally is gone, but pinned state that riprap cannot see into may set anything.
    #[inline]
    pub fn transaction_ended(&mut self) {
        (self.saw_error, self.unknown_undone, self.needs_restoring) = (false, false, false);
        (self.own_query_timeout, self.own_idle_timeout, self.own_parser) = (false, false, false);
        if !self.settings.is_empty() {
            self.anything_may_be_set();
        }
    }

    fn suspect(&mut self, name: &[u8], reset: bool) {
        let is_transactional =
            matches!(name, b"transaction_isolation" | b"transaction_read_only" | b"transaction_deferrable");
        if is_transactional || (self.settings.len() >= 2 * MAX_SETTINGS && !self.settings.contains_key(name)) {
            return;
        }
        let suspect = self.settings.entry(name.into()).or_default();
        suspect.was_set |= !reset;
        suspect.was_reset |= reset;
        suspect.reset_last = reset;
        self.needs_restoring |= reset;
    }

    fn may_be_set(&mut self, name: &[u8]) {
        self.own_query_timeout |= name == b"statement_timeout";
        self.own_idle_timeout |= name == b"idle_in_transaction_session_timeout";
        self.own_parser |= PARSER_SETTINGS.iter().any(|known| known.as_bytes() == name);
    }

    fn anything_may_be_set(&mut self) {
        (self.own_query_timeout, self.own_idle_timeout, self.own_parser) = (true, true, true);
    }
}

/// The name of a setting, where a Bind gives it as a parameter.
fn bound_name(parameters: &[u8], index: u16) -> Option<Vec<u8>> {
    let name = frontend::values(parameters)?.nth(index.into())??.to_ascii_lowercase();
    // The seed cannot be read back.
    (name.len() <= MAX_NAME && name.is_ascii() && name != b"seed").then_some(name)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bound_name_lifts_only_the_deadline_that_it_names() {
        let lifts_silence = |name: &[u8]| {
            let effects = Effects { settings: vec![SettingChange::SetParameter(0)], ..Effects::default() };
            let (mut suspicion, settings) = (Suspicion::default(), Settings::default());
            let parameters = frontend::one_parameter(name);
            let pins = suspicion.pins_of(&effects, &parameters, &settings);
            suspicion.note(&effects, pins, &parameters, &settings);
            suspicion.own_query_timeout
        };
        assert!(!lifts_silence(b"app.tenant"));
        assert!(lifts_silence(b"Statement_Timeout") && lifts_silence(b"\xff"));
    }
}
