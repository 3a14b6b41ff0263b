//! Writing for a person, where no text from a client may drive the terminal.

use std::io::{self, Write};

use serde_json::Value;

use super::failure::Failure;
pub use crate::escape::{escape, escape_json};

pub fn print(text: &str) -> Result<(), Failure> {
    Failure::of_printing(io::stdout().write_all(text.as_bytes()))
}

/// To standard error. Losing it must not stop the work.
pub fn note(text: &str) {
    let _ = io::stderr().write_all(text.as_bytes());
}

/// A JSON value as one line of text.
pub fn text(value: &Value) -> String {
    match value {
        Value::Null => "-".into(),
        Value::String(text) => escape(text),
        Value::Array(items) => items.iter().map(text).collect::<Vec<_>>().join(", "),
        other => escape(&other.to_string()),
    }
}

/// The `fields` of each row in columns, under their names. Nothing, if there are no rows.
pub fn table<'a>(rows: impl Iterator<Item = &'a Value>, fields: &str) -> Vec<String> {
    let mut rows: Vec<Vec<_>> = rows.map(|row| fields.split(' ').map(|field| text(&row[field])).collect()).collect();
    if rows.is_empty() {
        return Vec::new();
    }
    rows.insert(0, fields.split(' ').map(str::to_uppercase).collect());
    columns(&rows)
}

/// A line for each row, with the cells aligned.
pub fn columns(rows: &[Vec<String>]) -> Vec<String> {
    let mut lines = vec![String::new(); rows.len()];
    for column in 0..rows.first().map_or(0, Vec::len) {
        let cells = || rows.iter().filter_map(|row| row.get(column));
        let width = cells().map(|cell| cell.chars().count()).max().unwrap_or_default();
        for (line, cell) in lines.iter_mut().zip(cells()) {
            *line += &format!("{cell}{}  ", " ".repeat(width - cell.chars().count()));
        }
    }
    lines.iter().map(|line| line.trim_end().to_owned()).collect()
}
