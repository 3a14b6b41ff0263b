//! Finds calls of the functions that use session state, anywhere in a statement.

use super::findings::{Findings, Place};
use super::lookup::Lookup;
use super::set_config::SetConfig;
use super::slot::Slot;
use super::token::Token::{self, Symbol};
use super::{Draws, Pin, PinOn};

/// How many `set_config` calls may be inside each other.
const MAX_NESTED: usize = 16;

/// When the expressions in a statement are evaluated.
#[derive(Clone, Copy, PartialEq)]
pub enum Evaluation {
    Now,
    /// On each `EXECUTE`, and with its parameters rather than those of a Bind.
    Prepared,
    /// They are stored, and may be run on existing rows, as in `ALTER TABLE`.
    Maybe,
    /// They are only stored, as in a view.
    Stored,
    /// Functions are only named, as in a `GRANT`.
    Never,
}

impl Evaluation {
    pub fn is_stored(self) -> bool {
        matches!(self, Self::Maybe | Self::Stored)
    }
}

/// A regular expression that matches the name of every built-in function that the lexer reports in stored code, and few others.
pub const WATCHED_FUNCTIONS: &str = "^(set_config|setseed|(last|curr|next|set)val|ts_stat|ts_rewrite|.*_to_xml.*|\
    lo_.*|lowrite|pg_(notify|listening_channels|.*advisory.*|.*backup.*|.*replication_(slot|origin).*|log(ical)?_.*|\
    (cancel|terminate)_backend|reload_conf|rotate_logfile|promote|switch_wal|create_restore_point|wal_replay_.*|\
    export_snapshot|import_system_collations|stat_reset.*|(clear|restore)_.*_stats))$";

#[derive(Clone, Copy)]
pub enum Function {
    SetConfig,
    Pins(Pin),
    Unpins,
    ReadsSequence,
    Draws,
    SetsSequence,
    Writes,
    /// It takes an advisory lock that ends with the transaction.
    Locks,
    /// It acts at once, on the server or on another session.
    External,
    /// It ends a backup, a replication slot or a replication origin's session.
    EndsReplication,
    /// `pg_logical_emit_message`, whose first argument says whether a rollback takes the message back.
    EmitsMessage,
    Notifies,
    NamesBackend,
    SignalsBackend,
    /// It runs SQL that it is given as text, or reads relations that only a string names.
    RunsSql,
    MakesSlot {
        is_copy: bool,
    },
}

#[derive(Clone, Copy, Default)]
enum After {
    #[default]
    Other,
    Function(Function),
    Parenthesis,
    /// `(x).`, after which a function's name calls it on `x`.
    FieldDot,
    /// `pg_logical_emit_message(`.
    Message,
    /// `pg_logical_emit_message(true`.
    TransactionalMessage,
}

#[derive(Default)]
pub struct Calls {
    after: After,
    /// The innermost open `set_config`. It is not in `outer`, so that an unnested call allocates nothing.
    open: Option<SetConfig>,
    outer: Vec<SetConfig>,
    lookup: Option<Lookup>,
    slot: Option<Slot>,
}

