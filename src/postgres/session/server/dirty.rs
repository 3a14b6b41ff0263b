//! What a client's statements may have done to its server connection, and the pins that keep it there.
//!
//! The lexer only knows what SQL may change. When the transaction ends, a state sync asks the server what did.

use std::collections::BTreeSet;
use std::mem;
use std::time::Instant;

use super::own_timeout::OwnTimeout;
use crate::config::Mode;
use crate::postgres::session::client::{Client, Event, Obstacle};
use crate::postgres::session::pin_slots::PinSlot;
use crate::postgres::session::query::{DirtySettings, StateSync, is_transactional};
use crate::postgres::session::state::{NAME, ROLE, SESSION_AUTHORIZATION, SessionState};
use crate::postgres::signal::Signal;
use crate::postgres::sql::{CacheInputs, Effects, Facts, PARSER_SETTINGS, Pin, Pins, SettingChange, dotted_names};
use crate::postgres::wire::frontend;

/// How many settings follow one client, and how long a name may be. Past either it is pinned.
const MAX_SETTINGS: usize = 1000;
const MAX_NAME: usize = 256;
/// How many names from a transaction's own text and parameters are tried as custom settings.
const MAX_GUESSES: usize = 512;

/// Pins whose state a rollback undoes.
const TRANSACTIONAL: Pins = Pins::of(&[Pin::Listen, Pin::TemporaryObject, Pin::HeldCursor, Pin::PrivilegedSetting]);
/// Pins whose state may include any setting.
const OPAQUE: Pins = Pins::of(&[Pin::Function, Pin::UnknownSetting]);
/// Pins that the server can be asked about.
const EVIDENT: Pins =
    Pins::of(&[Pin::Listen, Pin::AdvisoryLock, Pin::TemporaryObject, Pin::HeldCursor, Pin::SqlPrepare]);

#[derive(Default)]
pub struct DirtyState {
    settings: DirtySettings,
    /// After code that riprap cannot read: names in the client's text that may be those of custom settings.
    guesses: Option<BTreeSet<Box<[u8]>>>,
    /// The pins whose state may exist.
    possible_pins: Pins,
    /// The pins that the latest state sync found, and large statements.
    pins: Pins,
    pin_slot: Option<PinSlot>,
    needs_sync: bool,
    /// The client has been told of a change that is not synced, and that a rollback would not undo.
    is_exposed: bool,
    saw_error: bool,
    /// A `RESET ALL` has undone the settings whose names are unknown.
    is_unknown_undone: bool,
    overrides: Overrides,
    own_timeout: Option<OwnTimeout>,
    is_timeout_unshown: bool,
}

/// What the transaction may have set, even if only locally.
#[derive(Clone, Copy, Default)]
pub struct Overrides {
    /// Until the server has been asked for its value.
    pub query_timeout: bool,
    pub idle_timeout: bool,
    pub parser: bool,
    /// Only if a parameter names the setting. Otherwise the facts tell.
    pub changes: CacheInputs,
}

impl Overrides {
    /// The setting called `name` may be set, or any if that is `None`.
    fn note(&mut self, name: Option<&[u8]>) {
        let may_be = |known: &str| name.is_none_or(|name| name == known.as_bytes());
        self.query_timeout |= may_be("statement_timeout");
        self.idle_timeout |= may_be("idle_in_transaction_session_timeout");
        self.parser |= PARSER_SETTINGS.into_iter().any(may_be);
        self.changes.add(name.map_or(CacheInputs::ALL, CacheInputs::of_setting));
    }
}

/// What SQL with these `effects` changes by settings whose names are among its `parameters`.
pub fn named_changes(effects: &Effects, parameters: &[u8]) -> CacheInputs {
    let lasting = effects.settings.iter().filter_map(|change| match change {
        SettingChange::SetParameter(index) => Some(index),
        _ => None,
    });
    let mut overrides = Overrides::default();
    lasting
        .chain(&effects.local_parameters)
        .for_each(|index| overrides.note(bound_name(parameters, *index).as_deref()));
    overrides.changes
}

