//! A statement that may have generated values, with the rows that the client saw of it.

use std::ops::Range;

use super::catch_up::Repetition;
use super::column::Column;
use super::edits::{Edits, sql};
use super::insert::Insert;
use super::kept::Kept;
use super::nextval::Nextval;
use super::request::{Binding, Request};
use super::returning::Field;
use super::tokens::Token;
use crate::postgres::wire::backend::{self, COMMAND_COMPLETE, DATA_ROW, Row};
use crate::postgres::wire::frames;

/// The catalog is read and sequences are moved before any statement of a Query runs, so nothing is kept after a
/// statement that may change either.
const WITHOUT_DDL: &str =
    "select insert update delete merge with values table begin start savepoint release set reset show notify";

enum Shape {
    Insert(Insert),
    Nextval(Nextval),
}

pub struct Statement {
    shape: Shape,
    span: Range<usize>,
    is_first: bool,
    rows: Vec<Row>,
    /// The client saw its CommandComplete.
    is_complete: bool,
}

impl Statement {
    /// Those among the statements of `sql` whose values riprap might keep.
    pub fn all(sql: &[u8], tokens: &[Token], replies: &[u8]) -> Option<Vec<Self>> {
        let (mut statements, mut replies) = (Vec::new(), frames(replies));
        let (mut start, mut is_first) = (0, true);
        for tokens in tokens.split_inclusive(|token| token.depth() == 0 && token.is(";")) {
            let (tokens, end) = match tokens.split_last()? {
                (semicolon, tokens) if semicolon.is(";") => (tokens, semicolon.start()),
                _ => (tokens, sql.len()),
            };
            let span = std::mem::replace(&mut start, end + 1)..end;
            match tokens.first() {
                Some(first) if first.is(WITHOUT_DDL) && !tokens.iter().any(|token| token.names("setval")) => {}
                Some(_) => break,
                None => continue,
            }
            let (mut rows, mut is_complete) = (Vec::new(), false);
            while !is_complete && let Some(frame) = replies.next() {
                is_complete = frame.tag == COMMAND_COMPLETE;
                if frame.tag == DATA_ROW {
                    rows.push(backend::row(frame.body())?);
                }
            }
            if let Some(shape) = Shape::parse(tokens, sql).filter(|shape| shape.fits(rows.len(), is_complete)) {
                statements.push(Self { shape, span, is_first, rows, is_complete });
            }
            is_first = false;
        }
        Some(statements)
    }

    /// The request whose rows are the [`Column`]s of its target.
    pub fn look_up(&self, binding: &Binding) -> Vec<u8> {
        match &self.shape {
            Shape::Insert(insert) => Request::default().run(Column::query(&sql!("SELECT ", insert.relation()))),
            Shape::Nextval(nextval) => Request::default().run_with(&Column::query(&nextval.relation_query()), binding),
        }
        .finish()
    }

    /// The generated values that the client saw, and that may be kept.
    pub fn kept(&self, columns: &[Column], binding: &Binding) -> Vec<Kept> {
        let (fields, relation) = match &self.shape {
            Shape::Insert(insert) => (insert.fields(columns), insert.relation()),
            Shape::Nextval(nextval) => {
                (vec![columns.first().map(|column| Field { column, is_cast_to_text: false })], nextval.relation())
            }
        };
        let mut all = Vec::<Kept>::new();
        if self.rows.iter().any(|row| row.len() != fields.len()) {
            return all;
        }
        for (position, field) in fields.into_iter().enumerate() {
            if let Some(Field { column, is_cast_to_text }) = field
                && column.generator.is_some()
                && all.iter().all(|kept| kept.column().name != column.name)
                && let Some(values) = self.values(columns, column, position)
            {
                all.extend(Kept::new(column, values, binding.is_binary(position) && !is_cast_to_text));
            }
        }
        // An earlier statement of the Query may change the search path.
        if let Some(kept) = all.first_mut().filter(|_| !self.is_first) {
            kept.require(&relation);
        }
        all
    }

    /// How to draw from the sequence of `column` without the right to call `nextval`.
    pub fn repetition(&self, columns: &[Column], column: &Column, sql: &[u8]) -> Option<Repetition> {
        let Shape::Insert(insert) = &self.shape else { return None };
        let draws = insert.defaults(columns, column, insert.height().unwrap_or(1))?;
        Some(Repetition::new(insert.returning_first(column, sql, self.span.clone())?, draws))
    }

    pub fn rewrite(&self, columns: &[Column], kept: &[Kept], edits: &mut Edits) -> Option<()> {
        match (&self.shape, kept.first()) {
            (_, None) => {}
            (Shape::Insert(insert), _) => insert.rewrite(columns, kept, self.is_complete, edits)?,
            (Shape::Nextval(nextval), Some(kept)) => nextval.rewrite(kept, edits),
        }
        Some(())
    }

    /// The field at `position` of each row in which `column` had its default.
    fn values(&self, columns: &[Column], column: &Column, position: usize) -> Option<Vec<Option<Vec<u8>>>> {
        let defaults = match &self.shape {
            Shape::Insert(insert) => insert.defaults(columns, column, self.rows.len())?,
            Shape::Nextval(_) => vec![true; self.rows.len()],
        };
        let value = |(row, is_default): (&Row, bool)| match is_default {
            true => row.get(position)?.clone().map(Some),
            false => Some(None),
        };
        self.rows.iter().zip(defaults).map(value).collect()
    }
}

impl Shape {
    fn parse(tokens: &[Token], sql: &[u8]) -> Option<Self> {
        Insert::parse(tokens).map(Self::Insert).or_else(|| Nextval::parse(tokens, sql).map(Self::Nextval))
    }

    /// Whether the rows seen are those of the statement's source, one for one. A trigger may have skipped some.
    fn fits(&self, seen: usize, is_complete: bool) -> bool {
        let height = if let Self::Insert(insert) = self { insert.height() } else { None };
        seen > 0 && height.is_none_or(|height| seen == height || seen < height && !is_complete)
    }
}
