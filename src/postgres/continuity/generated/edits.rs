//! Changes to a client's SQL, which leave every other byte as it was.

use std::ops::Range;

use memchr::memmem;

/// Joins strings and bytes. SQL is in the client's encoding, so it need not be UTF-8.
macro_rules! sql {
    ($($part:expr),+ $(,)?) => { [$(AsRef::<[u8]>::as_ref(&$part)),+].concat() };
}
pub(super) use sql;

#[derive(Default)]
pub struct Edits(Vec<(Range<usize>, Vec<u8>)>);

impl Edits {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Edits at one place apply in the order in which they were made.
    pub fn insert(&mut self, at: usize, text: Vec<u8>) {
        self.replace(at..at, text);
    }

    pub fn replace(&mut self, span: Range<usize>, text: Vec<u8>) {
        self.0.push((span, text));
    }

    pub fn apply(&mut self, sql: &[u8]) -> Option<Vec<u8>> {
        self.0.sort_by_key(|(span, _)| span.start);
        let (mut edited, mut copied) = (Vec::new(), 0);
        for (span, text) in &self.0 {
            edited.extend(sql.get(copied..span.start)?.iter().chain(text));
            copied = span.end;
        }
        edited.extend(sql.get(copied..)?);
        Some(edited)
    }
}

/// A string constant for text in the client's encoding. It escapes nothing, since a byte that looks like a backslash
/// may be half of a character.
pub fn literal(text: &[u8]) -> Vec<u8> {
    if memchr::memchr2(b'\'', b'\\', text).is_none() {
        return sql!("'", text, "'");
    }
    let mut tag = b"$v".to_vec();
    while memmem::find(text, &tag).is_some() {
        tag.push(b'v');
    }
    sql!(tag, "$", text, tag, "$")
}

pub fn list(items: impl IntoIterator<Item = Vec<u8>>) -> Vec<u8> {
    items.into_iter().collect::<Vec<_>>().join(&b", "[..])
}
