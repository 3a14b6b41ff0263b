//! `COPY`: which way the rows go, and whether through the client.

use super::Kind;
use super::findings::Findings;
use super::query::Query;
use super::token::Token::{self, Symbol, Word};

#[derive(Default)]
pub struct CopyCommand {
    /// What is copied, if it is not a table.
    query: Option<Query>,
    stage: Stage,
}

#[derive(Clone, Copy, Default)]
enum Stage {
    #[default]
    Start,
    Source,
    From,
    To,
    Known(Kind),
}

impl CopyCommand {
    pub fn push(&mut self, token: Token<'_>, depth: u32, found: &mut Findings) {
        // The server takes either word in either direction.
        let client = matches!(token, Word(b"stdin" | b"stdout"));
        self.stage = match (self.stage, token) {
            (Stage::Start, _) => {
                self.query = (token == Symbol(b'(')).then(Query::default);
                Stage::Source
            }
            (Stage::Source, Word(b"from")) if depth == 0 => Stage::From,
            (Stage::Source, Word(b"to")) if depth == 0 => Stage::To,
            (Stage::Source, _) => {
                if let Some(query) = &mut self.query {
                    query.push(token, found);
                }
                Stage::Source
            }
            (Stage::From, _) => {
                found.facts.copies_in |= client;
                Stage::Known(Kind::Write)
            }
            (Stage::To, _) => match self.query.as_ref().map_or(Kind::Read, Query::kind) {
                // A file or a program on the server is written to.
                Kind::Read if !client => Stage::Known(Kind::Other),
                kind => Stage::Known(kind),
            },
            (known @ Stage::Known(_), _) => known,
        };
    }

    pub fn kind(&self) -> Kind {
        match self.stage {
            Stage::Known(kind) => kind,
            _ => Kind::Other,
        }
    }
}
