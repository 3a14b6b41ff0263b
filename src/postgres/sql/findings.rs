//! Builds [`Facts`] during a scan, with the rules for settings that need special handling.

use std::mem::take;
use std::sync::Arc;

use smallvec::SmallVec;

use super::code::Link;
use super::{Behaviour, Cleanup, Draws, Effects, Facts, Flow, Index, Kind, Name, PARSER_SETTINGS, Pin, SettingChange};
use super::{CacheInputs, LoginTriggers, Use, Verb, Via};

/// How many settings and databases are kept, each.
const MAX_KEPT: usize = 256;
/// How many mentions of prepared statements, and how many cleanups, are kept.
const MAX_STATEMENTS: usize = 20_000;
/// A statement with more unseen names than this counts as unreadable.
const MAX_UNSEEN: usize = 32;

/// Where the SQL being scanned appears.
#[derive(Clone, Copy, PartialEq)]
pub enum Place {
    /// In a Query or Parse message.
    Request,
    /// In PL/pgSQL.
    Block,
    /// In the body of an SQL function, or in a string inside PL/pgSQL, which may be only a part of some SQL.
    Dynamic,
    /// At the start of a routine's body, which is either of those.
    Routine,
}

/// What a `SET`, a `RESET` or a `set_config` does to its setting.
#[derive(Clone, Copy, Default)]
pub struct Assignment {
    /// It lasts only as long as the transaction.
    pub local: bool,
    pub reset: bool,
    pub temporary_schema: TempSchema,
}

/// Where a value names `pg_temp`.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum TempSchema {
    #[default]
    Nowhere,
    Somewhere,
    First,
}

impl TempSchema {
    /// Searches a string, which is `None` if it was too long to keep.
    pub fn within(value: Option<&[u8]>) -> Self {
        const SCHEMA: &[u8] = b"pg_temp";
        let Some(value) = value else {
            return Self::Somewhere;
        };
        let start = value.windows(SCHEMA.len()).position(|window| window.eq_ignore_ascii_case(SCHEMA));
        match start.and_then(|start| value.get(..start)) {
            None => Self::Nowhere,
            Some(before) if before.contains(&b',') => Self::Somewhere,
            Some(_) => Self::First,
        }
    }
}

pub struct Findings {
    pub place: Place,
    pub facts: Facts,
    effects: Option<Box<Effects>>,
    /// The names that are left for the catalog to resolve, if this is the server's own code.
    links: Vec<Link>,
    is_server_code: bool,
    /// The code that the current statement runs without naming it.
    implied: SmallVec<[(Name, Use); 3]>,
    has_unseen_call: bool,
}

impl Findings {
    pub fn new(place: Place) -> Self {
        let (facts, links, implied) = Default::default();
        Self { place, facts, effects: None, links, is_server_code: false, implied, has_unseen_call: false }
    }

    pub fn of_server_code(place: Place) -> Self {
        Self { is_server_code: true, ..Self::new(place) }
    }

    pub fn link(&mut self, name: Name, how: Use) {
        self.links.push((name, how, Via::Call));
    }

    pub fn take_links(&mut self) -> Vec<Link> {
        take(&mut self.links)
    }

    pub fn imply(&mut self, name: Name, how: Use) {
        if !self.implied.contains(&(name, how)) {
            self.implied.push((name, how));
        }
    }

    pub fn take_implied(&mut self) -> impl Iterator<Item = (Name, Use)> + use<> {
        take(&mut self.implied).into_iter()
    }

    pub fn unseen(&mut self, name: &[u8], is_call: bool) {
        self.has_unseen_call |= is_call;
        let unseen = &mut self.effects().unseen;
        match unseen.iter().any(|known| **known == *name) {
            true => {}
            false if unseen.len() < MAX_UNSEEN => unseen.push(name.into()),
            false => self.unreadable(),
        }
    }

    pub fn forget_unseen(&mut self) {
        self.has_unseen_call = false;
        self.effects.iter_mut().for_each(|effects| effects.unseen.clear());
    }

    /// Returns whether the pin had been found.
    pub fn forget(&mut self, pin: Pin) -> bool {
        let effects = self.effects.as_mut().filter(|effects| effects.pins.contains(pin));
        effects.map(|effects| effects.pins.remove(pin)).is_some()
    }

