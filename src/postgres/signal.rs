//! Signals: transient errors that say what is safe to retry.

use std::collections::BTreeMap;

use super::wire::{Notice, SqlState, text};

/// What a client may safely repeat.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    Statement,
    Transaction,
    Connection,
    /// It may have committed, so only a unique key makes a retry safe.
    Unknown,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reason {
    PoolTimeout,
    Unavailable,
    PinLimit,
    QueryTimeout,
    TransactionLost,
    OutcomeUnknown,
    SessionLost,
    Shutdown,
    /// One of the server's own transient conditions, by name.
    Condition(&'static str),
}

/// Drivers search an error's text for these to learn that the socket is dead, and some then
/// reconnect and run the statement again.
const DEAD_SOCKET_PHRASES: [(&str, &str); 5] = [
    ("terminating connection", "ending the session"),
    ("closed the connection", "hung up"),
    ("connection not open", "no session"),
    ("could not receive data from server", "could not read"),
    ("could not send data to server", "could not write"),
];

#[derive(Clone, Debug)]
pub struct Signal {
    pub reason: Reason,
    pub scope: Scope,
    /// It repeats an earlier signal, or an operator caused it. So it tells of no new trouble.
    pub is_expected: bool,
    notice: Notice,
}

/// The SQLSTATEs that `[postgres.signals]` gives, by the name of the reason.
#[derive(Clone, Debug, Default)]
pub struct Codes(pub BTreeMap<String, String>);

impl Scope {
    fn name(self) -> &'static str {
        match self {
            Self::Statement => "statement",
            Self::Transaction => "transaction",
            Self::Connection => "connection",
            Self::Unknown => "unknown",
        }
    }
}

impl Reason {
    pub const LOCK_NOT_AVAILABLE: Self = Self::Condition("lock_not_available");

    pub fn name(self) -> &'static str {
        match self {
            Self::PoolTimeout => "pool_timeout",
            Self::Unavailable => "unavailable",
            Self::PinLimit => "pin_limit",
            Self::QueryTimeout => "query_timeout",
            Self::TransactionLost => "transaction_lost",
            Self::OutcomeUnknown => "outcome_unknown",
            Self::SessionLost => "session_lost",
            Self::Shutdown => "shutdown",
            Self::Condition(name) => name,
        }
    }
}

impl Signal {
    fn new(reason: Reason, scope: Scope, code: SqlState, message: &str, hint: &str) -> Self {
        Self { reason, scope, is_expected: false, notice: Notice::error(code, message).with(Notice::HINT, hint) }
    }

    pub fn pool_timeout() -> Self {
        let message = "no server connection became free within riprap's connect_timeout";
        let hint = "Nothing was sent to the server. Try again, or raise max_connections.";
        Self::new(Reason::PoolTimeout, Scope::Statement, SqlState::TOO_MANY_CONNECTIONS, message, hint)
    }

    pub fn unavailable() -> Self {
        let message = "riprap found no Postgres server available in time";
        let hint = "Nothing was sent to the server. Try again.";
        Self::new(Reason::Unavailable, Scope::Statement, SqlState::UNABLE_TO_CONNECT, message, hint)
    }

    pub fn pin_limit() -> Self {
        let message = "this statement needs a server connection of its own, and riprap has none to spare";
        let hint = "The statement did not run. Try again, or raise max_connections.";
        Self::new(Reason::PinLimit, Scope::Statement, SqlState::TOO_MANY_CONNECTIONS, message, hint)
    }

    pub fn too_many_clients() -> Self {
        Self::no_room("too many clients for riprap's max_clients", "Try again, or raise max_clients.")
    }

    pub fn out_of_descriptors() -> Self {
        Self::no_room("too many clients for riprap's file descriptors", "Try again, or raise its limit on open files.")
    }

    pub fn out_of_memory() -> Self {
        let message = "riprap has reached postgres.max_memory, and this client held the most";
        let hint = "Connect again. Nothing unanswered has committed. Keep fewer prepared statements, settings and \
                    unread replies, or raise postgres.max_memory.";
        Self::new(Reason::Condition("out_of_memory"), Scope::Connection, SqlState::OUT_OF_MEMORY, message, hint).fatal()
    }

    pub fn no_memory_for_login() -> Self {
        let message = "postgres.max_memory leaves riprap no room for another large login";
        let hint = "Try again, or raise postgres.max_memory.";
        Self::new(Reason::Condition("out_of_memory"), Scope::Connection, SqlState::OUT_OF_MEMORY, message, hint)
    }

