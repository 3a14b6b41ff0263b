//! Guesses what unreadable code may do, from the words in text that it may run as SQL.

use super::calls::{Evaluation, Function};
use super::token::Text;
use super::tokenizer::is_word;
use super::{Behaviour, CacheInputs, PinOn, Via};

/// How many words, such as those of a comment, may come between `CREATE` and the kind of object.
const MAX_WORDS_AFTER_CREATE: u8 = 16;

/// Looks for words that take a lock, act outside the database, change a setting or change code.
#[derive(Default)]
pub struct Hints {
    word: Text,
    after: After,
    /// For this many more words, a kind of object is taken to be what a `CREATE` makes.
    creating: u8,
    creates_table: bool,
    drops: bool,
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
    /// `CREATE`, perhaps with a modifier such as `UNIQUE`.
    Create,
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
            (After::Set, b"time") => Behaviour::changing(CacheInputs::FORMATS),
            (After::Set, b"authorization") => Behaviour::changing(CacheInputs::ROLE),
            (After::Set, b"schema") => Behaviour::changing(CacheInputs::SEARCH_PATH),
            (_, b"alter") => Behaviour::defining_code(),
            _ if self.creating > 0 && holds_code(word) => Behaviour::defining_code(),
            _ => match Function::named(word, Evaluation::Now, &PinOn::default()) {
                Some(Function::SetConfig) => Behaviour::setting_locally(),
                Some(Function::EmitsMessage) => Behaviour::external(),
                Some(function) if function.locks() => Behaviour::locking(),
                Some(function) if function.is_external() => Behaviour::external(),
                _ => Behaviour::changing(CacheInputs::of_setting(word)),
            },
        };
        self.found.include(&found, Via::Same);
        self.drops |= word == b"drop";
        self.creates_table |= self.creating > 0 && word == b"table";
        self.creating = match (self.after, word) {
            (_, b"create") => MAX_WORDS_AFTER_CREATE,
            (After::Create, b"temp" | b"temporary" | b"table" | b"index" | b"schema" | b"sequence") => 0,
            _ => self.creating.saturating_sub(1),
        };
        self.after = match word {
            b"lock" => After::Lock,
            b"set" => After::Set,
            b"to" | b"from" => After::Direction,
            b"create" => After::Create,
            b"local" | b"session" if matches!(self.after, After::Set) => After::Set,
            b"global" | b"local" | b"unique" | b"unlogged" if matches!(self.after, After::Create) => After::Create,
            _ => After::Other,
        };
        self.word.clear();
    }

    pub fn finish(mut self) -> Behaviour {
        self.feed(b" ");
        // A table with a new name is noticed when it is first used, but one with an old name is not.
        if self.creates_table && self.drops { self.found.and(&Behaviour::defining_code()) } else { self.found }
    }
}

/// Whether `word` is a kind of object that has code, or that attaches code to another.
fn holds_code(word: &[u8]) -> bool {
    const KINDS: [&str; 12] = [
        "aggregate",
        "cast",
        "domain",
        "extension",
        "function",
        "operator",
        "policy",
        "procedure",
        "rule",
        "trigger",
        "type",
        "view",
    ];
    KINDS.iter().any(|kind| kind.as_bytes() == word)
}
