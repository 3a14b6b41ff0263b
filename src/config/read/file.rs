//! Turns a TOML file into a tree whose values know their line.

use std::path::Path;
use std::sync::Arc;

use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::tree::Table;
use super::{Error, Node, Source, Value};
use crate::config::text_file;

pub fn read(path: &Path) -> Result<Table, Error> {
    let text = text_file::read_to_string(path).map_err(|cause| Error::Unreadable { path: path.to_owned(), cause })?;
    parse(path, &text)
}

pub fn parse(path: &Path, text: &str) -> Result<Table, Error> {
    let file = File { path: path.into(), line_ends: memchr::memchr_iter(b'\n', text.as_bytes()).collect() };
    // The parser's own rendering quotes the line, which may hold a secret.
    let document = DeTable::parse(text).map_err(|error| {
        let offset = error.span().map_or(0, |span| span.start);
        let message = pasted_character(text, offset).unwrap_or(error.message()).to_owned();
        Error::Syntax { place: file.place(offset), message }
    })?;
    Ok(file.table(document.get_ref()))
}

struct File {
    path: Arc<Path>,
    line_ends: Vec<usize>,
}

impl File {
    fn place(&self, offset: usize) -> Source {
        Source::File { path: Arc::clone(&self.path), line: self.line_ends.partition_point(|&end| end < offset) + 1 }
    }

    fn table(&self, table: &DeTable) -> Table {
        table.iter().map(|(key, value)| (key.get_ref().to_string(), self.node(value))).collect()
    }

    fn node(&self, spanned: &Spanned<DeValue>) -> Node {
        let value = match spanned.get_ref() {
            DeValue::Table(table) => Value::Table(self.table(table)),
            DeValue::Array(items) => Value::List(items.iter().map(|item| self.node(item)).collect()),
            DeValue::String(text) => Value::Quoted(text.to_string()),
            DeValue::Integer(number) => Value::Bare(number.to_string()),
            DeValue::Float(number) => Value::Bare(number.to_string()),
            DeValue::Boolean(flag) => Value::Bare(flag.to_string()),
            DeValue::Datetime(date) => Value::Bare(date.to_string()),
        };
        Node { value, source: self.place(spanned.span().start) }
    }
}

/// Names what a word processor or a web page put on the line at `offset`, which is hard to see.
fn pasted_character(text: &str, offset: usize) -> Option<&'static str> {
    let start = text.get(..offset)?.rfind('\n').map_or(0, |end| end + 1);
    let line = text.get(start..)?.split(['\n', '#']).next()?;
    line.chars().find_map(|character| match character {
        '\u{a0}' | '\u{202f}' => Some("the line has a no-break space; retype its spaces"),
        '“' | '”' | '‘' | '’' => Some("the line has curly quotes; retype them as straight ones"),
        _ => None,
    })
}