    pub fn unreadable(&mut self) {
        self.effects().runs_unreadable = true;
        (self.facts.notifies, self.facts.uses_temporary, self.facts.may_write) = (true, true, true);
        self.draw(Draws::Value);
    }

    pub fn is_unreadable(&self) -> bool {
        self.effects.as_ref().is_some_and(|effects| effects.runs_unreadable)
    }

    /// Ends the scan, with whatever else unreadable code can do in this database.
    pub fn close(&mut self, index: Option<&Index>) {
        // New code may be run and dropped again before any survey can see it.
        if self.effects.as_ref().is_some_and(|effects| effects.defines_code) {
            self.unreadable();
        }
        if let Some(named) = index.filter(|_| self.is_unreadable()).and_then(|index| index.get(Name::UNREADABLE)) {
            named.behaviour(Use::Call).report(self);
        }
        if let Some(effects) = &mut self.effects
            && let Some(triggers) = index.and_then(LoginTriggers::of)
        {
            triggers.extend(effects);
        }
    }

    /// The server's own code may or may not change this setting, so it undoes no earlier change.
    pub fn may_change(&mut self, name: &str, may_reset: bool) {
        let is_reset = |change: &SettingChange| matches!(change, SettingChange::Reset(reset) if **reset == *name);
        let may_reset = may_reset || self.effects().settings.iter().any(is_reset);
        self.change(SettingChange::Set(name.into()));
        if may_reset {
            self.keep(SettingChange::Reset(name.into()), MAX_KEPT, |effects| &mut effects.settings);
        }
    }

    /// `DISCARD`, of anything.
    pub fn discard(&mut self) {
        self.unpin();
        if self.is_server_code {
            self.unreadable();
        }
    }

    pub fn take_facts(&mut self) -> Facts {
        Facts { effects: self.effects.take().map(Arc::from), ..take(&mut self.facts) }
    }

    pub fn effects(&mut self) -> &mut Effects {
        self.effects.get_or_insert_default()
    }

    pub fn statement(&mut self, kind: Kind) {
        if kind == Kind::Empty {
            return;
        }
        let facts = &mut self.facts;
        if facts.statements == 0 {
            (facts.first, facts.flow) = (kind, Flow::of(kind));
        } else {
            facts.flow = facts.flow.then(Flow::of(kind));
        }
        facts.statements = facts.statements.saturating_add(1);
    }

    pub fn pin(&mut self, pin: Pin) {
        self.facts.uses_temporary |= pin == Pin::TemporaryObject;
        self.effects().pins.insert(pin);
    }

    /// `LISTEN` or `UNLISTEN`. Inside code it may or may not run, so only the server connection knows the channels.
    pub fn change_channels(&mut self) {
        match self.place {
            Place::Request => self.effects().changes_channels = true,
            _ => self.pin(Pin::Listen),
        }
    }

    pub fn read_sequences(&mut self) {
        self.effects().reads_sequences = true;
    }

    pub fn draw(&mut self, draws: Draws) {
        self.facts.draws = self.facts.draws.max(draws);
    }

    /// A change to an index or a partition that takes several transactions. The server refuses one inside code.
    pub fn concurrent(&mut self) {
        if self.place == Place::Request {
            self.effects().is_concurrent = true;
        }
    }

    pub fn unpin(&mut self) {
        self.effects().unpins = true;
    }

    /// Any setting may change.
    pub fn unknown_setting(&mut self) {
        self.pin(Pin::UnknownSetting);
        self.facts.changes = CacheInputs::ALL;
        let effects = self.effects();
        effects.sets_query_timeout = true;
        effects.sets_idle_timeout = true;
        effects.sets_parser = true;
    }

    pub fn reset_all(&mut self) {
        self.change(SettingChange::ResetAll);
        self.facts.changes.add(CacheInputs::FORMATS.with(CacheInputs::SEARCH_PATH));
        self.effects().sets_parser = true;
        self.unpin();
    }

