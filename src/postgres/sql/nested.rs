//! Scans the strings that may be code: the body of a `DO`, and the strings inside that.
//!
//! Strings joined by `||` are read as one, with a hole for whatever else is joined in. So the `SET`
//! of `'UPDATE ' || name || ' SET n = 1'` is not taken for a statement.

use super::findings::{Findings, Place};
use super::token::Token::{self, Symbol, Word};
use super::{Dialect, PinOn, Scanner};

/// A body, its strings, the body of a `DO` in those, and its strings.
const MAX_LEVEL: u8 = 4;
/// How many strings may be waiting, in parentheses inside each other, for more to be joined on.
const MAX_OPEN: usize = 8;
/// [`Token::HOLE`], and a line break in case the part left out ends a comment.
const HOLE: &[u8] = b"%\n";

pub struct Nested {
    level: u8,
    dialect: Dialect,
    /// With the depth of parentheses at which each stands, innermost last.
    open: Vec<(u32, Scanner)>,
    after: After,
}

#[derive(Clone, Copy, PartialEq)]
enum After {
    Other,
    /// The start of a string, which goes to the innermost scanner.
    Quote,
    /// A `||` beside the innermost string.
    Join,
}

impl Nested {
    pub fn new(level: u8, dialect: Dialect) -> Self {
        Self { level, dialect, open: Vec::new(), after: After::Other }
    }

    pub fn open(&mut self, place: Place, depth: u32, pin_on: &PinOn, found: &mut Findings) {
        if self.after != After::Join {
            self.close_from(depth, found);
            if self.level >= MAX_LEVEL || self.open.len() >= MAX_OPEN {
                return found.unknown_setting();
            }
            let scanner = Scanner::at(place, self.level + 1, self.dialect, pin_on);
            self.open.push((depth, scanner));
        }
        self.after = After::Quote;
    }

    pub fn feed(&mut self, part: &[u8]) {
        if let (After::Quote, Some((_, scanner))) = (self.after, self.open.last_mut()) {
            scanner.feed(part);
        }
    }

    pub fn push(&mut self, token: Token<'_>, depth: u32, found: &mut Findings) {
        let Some((innermost, scanner)) = self.open.last_mut() else {
            return;
        };
        if token == Symbol(b'|') && depth == *innermost {
            self.after = After::Join;
            return;
        }
        if std::mem::replace(&mut self.after, After::Other) == After::Join {
            scanner.feed(HOLE);
        }
        match token {
            Symbol(b')' | b']') => self.close_from(depth.saturating_add(1), found),
            Symbol(b',' | b'=' | b';') | Word(b"when" | b"then" | b"else" | b"loop" | b"using") => {
                self.close_from(depth, found);
            }
            _ => {}
        }
    }

    pub fn finish(&mut self, found: &mut Findings) {
        self.after = After::Other;
        self.close_from(0, found);
    }

    fn close_from(&mut self, depth: u32, found: &mut Findings) {
        while let Some((_, mut scanner)) = self.open.pop_if(|(at, _)| *at >= depth) {
            found.absorb(scanner.conclude());
        }
    }
}
