//! The short commands that create or drop session state, or that wrap another statement.
//!
//! Each is parsed far enough to tell it from prose in a string, such as "listen to this".

use super::findings::{Findings, Place};
use super::next::Next;
use super::token::Text;
use super::token::Token::{self, Name, Symbol, Word};
use super::{Kind, Pin, Use, Verb};

/// Each variant is named for the part of the command that was read last.
pub enum Command {
    Listen,
    ListenChannel,
    Notify,
    Load,
    Refresh,
    Reindex,
    /// `REINDEX (CONCURRENTLY`, which a value may turn off.
    ReindexOption,
    Discard,
    Declare,
    DeclareWith,
    Prepare,
    PrepareName(Text),
    PrepareTypes,
    Execute,
    Deallocate,
    /// `DEALLOCATE PREPARE`, where the second word is the name if nothing follows.
    DeallocatePrepare,
    Explain,
    /// `EXPLAIN (`, which opens either options or a query.
    ExplainParenthesis,
    ExplainOptions,
}

impl Command {
    pub fn push(&mut self, token: Token<'_>, depth: u32, found: &mut Findings) -> Next {
        *self = match (&*self, token) {
            (Self::Listen, Word(_) | Name(_)) => Self::ListenChannel,
            (Self::Listen | Self::ListenChannel, Token::PLACEHOLDER) => return pin(Pin::Listen, found),
            (Self::Notify, Word(_) | Name(_) | Token::PLACEHOLDER) => {
                (found.facts.notifies, found.facts.may_write) = (true, true);
                return Next::Rest(Kind::Notify);
            }
            (Self::Load, Token::String(_) | Token::PLACEHOLDER) => return pin(Pin::Load, found),

            (Self::Refresh, Word(b"concurrently")) => return Next::Rest(Kind::Stepwise),
            (Self::Refresh, _) => return Next::Stay,

            (Self::Reindex, Word(b"concurrently")) if depth == 0 => return concurrent(found),
            (Self::Reindex, Word(b"concurrently") | Name(b"concurrently")) if depth > 0 => Self::ReindexOption,
            (Self::ReindexOption, Word(b"false" | b"off") | Token::String(Some(b"false" | b"off"))) => Self::Reindex,
            (Self::ReindexOption, _) => return concurrent(found),
            (Self::Reindex, _) => return Next::Stay,

            (Self::Discard, _) => {
                found.discard();
                if token == Word(b"all") {
                    found.reset_all();
                    found.deallocate(None);
                }
                return Next::Rest(Kind::Session);
            }

            (Self::Declare, Word(b"with")) => Self::DeclareWith,
            (Self::Declare, Word(b"for")) => {
                found.facts.defers = true;
                return Next::Inner;
            }
            (Self::DeclareWith, Word(b"hold")) => return pin(Pin::HeldCursor, found),
            (Self::Declare, _) => return Next::Stay,

            (Self::Prepare, Word(name) | Name(name)) => Self::PrepareName(Text::of(name)),
            (Self::PrepareName(name), Token::String(_)) if name.prefix() == b"transaction" => {
                return Next::Rest(Kind::PrepareTransaction);
            }
            (Self::PrepareName(name), Word(b"as") | Symbol(b'(')) => {
                found.pin(Pin::SqlPrepare);
                found.prepared(Verb::Prepare, name.prefix());
                *self = Self::PrepareTypes;
                return self.push(token, depth, found);
            }
            (Self::Prepare | Self::PrepareName(_), Token::PLACEHOLDER) => {
                found.pin(Pin::SqlPrepare);
                Self::PrepareTypes
            }
            (Self::PrepareTypes, Word(b"as")) => return Next::PreparedBody,
            (Self::PrepareTypes, _) => return Next::Stay,

            (Self::Execute, Word(name) | Name(name)) => {
                found.prepared(Verb::Execute, name);
                match found.place {
                    // The statement was scanned when it was prepared, but the catalog may have changed since.
                    Place::Request => found.imply(super::Name::ANY, Use::Any),
                    _ => found.unreadable(),
                }
                return Next::Rest(Kind::Other);
            }

            (Self::Deallocate, Word(b"prepare")) => Self::DeallocatePrepare,
            (Self::Deallocate | Self::DeallocatePrepare, Word(_) | Name(_) | Token::PLACEHOLDER) => {
                found.deallocate(token.identifier().filter(|_| token != Word(b"all")));
                return Next::Rest(Kind::Session);
            }

            (Self::Explain, Word(b"analyze" | b"analyse" | b"verbose")) => return Next::Stay,
            (Self::Explain, Symbol(b'(')) => Self::ExplainParenthesis,
            (Self::Explain, _)
            | (Self::ExplainParenthesis, Word(b"select" | b"with" | b"values" | b"table") | Symbol(b'(')) => {
                return Next::InnerFromHere;
            }
            (Self::ExplainOptions, _) if depth == 0 => return Next::Inner,
            (Self::ExplainParenthesis | Self::ExplainOptions, _) => Self::ExplainOptions,

            _ => return Next::Rest(Kind::Other),
        };
        Next::Stay
    }

    pub fn finish(self, found: &mut Findings) -> Kind {
        match self {
            Self::ListenChannel => found.change_channels(),
            Self::Reindex | Self::ReindexOption => return Kind::Stepwise,
            Self::DeallocatePrepare => {
                found.deallocate(Some(b"prepare"));
                return Kind::Session;
            }
            _ => {}
        }
        Kind::Other
    }
}

fn concurrent(found: &mut Findings) -> Next {
    found.concurrent();
    Next::Rest(Kind::Stepwise)
}

fn pin(pin: Pin, found: &mut Findings) -> Next {
    found.pin(pin);
    Next::Rest(Kind::Other)
}
