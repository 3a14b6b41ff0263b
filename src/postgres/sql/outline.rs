//! The little that riprap must know about SQL from its own settings, before any server has seen it.

use std::mem::{replace, take};

use super::Dialect;
use super::token::Sink;
use super::token::Token::{self, Parameter, Symbol, Word};
use super::tokenizer::Tokenizer;

/// Nothing inside a comment or a quote counts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Outline {
    pub statements: usize,
    /// The highest `$n`, or 0.
    pub parameters: u32,
    pub has_for_update: bool,
}

pub fn outline(sql: &str) -> Outline {
    let mut tokenizer = Tokenizer::new(Dialect::default(), Reader::default());
    tokenizer.feed(sql.as_bytes());
    tokenizer.finish();
    take(&mut tokenizer.sink().outline)
}

#[derive(Default)]
struct Reader {
    outline: Outline,
    in_statement: bool,
    after_for: bool,
}

impl Sink for Reader {
    fn token(&mut self, token: Token<'_>) {
        let was_in_statement = replace(&mut self.in_statement, token != Symbol(b';'));
        self.outline.statements += usize::from(self.in_statement && !was_in_statement);
        let after_for = replace(&mut self.after_for, token == Word(b"for"));
        self.outline.has_for_update |= after_for && token == Word(b"update");
        if let Parameter(number) = token {
            self.outline.parameters = self.outline.parameters.max(number);
        }
    }
}
