//! Puts statements of riprap's own between those of a client's Query, and hides them from the client.
//!
//! Such a statement shares the fate of the one before it: whatever commits or rolls back the one does so to the other.

use std::collections::VecDeque;

use crate::postgres::wire::{Notice, text};

/// A new Query, and where riprap's statements are in it.
pub type Spliced = (Vec<u8>, Box<Splice>);

#[derive(Default)]
pub struct Splice {
    /// For each statement that has yet to complete, whether it is riprap's.
    is_hidden: VecDeque<bool>,
    /// Where text was inserted and how much, in characters of the new Query.
    insertions: Vec<(usize, usize)>,
}

impl Splice {
    /// The new Query, in which each of the client's statements is followed by its own list of statements.
    pub fn new<'a>(statements: impl Iterator<Item = (&'a [u8], Vec<String>)>, is_utf8: bool) -> Spliced {
        let (mut sql, mut splice, mut characters) = (Vec::new(), Box::<Self>::default(), 0);
        for (statement, additions) in statements {
            sql.extend(statement);
            characters += statement.iter().filter(|byte| !(is_utf8 && (0x80..0xC0).contains(*byte))).count();
            splice.is_hidden.push_back(false);
            for addition in additions {
                // The last statement may end in a comment, with no semicolon.
                let addition = format!("\n;{addition};");
                sql.extend(addition.bytes());
                splice.is_hidden.push_back(true);
                splice.insertions.push((characters, addition.len()));
                characters += addition.len();
            }
        }
        (sql, splice)
    }

    /// For a Query that has no further statements, but text at these places and of these lengths.
    pub fn of_insertions(insertions: Vec<(usize, usize)>) -> Box<Self> {
        Box::new(Self { insertions, ..Self::default() })
    }

    /// Whether the replies that come now are to one of riprap's statements.
    pub fn is_hidden(&self) -> bool {
        self.is_hidden.front() == Some(&true)
    }

    pub fn statement_completed(&mut self) {
        self.is_hidden.pop_front();
    }

    /// `error` with its position in the client's own text, if that is another.
    pub fn correct(&self, error: &Notice) -> Option<Notice> {
        let position: usize = text(error.field(Notice::POSITION)).parse().ok()?;
        let inserted = self.insertions.iter().map(|(at, length)| position.saturating_sub(at + 1).min(*length));
        let inserted = Some(inserted.sum::<usize>()).filter(|inserted| *inserted > 0)?;
        Some(error.clone().with(Notice::POSITION, position.saturating_sub(inserted).to_string()))
    }
}