impl DirtyState {
    /// The memory of the names that it has noted.
    #[inline]
    pub fn size(&self) -> usize {
        (self.settings.len() + self.guesses.as_ref().map_or(0, BTreeSet::len)) * NAME
    }

    /// The pins that SQL with these Bind `parameters` may need.
    pub fn pins_of(&self, facts: &Facts, parameters: &[u8], state: &SessionState) -> Pins {
        let changes = facts.effects.as_ref().map_or(&[][..], |effects| &effects.settings);
        let is_crowded = self.settings.len() + state.settings.iter().count() + changes.len() > 2 * MAX_SETTINGS;
        let is_denied = |name: &[u8]| state.login.defaults.is_privileged(name) && !state.login.defaults.may_set(name);
        let pin = |change: &SettingChange| match change {
            SettingChange::Set(_) | SettingChange::SetParameter(_) if is_crowded => Some(Pin::UnknownSetting),
            SettingChange::Set(name) => is_denied(name.as_bytes()).then_some(Pin::PrivilegedSetting),
            SettingChange::SetParameter(index) => {
                bound_name(parameters, *index).is_none().then_some(Pin::UnknownSetting)
            }
            SettingChange::Reset(_) | SettingChange::ResetAll => None,
        };
        let temporary = (facts.creates && state.searches_temporary_schema()).then_some(Pin::TemporaryObject);
        let pins = facts.effects.as_ref().map_or(Pins::default(), |effects| effects.pins);
        changes.iter().filter_map(pin).chain(temporary).fold(pins, |pins, pin| pins.with(Pins::of(&[pin])))
    }

    /// Notes that SQL with these `effects`, `pins` and `parameters` is being sent. `is_restored` says that riprap
    /// follows its resets with the startup values. Says whether the next request must wait for it, to see its settings
    /// and be read in the right dialect.
    pub fn note(
        &mut self,
        effects: &Effects,
        pins: Pins,
        parameters: &[u8],
        is_restored: bool,
        state: &SessionState,
    ) -> bool {
        for change in &effects.settings {
            self.note_change(change, effects, parameters, is_restored, state);
        }
        for name in effects.local_parameters.iter().map(|index| bound_name(parameters, *index)) {
            self.overrides.note(name.as_deref());
        }
        // A new session authorization also takes a default role away.
        let authorizes = |change: &SettingChange| matches!(change, SettingChange::Set(name) if name.as_bytes() == SESSION_AUTHORIZATION);
        if state.login.defaults.get(ROLE).is_some()
            && (effects.resets(SESSION_AUTHORIZATION) || effects.settings.iter().any(authorizes))
        {
            self.mark_identity();
        }
        if pins.contains(Pin::UnknownSetting) {
            self.is_unknown_undone = false;
            self.mark_identity();
        }
        let is_opaque = pins.intersects(OPAQUE);
        self.overrides.query_timeout |= is_opaque || effects.may_change_query_timeout();
        self.overrides.idle_timeout |= is_opaque || effects.sets_idle_timeout;
        self.overrides.parser |= is_opaque || effects.sets_parser;
        self.possible_pins = self.possible_pins.with(pins);
        if effects.changes_channels {
            self.may_listen();
        }
        let changes = !effects.settings.is_empty() || !pins.is_empty() || effects.changes_channels;
        if changes || effects.unpins || !effects.prepared.is_empty() {
            self.may_have_changed();
        }
        changes || effects.sets_parser
    }

    /// Code that riprap cannot read may run, and may take the names of settings from these `texts`.
    pub fn note_unreadable(&mut self, texts: &[&[u8]]) {
        let guesses = self.guesses.get_or_insert_default();
        let names = texts.iter().flat_map(|text| dotted_names(text));
        for name in names.filter(|name| name.len() <= MAX_NAME && name.is_ascii()) {
            if guesses.len() < MAX_GUESSES {
                guesses.insert(name.to_ascii_lowercase().into());
            }
        }
        (self.needs_sync, self.overrides.parser) = (true, true);
    }

