//! Reads a lost transaction's statements again, with the present catalog, for what forbids a replay.

use std::collections::HashMap;

use crate::postgres::continuity::Hindrance;
use crate::postgres::session::server::Record;
use crate::postgres::session::state::SessionState;
use crate::postgres::sql::{Facts, Isolation, Kind, Verb, mentions};
use crate::postgres::wire::frames;
use crate::postgres::wire::frontend::{Message, values};

/// What a transaction's statements are, each with its offset in the journal.
pub struct Review(Vec<Reviewed>);

struct Reviewed {
    offset: usize,
    facts: Facts,
    /// It may choose an isolation level that holds a snapshot.
    raises_isolation: bool,
}

impl Review {
    /// The `state` is that at the loss.
    pub fn new(record: &Record, state: &SessionState) -> Result<Self, Hindrance> {
        let at_start = state.statements.rewound(record.start.unnamed.clone());
        let (mut parsed, mut statements, mut offset) = (HashMap::new(), Vec::new(), 0);
        for whole in frames(&record.messages) {
            let (message, frame) = Message::first(whole.raw).ok().flatten().ok_or(Hindrance::TooLarge)?;
            let text_of = |parsed: &HashMap<&[u8], _>, name: &[u8]| match (parsed.get(name), at_start.get(name)) {
                (Some(sql), _) => Ok(*sql),
                (None, Some(statement)) => statement.sql.as_deref().ok_or(Hindrance::TooLarge),
                (None, None) => Ok(&[][..]),
            };
            let sql = match message {
                Message::Query { .. } | Message::Parse { .. } if frame.rest > 0 => return Err(Hindrance::TooLarge),
                Message::FunctionCall => return Err(Hindrance::ExternalEffects),
                Message::Parse { name, sql, .. } => {
                    parsed.insert(name, sql);
                    None
                }
                Message::Query { sql } => Some(sql),
                Message::Bind { statement, .. } => Some(text_of(&parsed, statement)?),
                _ => None,
            };
            if let Some(sql) = sql {
                let mut own = Reviewed::new(offset, sql, state);
                if let Message::Bind { parameters, .. } = message {
                    values(parameters).into_iter().flatten().flatten().for_each(|value| own.facts.add_hints(value));
                }
                for (_, name) in own.facts.effects.iter().flat_map(|it| &it.prepared).filter(|it| it.0 == Verb::Execute)
                {
                    statements.push(Reviewed::new(offset, text_of(&parsed, name)?, state));
                }
                statements.push(own);
            }
            offset += whole.raw.len();
        }
        Ok(Self(statements))
    }

    /// Whether a statement at `offset` or later does more than end the transaction or change the session.
    pub fn uses_data_from(&self, offset: usize) -> bool {
        self.from(offset).any(|facts| facts.flow.uses_data() && !facts.is_lone_commit())
    }

    pub fn may_write_from(&self, offset: usize) -> bool {
        self.from(offset).any(|facts| facts.may_write)
    }

    pub fn is_external(&self) -> bool {
        self.from(0).any(|facts| facts.is_external)
    }

    pub fn uses_unlogged(&self) -> bool {
        self.from(0).any(|facts| facts.uses_unlogged)
    }

    /// Why it may not be replayed, when the client has had replies to the statements before the offset `answered`.
    pub fn hindrance(&self, answered: usize, isolation: Option<Isolation>, is_default_high: bool) -> Option<Hindrance> {
        let mut seen = self.0.iter().filter(|statement| statement.offset < answered);
        let is_high = match isolation {
            Some(isolation) => matches!(isolation, Isolation::RepeatableRead | Isolation::Serializable),
            None => is_default_high,
        };
        let is_high = is_high || seen.clone().any(|statement| statement.raises_isolation);
        if self.is_external() {
            Some(Hindrance::ExternalEffects)
        } else if self.from(0).any(|facts| facts.locks) {
            Some(Hindrance::Lock)
        } else {
            (is_high && seen.any(|statement| statement.facts.flow.uses_data())).then_some(Hindrance::Snapshot)
        }
    }

    fn from(&self, offset: usize) -> impl Iterator<Item = &Facts> {
        self.0.iter().filter(move |statement| statement.offset >= offset).map(|statement| &statement.facts)
    }
}

impl Reviewed {
    fn new(offset: usize, sql: &[u8], state: &SessionState) -> Self {
        let facts = state.scan(sql);
        let may_set_modes = facts.statements > 1 || !matches!(facts.first, Kind::Read | Kind::Write);
        let names_level = ["repeatable", "serializable", "snapshot"].iter().any(|word| mentions(sql, word));
        Self { offset, facts, raises_isolation: may_set_modes && names_level }
    }
}
