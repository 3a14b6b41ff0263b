//! What the lexer reports about a piece of SQL.

use std::sync::Arc;

use super::hints::Hints;
use super::{CacheInputs, Cleanup, Flow, Kind};

/// Everything that riprap needs to know about one Query or Parse message.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Facts {
    pub first: Kind,
    /// Empty statements are not counted.
    pub statements: u32,
    /// What the statements do to the transaction, in order.
    pub flow: Flow,
    /// Some statement is a `COPY … FROM STDIN`, which changes the protocol.
    pub copies_in: bool,
    /// Some statement may create an object in the first schema of the search path.
    pub creates: bool,
    /// Some statement may draw from a sequence.
    pub draws: Draws,
    /// Some statement may send a notification.
    pub notifies: bool,
    /// Some statement calls `pg_backend_pid()` itself.
    pub names_backend: bool,
    /// Some statement may use a temporary table, even one that is dropped at commit.
    pub uses_temporary: bool,
    /// Some statement may write or notify, even through the server's own code, and so needs its commit.
    pub may_write: bool,
    /// Some statement may take an advisory lock or run `LOCK`, even through the server's own code.
    pub locks: bool,
    /// Some statement may have effects outside the database, which no rollback undoes.
    pub is_external: bool,
    /// Some statement may use an unlogged table, which a crash empties.
    pub uses_unlogged: bool,
    /// The value of a setting before the commit may not be the one after it, as with `SET LOCAL`.
    pub sets_locally: bool,
    /// Some statement may change settings of these kinds, even if only locally.
    pub changes: CacheInputs,
    /// Some statement may fill a cache that lasts as long as the backend, with what its search path or role gives.
    pub fills_lasting_cache: bool,
    /// It may do so inside a function that has a `SET` clause or is `SECURITY DEFINER`.
    pub fills_under_clause: bool,
    /// It may leave a cursor or a deferred trigger to do so later.
    pub defers: bool,
    /// `None` for ordinary SQL, which therefore costs no allocation.
    pub effects: Option<Arc<Effects>>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Draws {
    #[default]
    Nothing,
    /// The client may be given the value, as by `RETURNING` or `nextval()`, or the value is not that of its own row.
    Value,
    /// An insert without `RETURNING` draws for its own row, so its client may ask for `lastval()` next.
    HiddenValue,
}

impl Facts {
    /// The kind of the statement, unless there are several.
    pub fn lone(&self) -> Option<Kind> {
        (self.statements <= 1).then_some(self.first)
    }

    /// Whether it is a `COMMIT` alone, which begins no new transaction.
    #[inline]
    pub fn is_lone_commit(&self) -> bool {
        self.lone() == Some(Kind::Commit { chain: false })
    }

    /// Adds what unreadable code may do if it runs `value`, such as a parameter of a Bind, as SQL.
    pub fn add_hints(&mut self, value: &[u8]) {
        if self.effects.as_ref().is_some_and(|effects| effects.runs_unreadable) {
            let mut hints = Hints::default();
            hints.feed(value);
            let hinted = hints.finish();
            hinted.report_inline(self);
            if let Some(effects) = self.effects.as_mut().filter(|_| hinted.defines_code()) {
                Arc::make_mut(effects).defines_code = true;
            }
        }
    }

    /// Whether it begins a transaction, does something in it, and leaves it open.
    pub fn opens_transaction(&self) -> bool {
        self.statements > 1 && self.flow.path(false).inside
    }

    /// The effects, if every statement is a cleanup, apart from a `ROLLBACK` that comes first.
    pub fn cleanup(&self) -> Option<&Effects> {
        let rollbacks = usize::from(self.first == Kind::Rollback { chain: false });
        let is_all = |effects: &&Effects| effects.cleanups.len() + rollbacks == self.statements as usize;
        self.effects.as_deref().filter(is_all).filter(|_| !self.flow.writes)
    }

    pub fn is_cleanup_without_rows(&self) -> bool {
        self.cleanup().is_some_and(|effects| !effects.cleanups.contains(&Cleanup::UnlockAll))
    }
}