    /// An assignment to a setting, whose name is `None` if it cannot be known.
    pub fn assign(&mut self, name: Option<&[u8]>, how: Assignment) {
        self.facts.sets_locally |= how.local;
        let Some(name) = name.and_then(plain_name) else {
            self.facts.changes = CacheInputs::ALL;
            if how.local {
                let effects = self.effects();
                (effects.sets_query_timeout, effects.sets_idle_timeout) = (true, true);
            } else {
                self.unknown_setting();
            }
            return;
        };
        self.facts.changes.add(CacheInputs::of_setting(name.as_bytes()));
        let is = |known: &str| name.eq_ignore_ascii_case(known);
        if PARSER_SETTINGS.into_iter().any(is) {
            self.effects().sets_parser = true;
        } else if is("statement_timeout") && !how.reset {
            self.effects().sets_query_timeout = true;
        } else if is("idle_in_transaction_session_timeout") && !how.reset {
            self.effects().sets_idle_timeout = true;
        } else if is("search_path") {
            // If a local path starts with `pg_temp`, a table created under it outlives the transaction.
            let least = if how.local { TempSchema::First } else { TempSchema::Somewhere };
            if how.temporary_schema >= least {
                self.pin(Pin::TemporaryObject);
            }
        } else if is("seed") {
            // It cannot be read back, and a rollback does not undo it.
            if !how.reset {
                self.pin(Pin::UnknownSetting);
            }
            return;
        }
        if !how.local || self.place == Place::Request && (how.reset || self.has_local_resets()) {
            self.record(&name.to_ascii_lowercase(), how);
        }
    }

    /// A local assignment to the setting that this parameter of the Bind names.
    pub fn assign_parameter_locally(&mut self, index: u16) {
        self.facts.sets_locally = true;
        self.keep(index, MAX_KEPT, |effects| &mut effects.local_parameters);
    }

    fn has_local_resets(&self) -> bool {
        self.effects.as_ref().is_some_and(|effects| !effects.local_resets.is_empty())
    }

    fn record(&mut self, name: &str, how: Assignment) {
        let names: &[&str] = match name {
            "transaction_isolation" | "transaction_read_only" | "transaction_deferrable" => &[],
            "session_authorization" => &[name, "role"],
            // Old names that the server still accepts.
            "sort_mem" => &["work_mem"],
            "vacuum_mem" => &["maintenance_work_mem"],
            _ => &[name],
        };
        for &name in names {
            self.effects.iter_mut().for_each(|effects| effects.local_resets.retain(|earlier| **earlier != *name));
            match (how.local, how.reset) {
                (false, false) => self.change(SettingChange::Set(name.into())),
                (false, true) => self.change(SettingChange::Reset(name.into())),
                (true, true) => self.keep(name.into(), MAX_KEPT, |effects| &mut effects.local_resets),
                (true, false) => {}
            }
        }
    }

    pub fn change(&mut self, change: SettingChange) {
        use SettingChange::{Reset, Set};
        let is_code = self.place != Place::Request;
        let settings = &mut self.effects().settings;
        settings.retain(|earlier| match (earlier, &change) {
            // Inside code, the reset may be the branch that is not taken.
            (Set(_), Reset(_)) if is_code => true,
            (Set(earlier) | Reset(earlier), Set(name) | Reset(name)) => earlier != name,
            _ => *earlier != change,
        });
        self.keep(change, MAX_KEPT, |effects| &mut effects.settings);
    }

    pub fn prepared(&mut self, verb: Verb, name: &[u8]) {
        if self.place == Place::Request {
            self.keep((verb, name.into()), MAX_STATEMENTS, |effects| &mut effects.prepared);
        }
    }

    /// `DEALLOCATE` of one statement, or of all.
    pub fn deallocate(&mut self, name: Option<&[u8]>) {
        self.unpin();
        match name {
            _ if self.is_server_code => self.unreadable(),
            // Inside a `DO` it may or may not run, so which statements remain is unknown.
            _ if self.place != Place::Request => self.pin(Pin::UnknownSetting),
            Some(name) => self.prepared(Verb::Deallocate, name),
            None => self.effects().deallocates_all = true,
        }
    }

    /// Records a cleanup whose effects are already reported. Returns whether it counts as one.
    pub fn cleanup(&mut self, cleanup: Cleanup) -> bool {
        let counts = |effects: &&mut Effects| effects.pins.is_empty() && effects.cleanups.len() < MAX_STATEMENTS;
        let effects = self.effects.as_deref_mut().filter(counts).filter(|_| self.place == Place::Request);
        effects.map(|effects| effects.cleanups.push(cleanup)).is_some()
    }

