//! An `INSERT … RETURNING`, parsed far enough to give it the values that it once generated.

use std::ops::Range;

use super::column::Column;
use super::edits::{Edits, list, literal, sql};
use super::kept::Kept;
use super::returning::{Field, Returning};
use super::source::Source;
use super::tokens::{Token, items, take, take_group, take_name};
use crate::postgres::sql::identifier;

pub struct Insert {
    /// Quoted, and qualified as the client wrote it.
    table: Vec<u8>,
    /// The names in its column list, and the list's closing parenthesis.
    listed: Option<(Vec<Vec<u8>>, usize)>,
    /// Where the column list ends, or would stand.
    after_list: usize,
    is_overriding: bool,
    source: Source,
    returning: Returning,
    /// The end of the keyword `RETURNING`.
    fields_start: usize,
}

impl Insert {
    /// `None` for any other statement, and for one with `ON CONFLICT`, whose rows may be old ones.
    pub fn parse(tokens: &[Token]) -> Option<Self> {
        let find = |is_pair: fn(&Token, &Token) -> bool| {
            tokens.windows(2).position(|pair| matches!(pair, [one, other] if other.depth() == 0 && is_pair(one, other)))
        };
        if !tokens.first()?.is("insert with") || find(|on, conflict| on.is("on") && conflict.is("conflict")).is_some() {
            return None;
        }
        let start = find(|insert, into| insert.is("insert") && into.is("into"))? + 2;
        let returning = find(|before, returning| returning.is("returning") && !before.is("as"))? + 1;
        let mut rest = tokens.get(start..=returning)?;
        let table = take_name(&mut rest)?.into_iter().map(identifier).collect::<Vec<_>>().join(&b'.');
        if take(&mut rest, "as").is_some() {
            take_name(&mut rest)?;
        }
        let listed = take_column_list(&mut rest);
        let after_list = rest.first()?.start();
        let is_overriding = take(&mut rest, "overriding system value").is_some();
        if !rest.first()?.is("default values select with table (") {
            return None;
        }
        Some(Self {
            table,
            listed,
            after_list,
            is_overriding,
            source: Source::parse(rest)?,
            returning: Returning::parse(tokens.get(returning + 1..)?)?,
            fields_start: tokens.get(returning)?.end(),
        })
    }

    /// An expression for the table's OID.
    pub fn relation(&self) -> Vec<u8> {
        sql!("pg_catalog.to_regclass(", literal(&self.table), ")::pg_catalog.oid")
    }

    pub fn fields<'a>(&self, columns: &'a [Column]) -> Vec<Option<Field<'a>>> {
        self.returning.fields(columns)
    }

    pub fn height(&self) -> Option<usize> {
        self.source.height()
    }

    /// For each of the first `count` rows, whether it leaves `column` to its default.
    pub fn defaults(&self, columns: &[Column], column: &Column, count: usize) -> Option<Vec<bool>> {
        let position = position(&self.filled(columns)?, column);
        Some((0..count).map(|row| position.is_none_or(|cell| self.source.default_at(row, cell).is_some())).collect())
    }

    /// The statement at `span` of `sql`, with `column` as a new first field.
    pub fn returning_first(&self, column: &Column, sql: &[u8], span: Range<usize>) -> Option<Vec<u8>> {
        let (before, after) = (sql.get(span.start..self.fields_start)?, sql.get(self.fields_start..span.end)?);
        Some(sql!(before, " ", identifier(&column.name), ",", after))
    }

    pub fn rewrite(&self, columns: &[Column], kept: &[Kept], is_complete: bool, edits: &mut Edits) -> Option<()> {
        let (filled, mut added) = (self.filled(columns)?, Vec::new());
        for kept in kept {
            let Some(cell) = position(&filled, kept.column()) else {
                added.push(kept);
                continue;
            };
            for row in 0..self.height()? {
                if let Some((default, value)) = self.source.default_at(row, cell).zip(kept.value(row)) {
                    edits.replace(default, value);
                }
            }
        }
        let new = added.iter().map(|kept| kept.column());
        let name = |column: &Column| identifier(&column.name);
        match &self.listed {
            _ if added.is_empty() => {}
            Some((_, close)) => edits.insert(*close, sql!(", ", list(new.map(name)))),
            None => edits.insert(self.after_list, sql!("(", list(filled.iter().copied().chain(new).map(name)), ") ")),
        }
        if !self.is_overriding {
            edits.insert(self.after_list, sql!("OVERRIDING SYSTEM VALUE "));
        }
        if !added.is_empty() {
            self.source.extend(&filled, &added, is_complete, edits);
        }
        Some(())
    }

    /// The columns that the source fills, in its order.
    fn filled<'a>(&self, columns: &'a [Column]) -> Option<Vec<&'a Column>> {
        match &self.listed {
            Some((names, _)) => names.iter().map(|name| columns.iter().find(|column| column.name == *name)).collect(),
            None => Some(columns.get(..self.source.width()?)?.iter().collect()),
        }
    }
}

fn position(filled: &[&Column], column: &Column) -> Option<usize> {
    filled.iter().position(|filled| filled.name == column.name)
}

fn take_column_list(tokens: &mut &[Token]) -> Option<(Vec<Vec<u8>>, usize)> {
    let mut rest = *tokens;
    let (inside, close) = take_group(&mut rest)?;
    // A query may stand in parentheses too, and a column may be called `values`.
    if inside.first()?.is("select with table") || take(&mut { inside }, "values (").is_some() {
        return None;
    }
    let names = items(inside).map(|item| Some(item.first()?.identifier()?.to_vec())).collect::<Option<_>>()?;
    *tokens = rest;
    Some((names, close.start()))
}