    fn no_room(message: &str, hint: &str) -> Self {
        let reason = Reason::Condition("too_many_connections");
        Self::new(reason, Scope::Connection, SqlState::TOO_MANY_CONNECTIONS, message, hint)
    }

    pub fn transaction_lost() -> Self {
        let message = "the transaction was lost with its server session, and was rolled back";
        let hint = "Roll back, and run the whole transaction again.";
        Self::new(Reason::TransactionLost, Scope::Transaction, SqlState::SERIALIZATION_FAILURE, message, hint)
    }

    pub fn outcome_unknown() -> Self {
        let message = "the server's answer was lost, so the outcome of this request is unknown";
        let hint = "It may have committed, or may yet. Only a unique key makes a retry safe.";
        Self::new(Reason::OutcomeUnknown, Scope::Unknown, SqlState::OUTCOME_UNKNOWN, message, hint)
    }

    pub fn session_lost() -> Self {
        let message = "the server session that held this client's state was lost";
        let hint = "Connect again. Nothing unanswered has committed.";
        Self::new(Reason::SessionLost, Scope::Connection, SqlState::CONNECTION_FAILURE, message, hint).fatal()
    }

    pub fn shutdown() -> Self {
        Self::stopping(Scope::Connection, "Connect again. Nothing unanswered has committed.")
    }

    /// For a client whose request was still under way at `shutdown_timeout`.
    pub fn shutdown_in_doubt() -> Self {
        Self::stopping(
            Scope::Unknown,
            "The request under way may have committed. Only a unique key makes a retry safe.",
        )
    }

    fn stopping(scope: Scope, hint: &str) -> Self {
        Self::new(Reason::Shutdown, scope, SqlState::ADMIN_SHUTDOWN, "riprap is shutting down", hint).fatal()
    }

    /// The signal in a server's error, if it is transient. `cancelled` says that riprap relayed a cancel.
    pub fn classify(notice: &Notice, cancelled: bool) -> Option<Self> {
        let mut notice = notice.clone();
        let reason = match &notice.code().0 {
            b"55P03" => Reason::LOCK_NOT_AVAILABLE,
            b"40P01" => Reason::Condition("deadlock_detected"),
            b"40001" => Reason::Condition("serialization_failure"),
            b"53100" => Reason::Condition("disk_full"),
            b"53200" => Reason::Condition("out_of_memory"),
            b"53300" => Reason::Condition("too_many_connections"),
            b"53400" => Reason::Condition("configuration_limit_exceeded"),
            [b'5', b'3', ..] => Reason::Condition("insufficient_resources"),
            b"57014" if is_timeout(&notice, cancelled) => {
                let hint = "Work that needs longer, such as a migration, must set statement_timeout or use a \
                            route with a longer query_timeout: riprap cannot see a driver's own timeouts.";
                notice = notice.append(Notice::HINT, hint.as_bytes());
                Reason::QueryTimeout
            }
            _ => return None,
        };
        Some(Self { reason, scope: Scope::Transaction, is_expected: false, notice })
    }

    /// Puts what caused it in the detail field.
    pub fn because(mut self, cause: impl ToString) -> Self {
        let reword = |cause: String, (phrase, by): &(&str, &str)| cause.replace(phrase, by);
        let cause = DEAD_SOCKET_PHRASES.iter().fold(cause.to_string(), reword);
        // ASCII is valid in every client encoding.
        let cause = cause.replace(|letter: char| !letter.is_ascii(), "?");
        self.notice = self.notice.append(Notice::DETAIL, cause.as_bytes());
        self
    }

    /// Forbids a blind retry if some of the request `may_have_committed`.
    pub fn unknown_if(self, may_have_committed: bool) -> Self {
        Self { scope: if may_have_committed { Scope::Unknown } else { self.scope }, ..self }
    }

    pub fn expected_if(self, is_expected: bool) -> Self {
        Self { is_expected, ..self }
    }

    pub fn fatal(mut self) -> Self {
        self.notice = self.notice.severity("FATAL");
        self
    }

    /// As it is sent to a client that is not logged in yet.
    pub fn at_login(mut self) -> Self {
        if matches!(self.reason, Reason::Unavailable | Reason::Shutdown) {
            self.notice = self.notice.with(Notice::CODE, SqlState::CANNOT_CONNECT_NOW.0);
        }
        self.fatal()
    }