    pub fn may_listen(&mut self) {
        self.possible_pins.insert(Pin::Listen);
        self.needs_sync = true;
    }

    fn note_change(
        &mut self,
        change: &SettingChange,
        effects: &Effects,
        parameters: &[u8],
        is_restored: bool,
        state: &SessionState,
    ) {
        let reset = Change::Reset { is_restored };
        match change {
            SettingChange::Set(name) => self.mark(name.as_bytes(), Change::Set),
            SettingChange::Reset(name) => self.mark(name.as_bytes(), reset),
            SettingChange::SetParameter(index) => {
                if let Some(name) = bound_name(parameters, *index) {
                    self.mark(&name, Change::Set);
                    self.overrides.note(Some(&name));
                }
            }
            SettingChange::ResetAll => {
                let names = self.settings.keys().chain(state.settings.iter().map(|(name, _)| name));
                let names: Vec<_> = names.filter(|name| effects.resets(name)).cloned().collect();
                names.iter().for_each(|name| self.mark(name, reset));
                self.is_unknown_undone = true;
            }
        }
    }

    fn mark(&mut self, name: &[u8], change: Change) {
        if is_transactional(name) || (self.settings.len() >= 2 * MAX_SETTINGS && !self.settings.contains_key(name)) {
            return;
        }
        let setting = self.settings.entry(name.into()).or_default();
        // Restoring a startup value sets it.
        setting.is_unrestored = change == Change::Reset { is_restored: false };
        setting.was_set |= !setting.is_unrestored;
    }

    fn mark_identity(&mut self) {
        for name in [ROLE, SESSION_AUTHORIZATION] {
            self.settings.entry(name.into()).or_default().was_set = true;
        }
    }

    /// Whatever is dirty may have changed again.
    pub fn may_have_changed(&mut self) {
        self.needs_sync |= !self.settings.is_empty() || !self.possible_pins.is_empty() || self.guesses.is_some();
    }

    pub fn failed(&mut self) {
        (self.saw_error, self.is_unknown_undone) = (true, false);
    }

    pub fn saw_error(&self) -> bool {
        self.saw_error
    }

    pub fn rolled_back(&mut self) {
        self.is_unknown_undone = false;
        self.undo_timeout();
    }

    #[inline]
    fn undo_timeout(&mut self) {
        if let Some(own) = &mut self.own_timeout {
            own.undo();
            self.overrides.query_timeout = true;
        }
    }

    pub fn own_timeout(&self) -> Option<OwnTimeout> {
        self.own_timeout
    }

    /// The server is being asked for `statement_timeout`.
    pub fn asking_timeout(&mut self) {
        self.overrides.query_timeout = false;
    }

    pub fn timeout_shown(&mut self, value: &[u8], state: &SessionState) {
        self.own_timeout = Some(OwnTimeout::after(self.own_timeout, value, state));
    }

    /// An error has kept the server from showing it. It is asked again in the next request.
    pub fn timeout_not_shown(&mut self) {
        self.own_timeout.iter_mut().for_each(OwnTimeout::undo);
        self.is_timeout_unshown = true;
    }

    /// Says whether that has ended a pin whose state riprap cannot see.
    pub fn discarded_all(&mut self) -> bool {
        let kept = self.possible_pins.without(OPAQUE);
        mem::replace(&mut self.possible_pins, kept) != kept
    }

    /// The client is being told that a request is over, and whether it `has_committed`.
    #[inline]
    pub fn answered(&mut self, has_committed: bool) {
        self.is_exposed |= self.needs_sync && (has_committed || !self.possible_pins.without(TRANSACTIONAL).is_empty());
        self.overrides.query_timeout |= mem::take(&mut self.is_timeout_unshown);
        if has_committed {
            self.undo_timeout();
        }
    }

    pub fn overrides(&self) -> Overrides {
        self.overrides
    }

    pub fn needs_sync(&self) -> bool {
        self.needs_sync
    }

    pub fn ran_unreadable(&self) -> bool {
        self.guesses.is_some()
    }

    pub fn may_be_pinned(&self, state: &SessionState) -> bool {
        self.is_pinned(state) || !self.possible_pins.is_empty()
    }