/// What some SQL may do to the session beyond its transaction.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Effects {
    /// Session settings that may change, in order. Only the last mention of each is kept,
    /// except that a `Reset` in the server's own code, which may not run, comes after a `Set`.
    pub settings: Vec<SettingChange>,
    /// Settings that a top-level `SET LOCAL … TO DEFAULT` resets for the rest of the transaction.
    pub local_resets: Vec<Box<str>>,
    /// The parameters of the Bind, counted from 0, that name the setting of a `set_config($n, …, true)`.
    pub local_parameters: Vec<u16>,
    /// State that may be created and cannot be moved to another server connection.
    pub pins: Pins,
    /// A pin may end: `UNLISTEN`, an advisory unlock, `DROP`, `CLOSE`, `DEALLOCATE`, `DISCARD`.
    pub unpins: bool,
    /// `statement_timeout` may be set, even if only locally.
    pub sets_query_timeout: bool,
    /// `idle_in_transaction_session_timeout` may be set, even if only locally.
    pub sets_idle_timeout: bool,
    /// One of [`PARSER_SETTINGS`] may be set or reset, even if only locally.
    pub sets_parser: bool,
    /// A top-level `DEALLOCATE ALL` or `DISCARD ALL`.
    pub deallocates_all: bool,
    /// Prepared statements that top-level SQL names, in order.
    pub prepared: Vec<(Verb, Box<[u8]>)>,
    /// Databases that must have no connections: those dropped, renamed, moved or used as a template.
    pub exclusive_databases: Vec<Box<[u8]>>,
    /// It may run code that riprap cannot read, such as dynamic SQL.
    pub runs_unreadable: bool,
    /// That code may keep state that no statement resets, such as the global variables of its language.
    pub keeps_globals: bool,
    /// It may give the database code that changes a session, so the catalog must be surveyed again.
    /// Until then that code is unreadable.
    pub defines_code: bool,
    /// Names of functions or relations that the catalog lacks.
    pub unseen: Vec<Box<[u8]>>,
    /// It may call `lastval()` or `currval()`.
    pub reads_sequences: bool,
    /// It has a top-level `LISTEN` or `UNLISTEN`.
    pub changes_channels: bool,
    /// It builds, rebuilds or drops an index, or detaches a partition, `CONCURRENTLY`. No rollback undoes that.
    pub is_concurrent: bool,
    /// It calls `pg_cancel_backend` or `pg_terminate_backend` itself.
    pub signals_backend: bool,
    /// The statements that only drop session state, in order.
    pub cleanups: Vec<Cleanup>,
}

impl Effects {
    /// Whether the setting called `name` is reset. `RESET ALL` leaves the role and the session authorization.
    pub fn resets(&self, name: &[u8]) -> bool {
        let is_identity = matches!(name, b"role" | b"session_authorization");
        self.settings.iter().any(|change| match change {
            SettingChange::Reset(reset) => reset.as_bytes() == name,
            SettingChange::ResetAll => !is_identity || self.cleanups.contains(&Cleanup::DiscardAll),
            _ => false,
        })
    }

    pub fn may_change_query_timeout(&self) -> bool {
        const NAME: &str = "statement_timeout";
        self.sets_query_timeout || self.resets(NAME.as_bytes()) || self.local_resets.iter().any(|name| **name == *NAME)
    }

    /// The pins whose state is certain to be gone once the cleanups have run.
    pub fn ended_pins(&self) -> Pins {
        let ended = |cleanup: &Cleanup| match cleanup {
            Cleanup::CloseAll => Pins::of(&[Pin::HeldCursor]),
            Cleanup::UnlistenAll => Pins::of(&[Pin::Listen]),
            Cleanup::UnlockAll => Pins::of(&[Pin::AdvisoryLock]),
            Cleanup::DeallocateAll => Pins::of(&[Pin::SqlPrepare, Pin::LargeStatement]),
            Cleanup::DiscardAll => {
                Pins::of(&Pin::ALL).without(Pins::of(&[Pin::Load, Pin::ServerCode, Pin::Replication]))
            }
            Cleanup::DiscardSequences => Pins::of(&[Pin::Sequence]),
            Cleanup::DiscardTemp => Pins::of(&[Pin::TemporaryObject]),
            Cleanup::Reset if self.settings.contains(&SettingChange::ResetAll) => Pins::of(&[Pin::UnknownSetting]),
            _ => Pins::default(),
        };
        let role = if self.resets(b"session_authorization") { Pins::of(&[Pin::Role]) } else { Pins::default() };
        self.cleanups.iter().map(ended).fold(role, Pins::with)
    }
}

