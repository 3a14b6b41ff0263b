//! Keeps, in a replay, the ids, times and UUIDs that the server generated and the client has seen.
//!
//! A [`Keeper`] rewrites one Query or Bind to supply those values. For each statement it looks up the target's columns,
//! has binary values turned into text, and moves each sequence past what is kept. It need not prove that the rewritten
//! statement gives the same reply, since the replay compares that. It must only never supply a value that is not the
//! client's to have.

mod catch_up;
mod column;
mod edits;
mod insert;
mod kept;
mod nextval;
mod redrawn;
mod request;
mod returning;
mod source;
mod statement;
#[cfg(test)]
mod tests;
mod tokens;

use std::collections::VecDeque;
use std::sync::Arc;

pub use redrawn::Redrawn;

use self::catch_up::{CatchUp, Progress};
use self::column::Column;
use self::edits::Edits;
use self::kept::Kept;
use self::request::{Binding, Request};
use self::statement::Statement;
use self::tokens::Token;
use super::{Hindrance, Run};
use crate::postgres::sql::Dialect;
use crate::postgres::wire::Notice;
use crate::postgres::wire::backend::Row;

/// A Query or a Bind that is about to be replayed, and what the client saw of it.
pub struct Seen<'a> {
    pub sql: &'a [u8],
    pub dialect: Dialect,
    /// The type list of the Parse, or `NO_TYPES` for a Query.
    pub types: &'a [u8],
    /// The tail of the Bind, with its result formats. `None` for a Query.
    pub parameters: Option<&'a [u8]>,
    /// Its DataRow and CommandComplete frames, which may be cut short.
    pub replies: &'a [u8],
    pub may_have_lost_wal: bool,
    /// Whatever was lost, the server has the WAL up to the end of this statement.
    pub has_its_wal: bool,
    /// The run in which it is replayed.
    pub run: Arc<Run>,
}

#[derive(Debug, PartialEq)]
pub enum Step {
    /// Messages that end in one Sync, to run inside the transaction. Their rows go to [`Keeper::answered`].
    Run(Vec<u8>),
    /// The SQL to send instead, with the same parameters and result columns, or `None` to send the client's own.
    Send(Option<Vec<u8>>),
    GiveUp(Hindrance),
}

pub struct Keeper {
    sql: Vec<u8>,
    dialect: Dialect,
    binding: Binding,
    may_have_lost_wal: bool,
    has_its_wal: bool,
    redrawn: Redrawn,
    /// The text mentions `currval` or `lastval`.
    reads_sequences: bool,
    /// The first is the one that `state` is about.
    statements: VecDeque<Statement>,
    state: KeeperState,
    edits: Edits,
    keeps_sequence_value: bool,
}

enum KeeperState {
    LookingUp,
    Decoding(Vec<Column>, Vec<Kept>),
    CatchingUp(VecDeque<CatchUp>),
    /// Makes `currval` and `lastval` fail, where they would give what riprap drew. A trigger may call them.
    Discarding,
    Done,
    Failed,
}

impl Keeper {
    /// `None` if the SQL is to be sent unchanged.
    pub fn new(seen: Seen<'_>) -> Option<Self> {
        let tokens = Token::all(seen.sql, seen.dialect)?;
        let statements = Statement::all(seen.sql, &tokens, seen.replies).filter(|all| !all.is_empty())?;
        Some(Self {
            sql: seen.sql.to_vec(),
            dialect: seen.dialect,
            binding: Binding::new(seen.types, seen.parameters)?,
            may_have_lost_wal: seen.may_have_lost_wal,
            has_its_wal: seen.has_its_wal,
            redrawn: seen.run.redrawn().clone(),
            reads_sequences: tokens.iter().any(|token| token.names("currval lastval")),
            statements: statements.into(),
            state: KeeperState::LookingUp,
            edits: Edits::default(),
            keeps_sequence_value: false,
        })
    }