    /// The settings that may have changed, if their values are all there is to know of the session. Otherwise none.
    #[inline]
    pub fn readable_settings(&self, state: &SessionState) -> Vec<Box<[u8]>> {
        let is_simple = self.needs_sync && self.guesses.is_none() && self.pins.with(self.possible_pins).is_empty();
        let lacks_startup_value =
            self.settings.iter().any(|(name, it)| it.is_unrestored && state.login.settings.get(name).is_some());
        let is_simple = is_simple && self.settings.len() <= 32 && !lacks_startup_value;
        if is_simple { self.settings.keys().cloned().collect() } else { Vec::new() }
    }

    pub fn has_set(&self, name: &str) -> bool {
        self.settings.get(name.as_bytes()).is_some_and(|setting| setting.was_set)
    }

    pub fn state_sync(&self, state: &SessionState) -> StateSync {
        let (mut settings, mut guesses) = (self.settings.clone(), self.guesses.clone());
        if let Some(guesses) = &mut guesses {
            state.config.surveyor.with_catalog(|catalog| guesses.extend(catalog.custom_settings().iter().cloned()));
            for name in state.settings.iter().map(|(name, _)| &**name).chain([ROLE, SESSION_AUTHORIZATION]) {
                let setting = settings.entry(name.into()).or_default();
                setting.is_unrestored |= !setting.was_set && state.settings.get(name) != Some(state.unset_value(name));
            }
        }
        StateSync {
            settings,
            pins: if guesses.is_some() { self.possible_pins.with(EVIDENT) } else { self.possible_pins },
            guesses,
            saw_error: self.saw_error,
            is_unknown_undone: self.is_unknown_undone,
            startup: state.login.settings.clone(),
            before: state.settings.clone(),
            server_version: state.reported.major_version(),
        }
    }

    /// A state sync has `found` these pins.
    pub fn synced(&mut self, mut found: Pins, client: &mut Client) {
        let before = mem::take(self);
        (self.possible_pins, self.pins, self.pin_slot) = (found, before.pins, before.pin_slot);
        if found.contains(Pin::SqlPrepare) {
            // An EXECUTE may do again whatever the text of its PREPARE may do.
            (self.settings, self.guesses) = (before.settings, before.guesses);
            self.possible_pins = before.possible_pins.with(found);
            self.settings.values_mut().for_each(|setting| setting.is_unrestored = false);
        } else if found.intersects(OPAQUE) {
            self.mark_identity();
        }
        // The server is not asked about large statements.
        if self.pins.contains(Pin::LargeStatement) {
            found.insert(Pin::LargeStatement);
        }
        self.set_pins(found, client);
    }

    /// The server has refused a state sync, so the client keeps the connection with whatever it has.
    pub fn pin_unsynced(&mut self, client: &mut Client) {
        self.synced(self.possible_pins.with(Pins::of(&[Pin::UnknownSetting])), client);
    }

    /// Brings the pins up to date between transactions.
    #[inline]
    pub fn transaction_ended(&mut self, has_large_statement: bool, client: &mut Client) {
        let mut pins = self.pins.without(Pins::of(&[Pin::LargeStatement]));
        if has_large_statement && self.reserve_pin_at_once(&client.state).is_ok() {
            pins.insert(Pin::LargeStatement);
        }
        self.set_pins(pins, client);
        if pins.is_empty() {
            self.pin_slot = None;
        } else if self.lacks_slot(&client.state) {
            self.pin_slot = Some(client.state.config.pins.force());
        }
        (self.saw_error, self.is_unknown_undone, self.own_timeout) = (false, false, None);
        // What was set locally is gone, but pinned state that riprap cannot see into may set anything.
        self.overrides = Overrides::default();
        if !self.settings.is_empty() {
            self.overrides.note(None);
        }
    }

    pub fn lacks_slot(&self, state: &SessionState) -> bool {
        self.pin_slot.is_none() && state.mode == Mode::Auto
    }

