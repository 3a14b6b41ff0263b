//! The names in a query that could be tables, views or functions, for the catalog to judge.

use std::collections::BTreeSet;
use std::mem::take;

use super::Dialect;
use super::keywords::{is_reserved, is_reserved_but_for_functions};
use super::token::Sink;
use super::token::Token::{self, Name, Symbol, Word};
use super::tokenizer::Tokenizer;

/// Names without their schemas, folded and cut as the server does, sorted and each given once.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct References {
    /// Columns and aliases are among them: a name too many costs nothing.
    pub relations: Vec<Vec<u8>>,
    pub functions: Vec<Vec<u8>>,
}

pub fn references(sql: &[u8], dialect: Dialect) -> References {
    let mut tokenizer = Tokenizer::new(dialect, Names::default());
    tokenizer.feed(sql);
    tokenizer.finish();
    let mut names = take(tokenizer.sink());
    names.token(Symbol(b';'));
    if !names.reads_relations {
        names.relations.clear();
    }
    References { relations: names.relations.into_iter().collect(), functions: names.functions.into_iter().collect() }
}

#[derive(Default)]
struct Names {
    relations: BTreeSet<Vec<u8>>,
    functions: BTreeSet<Vec<u8>>,
    /// The last token, if it was a name, and whether a table could have that name.
    last: Option<(Vec<u8>, bool)>,
    reads_relations: bool,
    /// Between `COPY` and the first parenthesis, which opens a list of columns.
    in_copy_target: bool,
}

impl Sink for Names {
    fn token(&mut self, token: Token<'_>) {
        let parenthesis = token == Symbol(b'(');
        if let Some((name, fits_a_table)) = self.last.take() {
            if fits_a_table && (!parenthesis || self.in_copy_target) {
                self.relations.insert(name.clone());
            }
            if parenthesis {
                self.functions.insert(name);
            }
        }
        self.reads_relations |= matches!(token, Word(b"from" | b"join" | b"table" | b"copy"));
        self.in_copy_target = token == Word(b"copy") || (self.in_copy_target && !parenthesis);
        self.last = match token {
            Word(word) if is_reserved(word) => None,
            Word(word) => Some((word.to_vec(), !is_reserved_but_for_functions(word))),
            Name(name) => Some((name.to_vec(), true)),
            _ => None,
        };
    }
}
