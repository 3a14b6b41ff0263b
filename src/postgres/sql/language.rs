//! Code in a language other than SQL and PL/pgSQL, of which the lexer can read next to nothing.

use super::hints::Hints;
use super::token::Text;
use super::token::Token::{self, Name, Word};
use super::tokenizer::is_word;
use super::{Behaviour, Pin};

/// Follows the `LANGUAGE` clause of a `DO` or a routine.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Language {
    #[default]
    Readable,
    /// The last token was `LANGUAGE`.
    Expected,
    Other,
}

impl Language {
    pub fn push(&mut self, token: Token<'_>) {
        *self = match (*self, token) {
            (Self::Expected, Word(name) | Name(name) | Token::String(Some(name))) if !is_readable(name) => Self::Other,
            (Self::Expected, _) => Self::Readable,
            (Self::Readable, Word(b"language")) => Self::Expected,
            (language, _) => language,
        };
    }
}

pub fn is_readable(language: &[u8]) -> bool {
    matches!(language, b"sql" | b"plpgsql")
}

/// Searches a body for the variables that PL/Python, PL/Tcl and PL/Perl keep for the whole session.
#[derive(Default)]
pub struct ForeignCode {
    word: Text,
    uses_globals: bool,
    hints: Hints,
}

impl ForeignCode {
    pub fn feed(&mut self, code: &[u8]) {
        self.hints.feed(code);
        for &byte in code {
            if is_word(byte) && byte != b'$' {
                self.word.push(byte);
            } else {
                self.uses_globals |= matches!(self.word.prefix(), b"GD" | b"_SHARED");
                self.word.clear();
            }
        }
    }

    pub fn finish(mut self) -> Behaviour {
        self.feed(b" ");
        let pin = if self.uses_globals { Behaviour::pinning(Pin::ServerCode) } else { Behaviour::default() };
        pin.and(&Behaviour::unreadable()).and(&Behaviour::keeping_globals()).and(&self.hints.finish())
    }
}