impl Calls {
    pub fn push(&mut self, token: Token<'_>, depth: u32, evaluation: Evaluation, pin_on: &PinOn, found: &mut Findings) {
        if let Some(lookup) = &mut self.lookup {
            lookup.push(token);
        }
        match &mut self.open {
            Some(call) if call.encloses(depth) => call.push(token, depth),
            Some(_) => self.close(found),
            None => {}
        }
        match &mut self.slot {
            Some(slot) if slot.encloses(depth) => slot.push(token, depth),
            Some(_) => self.close_slot(found),
            None => {}
        }
        let function = token.identifier().and_then(|name| Function::named(name, evaluation, pin_on));
        self.after = match (self.after, token) {
            (After::Message, Token::Word(b"true")) => return self.after = After::TransactionalMessage,
            (After::TransactionalMessage, Symbol(b',')) => After::Other,
            (After::Message | After::TransactionalMessage, _) => {
                found.facts.is_external = true;
                After::Other
            }
            (after, _) => after,
        };
        self.after = match (self.after, token, function) {
            (After::Function(function), Symbol(b'('), _) | (After::FieldDot, _, Some(function)) => {
                let has_bind = evaluation == Evaluation::Now && found.place == Place::Request;
                found.facts.may_write |= function.writes();
                found.facts.locks |= function.locks();
                found.facts.is_external |= function.is_external();
                match function {
                    Function::SetConfig => self.open(SetConfig::new(depth, has_bind), found),
                    Function::Pins(pin) => found.pin(pin),
                    Function::Unpins | Function::EndsReplication => found.unpin(),
                    Function::ReadsSequence => found.read_sequences(),
                    Function::Draws | Function::SetsSequence => found.draw(Draws::Value),
                    Function::Writes | Function::Locks | Function::External => {}
                    Function::EmitsMessage => return self.after = After::Message,
                    Function::RunsSql => found.unreadable(),
                    Function::Notifies => found.facts.notifies = true,
                    Function::NamesBackend => found.facts.names_backend |= found.place == Place::Request,
                    Function::SignalsBackend if has_bind => found.effects().signals_backend = true,
                    Function::SignalsBackend => {}
                    Function::MakesSlot { .. } if self.slot.is_some() => found.pin(Pin::Replication),
                    Function::MakesSlot { is_copy } => self.slot = Some(Slot::new(depth, is_copy)),
                }
                After::Other
            }
            (_, _, Some(function)) => After::Function(function),
            (_, Symbol(b')'), _) => After::Parenthesis,
            (After::Parenthesis, Symbol(b'.'), _) => After::FieldDot,
            _ => After::Other,
        };
    }

    fn open(&mut self, call: SetConfig, found: &mut Findings) {
        if self.outer.len() + 1 >= MAX_NESTED {
            return found.unknown_setting();
        }
        self.outer.extend(self.open.replace(call));
    }

    fn close(&mut self, found: &mut Findings) {
        let call = std::mem::replace(&mut self.open, self.outer.pop());
        if let Some(lookup) = call.and_then(|call| call.finish(found))
            && let Some(earlier) = self.lookup.replace(lookup)
        {
            earlier.finish(found);
        }
    }

    fn close_slot(&mut self, found: &mut Findings) {
        if self.slot.take().is_some_and(Slot::may_be_temporary) {
            found.pin(Pin::Replication);
        }
    }

    /// Ends the statement. A call is still open only in a part of some dynamic SQL.
    pub fn finish(&mut self, found: &mut Findings) {
        self.after = After::Other;
        self.close_slot(found);
        while self.open.is_some() {
            self.close(found);
        }
        if let Some(lookup) = self.lookup.take() {
            lookup.finish(found);
        }
    }
}

impl Function {
    fn writes(self) -> bool {
        matches!(self, Self::Draws | Self::SetsSequence | Self::Writes | Self::EmitsMessage | Self::Notifies)
    }

    pub fn locks(self) -> bool {
        matches!(self, Self::Locks | Self::Pins(Pin::AdvisoryLock))
    }

    pub fn is_external(self) -> bool {
        matches!(self, Self::External | Self::SignalsBackend | Self::SetsSequence | Self::EndsReplication)
            || matches!(self, Self::MakesSlot { .. } | Self::Pins(Pin::Replication))
    }

    /// Runs for every word of every query, and few words have the length and initial of a name that can match.
    #[inline]
    pub fn named(name: &[u8], evaluation: Evaluation, pin_on: &PinOn) -> Option<Self> {
        let may_match =
            name.len() >= "setval".len() && matches!(name, [b'c' | b'd' | b'l' | b'n' | b'p' | b'q' | b's' | b't', ..]);
        if may_match || !pin_on.is_empty() { Self::find(name, evaluation, pin_on) } else { None }
    }