    pub fn render(mut self, codes: &Codes) -> Notice {
        let is_servers = matches!(self.reason, Reason::Condition(_) | Reason::QueryTimeout);
        // Drivers retry by the code, so an unknown outcome never gets one that is meant for a safe retry.
        let code = match self.scope {
            Scope::Unknown if is_servers => None,
            Scope::Unknown => Some(
                codes.0.get(Reason::OutcomeUnknown.name()).map_or(&SqlState::OUTCOME_UNKNOWN.0[..], String::as_bytes),
            ),
            _ => codes.0.get(self.reason.name()).map(String::as_bytes),
        };
        if let Some(code) = code {
            if is_servers {
                let original = self.notice.to_string();
                self = self.because(original);
            }
            self.notice = self.notice.with(Notice::CODE, code);
        }
        let label = format!("[riprap retry={} reason={}]", self.scope.name(), self.reason.name());
        self.notice.append(Notice::HINT, label.as_bytes())
    }
}

/// A timeout and a cancel share their code. Only the message tells them apart, and where that
/// is translated, an interruption that no client asked for is taken as a timeout.
fn is_timeout(notice: &Notice, cancelled: bool) -> bool {
    let english = notice.says("canceling ");
    notice.field(Notice::ROUTINE) == b"ProcessInterrupts"
        && if english { notice.says("statement timeout") } else { !cancelled }
}

/// Any error that riprap itself gives a client.
#[derive(Clone, Debug)]
pub enum Fault {
    Transient(Signal),
    Plain(Notice),
}

impl Fault {
    /// The same error for the `COMMIT` of the transaction that it failed. Repeating that statement alone is no use.
    pub fn of_transaction(self, is_reported: bool) -> Self {
        let Self::Transient(signal) = self else { return self };
        let scope = if signal.scope == Scope::Statement { Scope::Transaction } else { signal.scope };
        Signal { scope, ..signal.expected_if(is_reported) }.into()
    }

    /// The error for a request that fails while its session goes on, since nothing may follow a fatal one.
    pub fn of_request(self) -> Self {
        match self {
            _ if !self.is_fatal() => self,
            Self::Plain(notice) => notice.severity("ERROR").into(),
            Self::Transient(Signal { notice, .. }) => {
                Signal::transaction_lost().because(text(notice.field(Notice::DETAIL))).into()
            }
        }
    }

    pub fn is_unknown(&self) -> bool {
        matches!(self, Self::Transient(Signal { scope: Scope::Unknown, .. }))
    }

    pub fn is_fatal(&self) -> bool {
        match self {
            Self::Transient(Signal { notice, .. }) | Self::Plain(notice) => notice.ends_session(),
        }
    }
}

impl From<Signal> for Fault {
    fn from(signal: Signal) -> Self {
        Self::Transient(signal)
    }
}

impl From<Notice> for Fault {
    fn from(notice: Notice) -> Self {
        Self::Plain(notice)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn interrupted(message: &str) -> Notice {
        Notice::error(SqlState::QUERY_CANCELED, message).with(Notice::ROUTINE, "ProcessInterrupts")
    }

    #[test]
    fn only_a_timeout_among_cancels_is_a_signal() {
        let is_signal = |message, cancelled| Signal::classify(&interrupted(message), cancelled).is_some();
        assert!(is_signal("canceling statement due to statement timeout", true));
        assert!(!is_signal("canceling statement due to user request", false));
        assert!(is_signal("storniere Anfrage", false));
        assert!(!is_signal("storniere Anfrage", true));
    }

    #[test]
    fn a_changed_code_keeps_the_original_and_the_label_ends_the_hint() {
        let codes = Codes([("deadlock_detected".into(), "40001".into())].into());
        let deadlock = Notice::error(SqlState(*b"40P01"), "deadlock detected").with(Notice::HINT, "See the log.");
        let sent = Signal::classify(&deadlock, false).unwrap().render(&codes);
        assert_eq!(sent.code(), SqlState::SERIALIZATION_FAILURE);
        assert_eq!(sent.field(Notice::DETAIL), b"40P01: deadlock detected");
        assert_eq!(sent.field(Notice::HINT), b"See the log. [riprap retry=transaction reason=deadlock_detected]");
    }

    #[test]
    fn a_cause_never_reads_like_a_dead_socket() {
        let signal = Signal::outcome_unknown().because("57P01: terminating connection due to administrator command");
        let detail = b"57P01: ending the session due to administrator command";
        assert_eq!(signal.render(&Codes::default()).field(Notice::DETAIL), detail);
    }
}
