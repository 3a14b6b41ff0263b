//! What a piece of the server's own code may do to a session.

use std::sync::Arc;

use super::findings::{Findings, TempSchema};
use super::{CacheInputs, Draws, Facts, Pin, Pins, SettingChange};

/// Code that may change more settings than this counts as unreadable.
const MAX_SETTINGS: usize = 64;

const CREATES: u32 = 1;
const NOTIFIES: u32 = 1 << 1;
const USES_TEMPORARY: u32 = 1 << 2;
const UNPINS: u32 = 1 << 3;
const SETS_QUERY_TIMEOUT: u32 = 1 << 4;
const SETS_IDLE_TIMEOUT: u32 = 1 << 5;
const SETS_PARSER: u32 = 1 << 6;
const READS_SEQUENCES: u32 = 1 << 7;
const UNREADABLE: u32 = 1 << 8;
const KEEPS_GLOBALS: u32 = 1 << 9;
const DEFINES_CODE: u32 = 1 << 10;
/// It runs under a search path that starts with `pg_temp`.
const TEMPORARY_PATH: u32 = 1 << 11;
const WRITES: u32 = 1 << 12;
const LOCKS: u32 = 1 << 13;
const EXTERNAL: u32 = 1 << 14;
const SETS_LOCALLY: u32 = 1 << 15;
const UNLOGGED: u32 = 1 << 16;
const FILLS_LASTING_CACHE: u32 = 1 << 17;
const FILLS_UNDER_CLAUSE: u32 = 1 << 18;
const DEFERS: u32 = 1 << 19;
/// It is a function whose own clause changes an input of caches. Its callers do not get this flag.
const HAS_CLAUSE: u32 = 1 << 20;

/// The flags that unreadable code has only if other code in its database has them, or if its text hints at them.
const REACHABLE: u32 = LOCKS | EXTERNAL | SETS_LOCALLY | UNLOGGED | FILLS_LASTING_CACHE;
/// The flags that matter only if the transaction is lost.
const CONTINUITY: u32 = WRITES | LOCKS | EXTERNAL | SETS_LOCALLY | UNLOGGED;
/// The flags that matter only for the caches that last as long as a backend.
const CACHING: u32 = FILLS_LASTING_CACHE | FILLS_UNDER_CLAUSE | DEFERS | HAS_CLAUSE;
/// The flags that [`Facts`] holds without an allocation.
const INLINE: u32 = CREATES | NOTIFIES | USES_TEMPORARY | TEMPORARY_PATH | CACHING | CONTINUITY;
/// The flags that could let one client see another's state if they were missed.
const SHARING: u32 = READS_SEQUENCES | UNREADABLE | KEEPS_GLOBALS | DEFINES_CODE | FILLS_LASTING_CACHE;

/// The pins whose state no query can find, so that a wrong guess would never be corrected.
const UNVERIFIABLE: Pins = Pins::of(&[Pin::UnknownSetting, Pin::Load, Pin::ServerCode, Pin::Replication]);

/// Unlike [`Facts`] it has no order, since any part of the code may run, or none.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Behaviour {
    /// Sorted by name. The flag says that the setting may be reset.
    settings: Vec<(Arc<str>, bool)>,
    pins: Pins,
    flags: u32,
    changes: CacheInputs,
    draws: Draws,
}

/// How the behaviour of some code passes to whatever uses it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Via {
    /// A value that it draws is not that of the user's own row.
    Call,
    /// As [`Self::Call`], but perhaps only during the commit, as from a deferred trigger.
    Deferred,
    /// Unchanged, as from a partition to its parent.
    Same,
    /// A value that it draws goes into the new row, as from a default.
    NewRow,
    /// Without its draws, as from a default to an update.
    NoDraws,
    /// It is only one of the candidates, which is no reason for a pin that cannot be verified.
    Guess,
    /// It is not run, but stored in a definition.
    Definition,
}

impl Behaviour {
    pub fn of(facts: &Facts) -> Self {
        let flag = |is_set: bool, flag: u32| if is_set { flag } else { 0 };
        let flags = flag(facts.creates, CREATES) | flag(facts.notifies, NOTIFIES);
        let flags = flags | flag(facts.uses_temporary, USES_TEMPORARY) | flag(facts.may_write, WRITES);
        let flags = flags | flag(facts.locks, LOCKS) | flag(facts.is_external, EXTERNAL);
        let flags = flags | flag(facts.sets_locally, SETS_LOCALLY) | flag(facts.uses_unlogged, UNLOGGED);
        let flags = flags | flag(facts.fills_lasting_cache, FILLS_LASTING_CACHE);
        let flags = flags | flag(facts.fills_under_clause, FILLS_UNDER_CLAUSE) | flag(facts.defers, DEFERS);
        let mut behaviour = Self { flags, changes: facts.changes, draws: facts.draws, ..Self::default() };
        let Some(effects) = &facts.effects else {
            return behaviour;
        };
        behaviour.pins = effects.pins;
        behaviour.flags |= flag(effects.unpins, UNPINS)
            | flag(effects.sets_query_timeout, SETS_QUERY_TIMEOUT)
            | flag(effects.sets_idle_timeout, SETS_IDLE_TIMEOUT)
            | flag(effects.sets_parser, SETS_PARSER)
            | flag(effects.reads_sequences, READS_SEQUENCES)
            | flag(effects.runs_unreadable, UNREADABLE)
            | flag(effects.keeps_globals, KEEPS_GLOBALS)
            | flag(effects.defines_code, DEFINES_CODE);
        for change in &effects.settings {
            match change {
                SettingChange::Set(name) => behaviour.set(&name[..].into(), false),
                SettingChange::Reset(name) => behaviour.set(&name[..].into(), true),
                SettingChange::SetParameter(_) | SettingChange::ResetAll => behaviour.flags |= UNREADABLE,
            }
        }
        behaviour
    }