    #[inline(never)]
    fn find(name: &[u8], evaluation: Evaluation, pin_on: &PinOn) -> Option<Self> {
        match name {
            _ if evaluation == Evaluation::Never => None,
            _ if pin_on.contains(name) => Some(Self::Pins(Pin::Function)),
            b"set_config" => Some(Self::SetConfig),
            b"setseed" => Some(Self::Pins(Pin::UnknownSetting)),
            b"lastval" | b"currval" => Some(Self::ReadsSequence),
            b"nextval" => Some(Self::Draws),
            b"setval" => Some(Self::SetsSequence),
            b"ts_stat" | b"ts_rewrite" | b"query_to_xml" | b"query_to_xml_and_xmlschema" => Some(Self::RunsSql),
            b"table_to_xml" | b"schema_to_xml" | b"database_to_xml" => Some(Self::RunsSql),
            b"table_to_xml_and_xmlschema" | b"schema_to_xml_and_xmlschema" | b"database_to_xml_and_xmlschema" => {
                Some(Self::RunsSql)
            }
            b"pg_backend_pid" => Some(Self::NamesBackend),
            b"pg_cancel_backend" | b"pg_terminate_backend" => Some(Self::SignalsBackend),
            b"pg_notify" => Some(Self::Notifies),
            b"pg_listening_channels" => Some(Self::Pins(Pin::Listen)),
            b"pg_create_physical_replication_slot" | b"pg_create_logical_replication_slot" => {
                Some(Self::MakesSlot { is_copy: false })
            }
            b"pg_copy_physical_replication_slot" | b"pg_copy_logical_replication_slot" => {
                Some(Self::MakesSlot { is_copy: true })
            }
            b"pg_backup_start" | b"pg_start_backup" | b"pg_replication_origin_session_setup" => {
                Some(Self::Pins(Pin::Replication))
            }
            b"pg_backup_stop"
            | b"pg_stop_backup"
            | b"pg_replication_origin_session_reset"
            | b"pg_drop_replication_slot" => Some(Self::EndsReplication),
            b"pg_advisory_lock"
            | b"pg_advisory_lock_shared"
            | b"pg_try_advisory_lock"
            | b"pg_try_advisory_lock_shared" => Some(Self::Pins(Pin::AdvisoryLock)),
            b"pg_advisory_unlock" | b"pg_advisory_unlock_shared" | b"pg_advisory_unlock_all" => Some(Self::Unpins),
            b"pg_advisory_xact_lock" | b"pg_advisory_xact_lock_shared" => Some(Self::Locks),
            b"pg_try_advisory_xact_lock" | b"pg_try_advisory_xact_lock_shared" => Some(Self::Locks),
            b"pg_logical_emit_message" => Some(Self::EmitsMessage),
            b"lo_creat" | b"lo_create" | b"lo_from_bytea" | b"lo_import" | b"lo_put" | b"lowrite" => Some(Self::Writes),
            b"lo_truncate" | b"lo_truncate64" | b"lo_unlink" | b"pg_import_system_collations" => Some(Self::Writes),
            b"pg_replication_origin_create" | b"pg_replication_origin_drop" => Some(Self::Writes),
            b"pg_restore_relation_stats" | b"pg_restore_attribute_stats" => Some(Self::Writes),
            b"pg_clear_relation_stats" | b"pg_clear_attribute_stats" => Some(Self::Writes),
            b"lo_export" | b"pg_reload_conf" => Some(Self::External),
            b"pg_rotate_logfile" | b"pg_promote" | b"pg_switch_wal" | b"pg_export_snapshot" => Some(Self::External),
            b"pg_create_restore_point" | b"pg_wal_replay_pause" | b"pg_wal_replay_resume" => Some(Self::External),
            b"pg_log_backend_memory_contexts" | b"pg_log_standby_snapshot" => Some(Self::External),
            b"pg_logical_slot_get_changes" | b"pg_logical_slot_get_binary_changes" => Some(Self::External),
            b"pg_replication_slot_advance" | b"pg_replication_origin_advance" => Some(Self::External),
            b"pg_sync_replication_slots" => Some(Self::External),
            _ if name.starts_with(b"pg_stat_reset") => Some(Self::External),
            _ => None,
        }
    }
}