    /// Gets the right to pin, before a statement that may need it.
    pub fn reserve_pin(&mut self, client: &mut Client, now: Instant) -> Result<(), Obstacle> {
        if self.lacks_slot(&client.state) {
            client.claim_pin(now)?;
            self.pin_slot = client.take_pin();
        }
        Ok(())
    }

    /// The same for a statement that cannot wait, because a server has most of it already.
    pub fn reserve_pin_at_once(&mut self, state: &SessionState) -> Result<(), Signal> {
        if self.lacks_slot(state) {
            let slot = state.config.pins.claim(&state.login.waker);
            self.pin_slot = Some(slot.is_granted().then_some(slot).ok_or_else(Signal::pin_limit)?);
        }
        Ok(())
    }

    #[inline]
    fn set_pins(&mut self, pins: Pins, client: &mut Client) {
        if mem::replace(&mut self.pins, pins) != pins && client.state.mode == Mode::Auto {
            client.events.push(Event::Pinned(pins));
        }
    }

    /// Whether the client keeps its connection between transactions.
    pub fn is_pinned(&self, state: &SessionState) -> bool {
        state.mode == Mode::Session || !self.pins.is_empty()
    }

    pub fn pins(&self) -> Pins {
        self.pins
    }

    pub fn has(&self, pin: Pin) -> bool {
        self.pins.contains(pin)
    }

    /// Whether the connection has, or may have, the state behind one of these `pins`.
    pub fn may_have(&self, pins: &[Pin]) -> bool {
        self.pins.with(self.possible_pins).intersects(Pins::of(pins))
    }

    pub fn is_clean(&self) -> bool {
        self.settings.is_empty() && self.guesses.is_none() && self.pins.with(self.possible_pins).is_empty()
    }

    /// What may have changed since the latest state sync. Settings count as [`Pin::UnknownSetting`].
    pub fn unsynced(&self) -> Pins {
        if self.needs_sync {
            self.possible_pins.with(Pins::of(&[Pin::UnknownSetting])).with(self.role())
        } else {
            Pins::default()
        }
    }

    fn role(&self) -> Pins {
        let is_dirty = [ROLE, SESSION_AUTHORIZATION].iter().any(|name| self.settings.contains_key(*name));
        if is_dirty || self.guesses.is_some() { Pins::of(&[Pin::Role]) } else { Pins::default() }
    }

    /// The state that the client knows of, and that would be lost with the connection.
    pub fn irreplaceable(&self, state: &SessionState) -> Pins {
        // In session mode a client relies on having one connection, whatever riprap has seen of its state.
        let unseen = TRANSACTIONAL.with(Pins::of(&[Pin::AdvisoryLock, Pin::Sequence, Pin::UnknownSetting, Pin::Role]));
        let parts = [
            (state.mode == Mode::Session, unseen.without(Pins::of(&[Pin::PrivilegedSetting]))),
            (state.statements.any_verbatim(), Pins::of(&[Pin::LargeStatement])),
            (self.is_exposed, self.unsynced()),
            (self.pins.intersects(OPAQUE), self.role()),
        ];
        parts.into_iter().filter(|part| part.0).map(|part| part.1).fold(self.pins, Pins::with)
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Change {
    Set,
    Reset { is_restored: bool },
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
    use crate::postgres::session::tests::Harness;

    #[test]
    fn a_bound_name_lifts_only_the_deadline_that_it_names() {
        let lifts_silence = |is_local: bool, name: &[u8]| {
            let (mut dirty, state) = (DirtyState::default(), Harness::new().session.client.state);
            let facts = state.scan(format!("SELECT set_config($1, 'x', {is_local})").as_bytes());
            let parameters = frontend::one_parameter(name);
            let pins = dirty.pins_of(&facts, &parameters, &state);
            dirty.note(&facts.effects.unwrap(), pins, &parameters, false, &state);
            dirty.overrides.query_timeout
        };
        for is_local in [false, true] {
            assert!(!lifts_silence(is_local, b"app.tenant"));
            assert!(lifts_silence(is_local, b"Statement_Timeout") && lifts_silence(is_local, b"\xff"));
        }
    }
}