    /// What outlasts a function's own `SET name = value`.
    pub fn of_set_clause(name: &[u8], value: &[u8]) -> Self {
        let changes = CacheInputs::of_setting(name).as_brief();
        let changing = Self { flags: if changes.is_empty() { 0 } else { HAS_CLAUSE }, changes, ..Self::default() };
        match name {
            b"seed" => Self::pinning(Pin::UnknownSetting),
            b"search_path" if TempSchema::within(Some(value)) == TempSchema::First => {
                Self { flags: TEMPORARY_PATH | HAS_CLAUSE, ..changing }
            }
            _ => changing,
        }
    }

    pub fn changing(changes: CacheInputs) -> Self {
        Self { changes, ..Self::default() }
    }

    pub fn filling_lasting_cache() -> Self {
        Self { flags: FILLS_LASTING_CACHE, ..Self::default() }
    }

    pub fn unreadable() -> Self {
        Self { flags: UNREADABLE, ..Self::default() }
    }

    pub fn keeping_globals() -> Self {
        Self { flags: KEEPS_GLOBALS, ..Self::default() }
    }

    pub(super) fn defining_code() -> Self {
        Self { flags: DEFINES_CODE, ..Self::default() }
    }

    pub fn writing() -> Self {
        Self { flags: WRITES, ..Self::default() }
    }

    pub fn locking() -> Self {
        Self { flags: LOCKS, ..Self::default() }
    }

    pub fn external() -> Self {
        Self { flags: EXTERNAL, ..Self::default() }
    }

    pub fn unlogged() -> Self {
        Self { flags: UNLOGGED, ..Self::default() }
    }

    pub fn setting_locally() -> Self {
        Self { flags: SETS_LOCALLY, ..Self::default() }
    }

    /// What unreadable code may reach in a database of which nothing is known.
    pub fn reaching_anything() -> Self {
        Self { flags: REACHABLE, ..Self::default() }
    }

    /// Does what either does.
    pub fn and(mut self, other: &Self) -> Self {
        self.include(other, Via::Same);
        self
    }

    pub fn pinning(pin: Pin) -> Self {
        Self { pins: Pins::of(&[pin]), ..Self::default() }
    }

    pub fn drawing(draws: Draws) -> Self {
        Self { draws, ..Self::default() }
    }

    pub fn is_empty(&self) -> bool {
        self.is_inline() && self.flags == 0 && self.changes.is_empty() && self.draws == Draws::Nothing
    }

    /// Whether it does anything that matters while the transaction is not lost.
    pub fn affects_session(&self) -> bool {
        self.flags & !(CONTINUITY | CACHING) != 0 || self.leaves_state() || self.draws != Draws::Nothing
    }

    /// The part that any unreadable code in the same database may have too.
    pub fn reachable_part(&self) -> Self {
        Self { flags: self.flags & REACHABLE, changes: self.changes.as_brief(), ..Self::default() }
    }

    pub fn is_unreadable(&self) -> bool {
        self.flags & UNREADABLE != 0
    }

    pub(super) fn defines_code(&self) -> bool {
        self.flags & DEFINES_CODE != 0
    }

    /// Whether it may leave state that no statement resets.
    pub fn outlives_reset(&self) -> bool {
        self.flags & KEEPS_GLOBALS != 0 || self.pins.contains(Pin::ServerCode)
    }

    pub fn draws(&self) -> Draws {
        self.draws
    }

    pub fn pins(&self) -> Pins {
        self.pins
    }

    pub fn setting_names(&self) -> impl Iterator<Item = &str> {
        self.settings.iter().map(|(name, _)| &**name)
    }

    pub fn setting_count(&self) -> usize {
        self.settings.len()
    }

    /// Whether it is known to change a setting, or to make state that pins.
    pub fn leaves_state(&self) -> bool {
        !self.pins.is_empty() || !self.settings.is_empty()
    }

    /// Whether one client could see another's state if this were missed.
    pub fn affects_sharing(&self) -> bool {
        self.flags & SHARING != 0 || self.leaves_state()
    }