/// Settings that change what the text of a statement means, at the moment it is parsed.
pub const PARSER_SETTINGS: [&str; 11] = [
    "array_nulls",
    "backslash_quote",
    "client_encoding",
    "datestyle",
    "intervalstyle",
    "lc_monetary",
    "standard_conforming_strings",
    "timezone",
    "timezone_abbreviations",
    "transform_null_equals",
    "xmloption",
];

/// Names are the server's own, in lower-case ASCII: `SET TIME ZONE` names `timezone`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum SettingChange {
    Set(Box<str>),
    /// `set_config($n, …)`: the name is this parameter of the Bind, counted from 0.
    SetParameter(u16),
    /// `RESET`, or `SET … TO DEFAULT`.
    Reset(Box<str>),
    /// `RESET ALL` or `DISCARD ALL`.
    ResetAll,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verb {
    Prepare,
    Execute,
    Deallocate,
}

/// A reason why a client must keep its server connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pin {
    Listen,
    AdvisoryLock,
    TemporaryObject,
    HeldCursor,
    SqlPrepare,
    Load,
    /// A function named in `pin_on`.
    Function,
    /// `lastval()` or `currval()`. The lexer never reports this one.
    Sequence,
    /// A setting whose name or value cannot be known, or more effects than the lexer keeps.
    UnknownSetting,
    /// A prepared statement too large for riprap to keep. The lexer never reports this one.
    LargeStatement,
    /// A setting that the user who logged in may not set again. The lexer never reports this one.
    PrivilegedSetting,
    /// The server's own code has state that riprap can neither read nor reset, such as a `dblink` connection.
    ServerCode,
    /// A temporary replication slot, a backup or a replication origin.
    Replication,
    /// A role or session authorization that has not been read back. It never pins, but can be lost like state that does.
    Role,
}

impl Pin {
    pub const ALL: [Self; 13] = [
        Self::Listen,
        Self::AdvisoryLock,
        Self::TemporaryObject,
        Self::HeldCursor,
        Self::SqlPrepare,
        Self::Load,
        Self::Function,
        Self::Sequence,
        Self::UnknownSetting,
        Self::LargeStatement,
        Self::PrivilegedSetting,
        Self::ServerCode,
        Self::Replication,
    ];

    /// The label in logs and metrics.
    pub fn name(self) -> &'static str {
        match self {
            Self::Listen => "listen",
            Self::AdvisoryLock => "advisory_lock",
            Self::TemporaryObject => "temporary_object",
            Self::HeldCursor => "held_cursor",
            Self::SqlPrepare => "sql_prepare",
            Self::Load => "load",
            Self::Function => "pin_on",
            Self::Sequence => "sequence",
            Self::UnknownSetting => "unknown_setting",
            Self::LargeStatement => "large_statement",
            Self::PrivilegedSetting => "privileged_setting",
            Self::ServerCode => "server_code",
            Self::Replication => "replication",
            Self::Role => "role",
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Pins(u16);

impl Pins {
    pub const fn of(pins: &[Pin]) -> Self {
        match pins {
            [] => Self(0),
            [first, rest @ ..] => Self(1 << *first as u16 | Self::of(rest).0),
        }
    }

    pub fn insert(&mut self, pin: Pin) {
        *self = self.with(Self::of(&[pin]));
    }

    pub fn remove(&mut self, pin: Pin) {
        *self = self.without(Self::of(&[pin]));
    }

    pub fn with(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }

    pub fn without(self, other: Self) -> Self {
        Self(self.0 & !other.0)
    }

    pub fn intersects(self, other: Self) -> bool {
        self.0 & other.0 != 0
    }

    pub fn contains(self, pin: Pin) -> bool {
        self.0 & Self::of(&[pin]).0 != 0
    }

    pub fn is_empty(self) -> bool {
        self.0 == 0
    }

    pub fn iter(self) -> impl Iterator<Item = Pin> {
        Pin::ALL.into_iter().filter(move |pin| self.contains(*pin))
    }

    /// The labels of all, with commas between.
    pub fn names(self) -> String {
        self.iter().map(Pin::name).collect::<Vec<_>>().join(",")
    }
}