    pub fn exclusive_database(&mut self, database: &[u8]) {
        if self.place == Place::Request {
            self.keep(database.into(), MAX_KEPT, |effects| &mut effects.exclusive_databases);
        }
    }

    fn keep<T>(&mut self, item: T, most: usize, list: fn(&mut Effects) -> &mut Vec<T>) {
        let list = list(self.effects());
        if list.len() < most {
            list.push(item);
        } else {
            self.unknown_setting();
        }
    }

    /// Adds the findings from SQL inside a string.
    pub fn merge(&mut self, inner: &mut Self) {
        self.facts.creates |= inner.facts.creates;
        self.facts.notifies |= inner.facts.notifies;
        self.facts.uses_temporary |= inner.facts.uses_temporary;
        self.facts.may_write |= inner.facts.may_write;
        self.facts.locks |= inner.facts.locks;
        self.facts.is_external |= inner.facts.is_external;
        self.facts.uses_unlogged |= inner.facts.uses_unlogged;
        self.facts.sets_locally |= inner.facts.sets_locally;
        self.facts.changes.add(inner.facts.changes);
        self.facts.fills_lasting_cache |= inner.facts.fills_lasting_cache;
        self.facts.fills_under_clause |= inner.facts.fills_under_clause;
        self.facts.defers |= inner.facts.defers;
        self.draw(inner.facts.draws.min(Draws::Value));
        self.links.append(&mut inner.links);
        self.has_unseen_call |= inner.has_unseen_call;
        let Some(inner) = inner.effects.take() else {
            return;
        };
        let effects = self.effects();
        effects.pins = effects.pins.with(inner.pins);
        effects.unpins |= inner.unpins;
        effects.reads_sequences |= inner.reads_sequences;
        effects.sets_query_timeout |= inner.sets_query_timeout;
        effects.sets_idle_timeout |= inner.sets_idle_timeout;
        effects.sets_parser |= inner.sets_parser;
        effects.runs_unreadable |= inner.runs_unreadable;
        effects.keeps_globals |= inner.keeps_globals;
        effects.defines_code |= inner.defines_code;
        inner.unseen.iter().for_each(|name| self.unseen(name, false));
        for change in inner.settings {
            match change {
                // Code need not run to its end, so the earlier value may be the one that stays.
                SettingChange::Reset(name) if self.is_set(&name) => self.may_change(&name, true),
                change => self.change(change),
            }
        }
    }

    fn is_set(&mut self, name: &str) -> bool {
        self.effects().settings.iter().any(|change| matches!(change, SettingChange::Set(set) if **set == *name))
    }

    /// Adds the findings from the body of a routine that is being defined.
    pub fn merge_definition(&mut self, body: &mut Self) {
        if body.has_unseen_call {
            self.effects().defines_code = true;
        }
        self.merge_stored(body, false);
    }

    /// Takes the findings from expressions that a statement stores, and perhaps runs on existing rows.
    pub fn merge_stored(&mut self, stored: &mut Self, may_run: bool) {
        if stored.effects.is_none() && stored.links.is_empty() && !stored.facts.locks && !stored.facts.is_external {
            stored.facts = Facts::default();
            return;
        }
        let (mut links, whole) = (stored.take_links(), Behaviour::of(&stored.take_facts()));
        let behaviour = whole.sharing_part().and(&whole.reachable_part());
        let mut passed = Behaviour::default();
        for via in [Via::Definition, Via::Guess].into_iter().take(1 + usize::from(may_run)) {
            links.iter_mut().for_each(|link| link.2 = via);
            self.links.extend(&links);
            passed.include(&behaviour, via);
        }
        passed.report(self);
    }
}

/// A name that means the same in every encoding, and holds no placeholder of `format`.
fn plain_name(name: &[u8]) -> Option<&str> {
    let plain = |byte: &u8| byte.is_ascii_alphanumeric() || b"_.$-".contains(byte);
    let known = !name.is_empty() && name.iter().all(plain);
    std::str::from_utf8(name).ok().filter(|_| known)
}
