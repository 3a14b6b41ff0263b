//! The `statement_timeout` that a transaction has set for itself, which decides how long its server may be silent.
//!
//! After SQL that may have set it, riprap sends [`SHOW`] ahead of the next statement. A `SELECT` would take the snapshot.

use std::time::Duration;

use crate::postgres::session::request::TimeLimit;
use crate::postgres::session::state::{SessionState, timeout};
use crate::postgres::sql::split;

pub const SHOW: &str = "SHOW statement_timeout";
/// What a timeout of 0 counts as.
pub const UNLIMITED: Duration = Duration::MAX;

/// The values that the server has shown in this transaction.
#[derive(Clone, Copy)]
pub struct OwnTimeout {
    latest: Duration,
    /// A rollback to a savepoint, or the end of the transaction, may bring any earlier value back.
    longest: Duration,
}

impl OwnTimeout {
    pub fn after(before: Option<Self>, shown: &[u8], state: &SessionState) -> Self {
        let latest = timeout(shown).unwrap_or(UNLIMITED);
        Self { latest, longest: Self::limit(before, true, state).max(latest) }
    }

    pub fn undo(&mut self) {
        self.latest = self.longest;
    }

    /// How long each statement of a request may take, which `may_undo` settings part-way.
    #[inline]
    pub fn limit(own: Option<Self>, may_undo: bool, state: &SessionState) -> Duration {
        match own {
            Some(own) if may_undo => own.longest,
            Some(own) => own.latest,
            None => state.query_timeout().unwrap_or(UNLIMITED),
        }
    }
}

/// How long the statements of a Query may take that changes the timeout part-way. The server sends nothing between
/// them, so the values can come only from the text.
pub fn within_query(sql: &[u8], state: &SessionState) -> TimeLimit {
    let mut limit = TimeLimit::default();
    let Some(statements) = split(sql, state.reported.dialect()) else { return TimeLimit::NONE };
    let (mut current, mut longest) = (None, Duration::ZERO);
    for statement in statements {
        let facts = state.scan(statement);
        if !facts.flow.is_plain && current.is_some() {
            (limit.uses_earlier, current) = (true, Some(longest));
        }
        match current.filter(|_| facts.flow.uses_data()) {
            Some(current) => limit.own = limit.own.max(current),
            None => limit.uses_earlier |= facts.flow.uses_data(),
        }
        if let Some(effects) = facts.effects.filter(|effects| effects.may_change_query_timeout()) {
            let value = if effects.sets_query_timeout { value_in(statement) } else { state.startup_query_timeout() };
            current = Some(value.unwrap_or(UNLIMITED));
            longest = longest.max(value.unwrap_or(UNLIMITED));
        }
    }
    TimeLimit { uses_earlier: limit.uses_earlier || limit.own.is_zero(), ..limit }
}

/// The timeout that a statement gives as a constant, if it names the setting once.
fn value_in(statement: &[u8]) -> Option<Duration> {
    let text = str::from_utf8(statement).ok()?.to_ascii_lowercase();
    let (_, rest) = text.split_once("statement_timeout").filter(|(_, rest)| !rest.contains("statement_timeout"))?;
    let rest = rest.trim_start_matches(|letter: char| letter.is_whitespace() || "'\",=to".contains(letter));
    let (value, after) = rest.split_once(['\'', ';']).unwrap_or((rest, ""));
    let is_whole = matches!(after.trim_start().chars().next(), None | Some(',' | ';'));
    timeout(value.as_bytes()).filter(|_| is_whole)
}