    /// The part that [`Self::affects_sharing`].
    pub fn sharing_part(&self) -> Self {
        Self { flags: self.flags & SHARING, changes: CacheInputs::NONE, draws: Draws::Nothing, ..self.clone() }
    }

    /// Adds what `other` does. Returns whether that is anything new.
    pub fn include(&mut self, other: &Self, via: Via) -> bool {
        let resets = |it: &Self| it.settings.iter().filter(|(_, may_reset)| *may_reset).count();
        let measure = |it: &Self| (it.settings.len(), resets(it), it.pins, it.flags, it.changes, it.draws);
        let before = measure(self);
        if via == Via::Definition {
            self.flags |= if other.affects_sharing() || other.flags & EXTERNAL != 0 { DEFINES_CODE } else { 0 };
            return measure(self) != before;
        }
        other.settings.iter().for_each(|(name, may_reset)| self.set(name, *may_reset));
        self.flags |= if via == Via::Same { other.flags } else { other.flags & !HAS_CLAUSE };
        if self.flags & (HAS_CLAUSE | FILLS_LASTING_CACHE) == HAS_CLAUSE | FILLS_LASTING_CACHE {
            self.flags |= FILLS_UNDER_CLAUSE;
        }
        if via == Via::Deferred && other.flags & FILLS_LASTING_CACHE != 0 {
            self.flags |= DEFERS;
        }
        self.changes.add(other.changes);
        if via == Via::Deferred && (other.is_unreadable() || other.leaves_state()) {
            self.flags |= SETS_LOCALLY;
        }
        if via == Via::Guess && other.pins.intersects(UNVERIFIABLE) {
            self.pins = self.pins.with(other.pins.without(UNVERIFIABLE));
            self.flags |= if other.outlives_reset() { UNREADABLE | KEEPS_GLOBALS } else { UNREADABLE };
        } else {
            self.pins = self.pins.with(other.pins);
        }
        if self.flags & (CREATES | TEMPORARY_PATH) == CREATES | TEMPORARY_PATH {
            self.pins.insert(Pin::TemporaryObject);
            self.flags |= USES_TEMPORARY;
        }
        self.draws = self.draws.max(match (via, other.draws) {
            (Via::NoDraws, _) | (_, Draws::Nothing) => Draws::Nothing,
            (Via::Call | Via::Deferred, _) => Draws::Value,
            (Via::NewRow, _) => Draws::HiddenValue,
            (_, draws) => draws,
        });
        measure(self) != before
    }

    fn set(&mut self, name: &Arc<str>, may_reset: bool) {
        match self.settings.binary_search_by(|(known, _)| known.cmp(name)) {
            Ok(at) => self.settings[at].1 |= may_reset,
            Err(at) if self.settings.len() < MAX_SETTINGS => self.settings.insert(at, (name.clone(), may_reset)),
            Err(_) => self.flags |= UNREADABLE,
        }
    }

    pub(super) fn is_inline(&self) -> bool {
        self.flags & !INLINE == 0 && self.pins.is_empty() && self.settings.is_empty()
    }

    /// A draw is reported as [`Draws::Value`]: only the statement knows whether the value is hidden.
    pub(super) fn report_inline(&self, facts: &mut Facts) {
        facts.creates |= self.flags & CREATES != 0;
        facts.notifies |= self.flags & NOTIFIES != 0;
        facts.uses_temporary |= self.flags & USES_TEMPORARY != 0;
        facts.may_write |= self.flags & WRITES != 0;
        facts.locks |= self.flags & LOCKS != 0;
        facts.is_external |= self.flags & EXTERNAL != 0;
        facts.uses_unlogged |= self.flags & UNLOGGED != 0;
        facts.sets_locally |= self.flags & SETS_LOCALLY != 0;
        facts.fills_lasting_cache |= self.flags & FILLS_LASTING_CACHE != 0;
        facts.fills_under_clause |= self.flags & FILLS_UNDER_CLAUSE != 0;
        facts.defers |= self.flags & DEFERS != 0;
        facts.changes.add(self.changes);
        facts.draws = facts.draws.max(self.draws.min(Draws::Value));
    }

    pub(super) fn report(&self, found: &mut Findings) {
        self.report_inline(&mut found.facts);
        if self.is_inline() {
            return;
        }
        self.settings.iter().for_each(|(name, may_reset)| found.may_change(name, *may_reset));
        let has = |flag: u32| self.flags & flag != 0;
        if has(UNREADABLE) {
            found.unreadable();
        }
        let effects = found.effects();
        effects.pins = effects.pins.with(self.pins);
        effects.unpins |= has(UNPINS);
        effects.sets_query_timeout |= has(SETS_QUERY_TIMEOUT);
        effects.sets_idle_timeout |= has(SETS_IDLE_TIMEOUT);
        effects.sets_parser |= has(SETS_PARSER);
        effects.reads_sequences |= has(READS_SEQUENCES);
        effects.keeps_globals |= has(KEEPS_GLOBALS);
        effects.defines_code |= has(DEFINES_CODE);
    }
}
