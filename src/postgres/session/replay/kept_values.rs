//! Runs a [`Keeper`] for each replayed statement whose rows the client has seen.

use crate::postgres::continuity::generated::{Keeper, Seen, Step};
use crate::postgres::wire::Notice;
use crate::postgres::wire::backend::Row;

#[derive(Default)]
pub struct KeptValues {
    /// The position in the journal of the statement that `state` is about.
    position: Option<u64>,
    state: KeepState,
    has_kept_id: bool,
}

#[derive(Default)]
enum KeepState {
    Running(Box<Keeper>),
    Rewritten(Vec<u8>),
    #[default]
    Unchanged,
}

impl KeptValues {
    /// What must happen before the statement at `position` is sent. It may be asked again and again.
    pub fn step(&mut self, position: u64, seen: Seen<'_>) -> Step {
        if self.position.replace(position) != Some(position) {
            self.state = Keeper::new(seen).map_or(KeepState::Unchanged, |keeper| KeepState::Running(Box::new(keeper)));
        }
        let step = match &mut self.state {
            KeepState::Running(keeper) => {
                let step = keeper.next();
                self.has_kept_id |= keeper.keeps_sequence_value();
                step
            }
            KeepState::Rewritten(sql) => Step::Send(Some(sql.clone())),
            KeepState::Unchanged => Step::Send(None),
        };
        if let Step::Send(sql) = &step {
            self.state = sql.clone().map_or(KeepState::Unchanged, KeepState::Rewritten);
        }
        step
    }

    /// Whether some statement has been given a value from a sequence.
    pub fn has_kept_id(&self) -> bool {
        self.has_kept_id
    }

    pub fn answered(&mut self, answer: Result<Vec<Row>, Notice>) {
        if let KeepState::Running(keeper) = &mut self.state {
            keeper.answered(answer);
        }
    }
}
