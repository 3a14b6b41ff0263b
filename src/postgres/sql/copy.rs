//! `COPY`: its direction, and whether the data passes through the client.

use super::Kind;
use super::findings::Findings;
use super::query::Query;
use super::token::Token::{self, Symbol, Word};

#[derive(Default)]
pub struct CopyCommand {
    /// What is copied, if it is not a table.
    query: Option<Query>,
    state: State,
}

#[derive(Clone, Copy, Default)]
enum State {
    #[default]
    Start,
    Source,
    From,
    To,
    Known(Kind),
}

impl CopyCommand {
    pub fn push(&mut self, token: Token<'_>, depth: u32, found: &mut Findings) {
        // The server accepts either word in either direction.
        let client = matches!(token, Word(b"stdin" | b"stdout"));
        found.facts.is_external |= match self.state {
            State::From => token == Word(b"program"),
            State::To => !client,
            _ => false,
        };
        self.state = match (self.state, token) {
            (State::Start, _) => {
                self.query = (token == Symbol(b'(')).then(Query::default);
                State::Source
            }
            (State::Source, Word(b"from")) if depth == 0 => State::From,
            (State::Source, Word(b"to")) if depth == 0 => State::To,
            (State::Source, _) => {
                if let Some(query) = &mut self.query {
                    query.push(token, found);
                }
                State::Source
            }
            (State::From, _) => {
                found.facts.copies_in |= client;
                State::Known(Kind::Write)
            }
            (State::To, _) => match self.query.as_ref().map_or(Kind::Read, Query::kind) {
                // A file or a program on the server is written to.
                Kind::Read if !client => State::Known(Kind::Other),
                kind => State::Known(kind),
            },
            (known @ State::Known(_), _) => known,
        };
    }

    pub fn kind(&self) -> Kind {
        match self.state {
            State::Known(kind) => kind,
            _ => Kind::Other,
        }
    }
}