    /// Call it once at first, and once after each [`Self::answered`].
    #[allow(clippy::should_implement_trait, reason = "the steps do not end in `None`, and need answers in between")]
    pub fn next(&mut self) -> Step {
        loop {
            self.state = match (&mut self.state, self.statements.front()) {
                (KeeperState::LookingUp, Some(statement)) => return Step::Run(statement.look_up(&self.binding)),
                (KeeperState::LookingUp, None) if self.keeps_sequence_value => KeeperState::Discarding,
                (KeeperState::LookingUp, None) => KeeperState::Done,
                (KeeperState::Decoding(_, kept), _) => match kept.iter().find_map(Kept::decoding) {
                    Some(request) => return Step::Run(request),
                    None => self.rewrite().map_or(KeeperState::Failed, KeeperState::CatchingUp),
                },
                (KeeperState::CatchingUp(sequences), _) => match sequences.front_mut() {
                    None => KeeperState::LookingUp,
                    Some(sequence) => match sequence.progress(&self.binding) {
                        Progress::Run(request) => return Step::Run(request),
                        Progress::Failed => KeeperState::Failed,
                        Progress::Done => {
                            sequences.pop_front();
                            continue;
                        }
                    },
                },
                (KeeperState::Discarding, _) => return Step::Run(Request::default().run("DISCARD SEQUENCES").finish()),
                (KeeperState::Done, _) if self.edits.is_empty() => return Step::Send(None),
                (KeeperState::Done, _) => match self.edits.apply(&self.sql) {
                    Some(sql) => return Step::Send(Some(sql)),
                    None => KeeperState::Failed,
                },
                (KeeperState::Failed, _) => return Step::GiveUp(Hindrance::GeneratedValue),
            };
        }
    }

    pub fn answered(&mut self, answer: Result<Vec<Row>, Notice>) {
        if answer.ok().and_then(|rows| self.accept(rows)).is_none() {
            self.state = KeeperState::Failed;
        }
    }

    /// Whether `currval` and `lastval` no longer give what the client expects, once the SQL has been sent.
    pub fn keeps_sequence_value(&self) -> bool {
        self.keeps_sequence_value
    }

    fn accept(&mut self, rows: Vec<Row>) -> Option<()> {
        match &mut self.state {
            KeeperState::LookingUp => {
                let columns: Vec<_> =
                    rows.into_iter().map(|row| Column::read(row, self.dialect)).collect::<Option<_>>()?;
                let kept = self.statements.front()?.kept(&columns, &self.binding);
                self.state = KeeperState::Decoding(columns, kept);
            }
            KeeperState::Decoding(_, kept) => kept.iter_mut().find(|kept| kept.is_binary())?.decoded(rows)?,
            KeeperState::CatchingUp(sequences) => sequences.front_mut()?.answered(&rows)?,
            KeeperState::Discarding => self.state = KeeperState::Done,
            KeeperState::Done | KeeperState::Failed => return None,
        }
        Some(())
    }

    /// Rewrites the first statement, and returns the sequences that must catch up before it may run.
    fn rewrite(&mut self) -> Option<VecDeque<CatchUp>> {
        let KeeperState::Decoding(columns, kept) = &self.state else { return None };
        let statement = self.statements.pop_front()?;
        statement.rewrite(columns, kept, &mut self.edits)?;
        let sequences = kept.iter().filter(|kept| kept.sequence().is_some()).map(|kept| {
            let repetition = statement.repetition(columns, kept.column(), &self.sql);
            let has_survived = !self.may_have_lost_wal || self.has_its_wal && kept.sequence()?.is_logged;
            CatchUp::new(kept, repetition, !has_survived, self.redrawn.clone())
        });
        let sequences: VecDeque<_> = sequences.collect::<Option<_>>()?;
        self.keeps_sequence_value |= !sequences.is_empty();
        (!(self.keeps_sequence_value && self.reads_sequences)).then_some(sequences)
    }
}
