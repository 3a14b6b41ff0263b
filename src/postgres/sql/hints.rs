//! Guesses what unreadable code may do, from the words in text that it may run as SQL.

use super::calls::{Evaluation, Function};
use super::token::Text;
use super::tokenizer::is_word;
use super::{Behaviour, PinOn, Via};

/// Looks for words that take a lock, act outside the database, set something locally or change code.
#[derive(Default)]
pub struct Hints {
    word: Text,
    after: After,
    found: Behaviour,
}

#[derive(Clone, Copy, Default)]
enum After {
    /// Where a statement may start.
    #[default]
    Start,
    Lock,
    Set,
    /// `TO` or `FROM`.
    Direction,
    /// `CREATE`, perhaps with `OR REPLACE` or `CONSTRAINT`.
    Create,
    Alter,
    Other,
}

impl Hints {
    pub fn feed(&mut self, text: &[u8]) {
        for &byte in text {
            if is_word(byte) && byte != b'$' {
                self.word.push(byte.to_ascii_lowercase());
                continue;
            }
            if !self.word.prefix().is_empty() {
                self.end_word();
            }
            if matches!(byte, b';' | b'\'' | b'"') {
                self.after = After::Start;
            }
        }
    }

    fn end_word(&mut self) {
        let word = self.word.prefix();
        let found = match (self.after, word) {
            (After::Start, b"lock") | (After::Lock, b"table") => Behaviour::locking(),
            (After::Start, b"copy") | (After::Direction, b"program") => Behaviour::external(),
            (After::Set, b"local") => Behaviour::setting_locally(),
            (After::Create, b"function" | b"procedure" | b"trigger" | b"view" | b"rule" | b"policy" | b"event")
            | (After::Alter, b"function" | b"procedure" | b"table" | b"view" | b"domain" | b"policy") => {
                Behaviour::defining_code()
            }
            _ => match Function::named(word, Evaluation::Now, &PinOn::default()) {
                Some(Function::SetConfig) => Behaviour::setting_locally(),
                Some(Function::EmitsMessage) => Behaviour::external(),
                Some(function) if function.locks() => Behaviour::locking(),
                Some(function) if function.is_external() => Behaviour::external(),
                _ => Behaviour::default(),
            },
        };
        self.found.include(&found, Via::Same);
        self.after = match word {
            b"lock" => After::Lock,
            b"set" => After::Set,
            b"to" | b"from" => After::Direction,
            b"create" => After::Create,
            b"or" | b"replace" | b"constraint" if matches!(self.after, After::Create) => After::Create,
            b"alter" => After::Alter,
            _ => After::Other,
        };
        self.word.clear();
    }

    pub fn finish(mut self) -> Behaviour {
        self.feed(b" ");
        self.found
    }
}
