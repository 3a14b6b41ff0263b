//! The values of one column that a client has seen, and the SQL that supplies them.

use super::column::{Column, Generator, Sequence};
use super::edits::{list, literal, sql};
use super::request::Request;
use crate::postgres::wire::backend::Row;
use crate::postgres::wire::number;

pub struct Kept {
    column: Column,
    generator: Generator,
    /// One for each row that the client saw. `None` where the statement gave the value itself.
    values: Vec<Option<Vec<u8>>>,
    is_binary: bool,
    /// What must hold when the statement runs. Otherwise the first value is NULL, and so the replay fails.
    condition: Option<Vec<u8>>,
}

impl Kept {
    /// `None` if there is nothing that may be kept.
    pub fn new(column: &Column, values: Vec<Option<Vec<u8>>>, is_binary: bool) -> Option<Self> {
        let generator = column.generator.clone().filter(|_| values.iter().any(Option::is_some))?;
        Some(Self { column: column.clone(), generator, values, is_binary, condition: None })
    }

    pub fn column(&self) -> &Column {
        &self.column
    }

    pub fn sequence(&self) -> Option<Sequence> {
        self.generator.sequence
    }

    /// Supplies the values only if the SQL `relation` is still the OID that was looked up.
    pub fn require(&mut self, relation: &[u8]) {
        self.condition = Some(sql!("pg_catalog.oideq(", relation, ", '", self.column.relation.to_string(), "')"));
    }

    /// The request that turns the values into text, unless they are text. The server knows every type's binary form.
    pub fn decoding(&self) -> Option<Vec<u8>> {
        let values = self.values.iter().flatten().map(Vec::as_slice);
        self.is_binary.then(|| Request::default().decode(self.column.type_oid, values).finish())
    }

    pub fn is_binary(&self) -> bool {
        self.is_binary
    }

    pub fn decoded(&mut self, rows: Vec<Row>) -> Option<()> {
        let mut rows = rows.into_iter();
        for value in self.values.iter_mut().flatten() {
            *value = rows.next()?.pop()??;
        }
        self.is_binary = false;
        Some(())
    }

    pub fn numbers<T: FromIterator<i64>>(&self) -> Option<T> {
        self.values.iter().flatten().map(|value| number(value)).collect()
    }

    /// An expression for the value of one row, if it has one.
    pub fn value(&self, row: usize) -> Option<Vec<u8>> {
        let value = literal(self.values.get(row)?.as_ref()?);
        let is_first = || self.values.iter().take(row).rev().all(Option::is_none);
        Some(match self.condition.is_some() && is_first() {
            true => self.checked(self.cast(&value, "")),
            false => value,
        })
    }

    /// An expression for a select list, which gives each row its value, and NULL to the rows that were not seen.
    pub fn value_by_row_number(&self) -> Vec<u8> {
        let values = list(self.values.iter().map(|value| value.as_deref().map_or(sql!("NULL"), literal)));
        self.checked(sql!("(", self.cast(&sql!("ARRAY[", values, "]"), "[]"), ")[pg_catalog.row_number() OVER ()]"))
    }

    /// An expression that generates a new value.
    pub fn new_value(&self) -> Vec<u8> {
        self.cast(&self.generator.expression, "")
    }

    fn cast(&self, value: &[u8], dimensions: &str) -> Vec<u8> {
        sql!("CAST(", value, " AS ", self.column.type_name, dimensions, ")")
    }

    fn checked(&self, value: Vec<u8>) -> Vec<u8> {
        match &self.condition {
            Some(condition) => sql!("CASE WHEN ", condition, " THEN ", value, " END"),
            None => value,
        }
    }
}
