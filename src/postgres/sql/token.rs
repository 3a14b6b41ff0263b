//! The pieces that SQL is cut into, and who receives them.

/// How much of a token is kept. It bounds the name of a setting and the tag of a dollar quote.
const KEPT: usize = 128;

/// Operators come a byte at a time, and the letters in a number as a word: no grammar here cares.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Token<'a> {
    /// A keyword or a bare identifier, folded and cut as the server does.
    Word(&'a [u8]),
    /// An identifier that cannot be a keyword: it is quoted, or follows a dot.
    Name(&'a [u8]),
    /// The value of a string in any form, or `None` if it is too long to keep.
    String(Option<&'a [u8]>),
    /// `$n`, counted from 1.
    Parameter(u32),
    Number,
    Symbol(u8),
}

impl<'a> Token<'a> {
    /// In SQL that a `DO` block builds, the place of something not known until it runs.
    pub const HOLE: Token<'static> = Token::Symbol(b'%');

    pub fn identifier(self) -> Option<&'a [u8]> {
        match self {
            Self::Word(name) | Self::Name(name) => Some(name),
            _ => None,
        }
    }

    /// Whether this is the name of the session's temporary schema.
    pub fn is_temporary_schema(self) -> bool {
        self.identifier().is_some_and(|name| name == b"pg_temp" || name.starts_with(b"pg_temp_"))
    }
}

/// What reads the tokens.
pub trait Sink {
    fn token(&mut self, token: Token<'_>);

    /// A string starts. Its whole value passes through [`Sink::string_part`] before its token comes.
    fn string_start(&mut self) {}

    fn string_part(&mut self, _part: &[u8]) {}

    /// Some of the SQL could not be read within the limits on memory.
    fn overflow(&mut self) {}
}

/// The start of some text, held without allocating.
#[derive(Clone, Debug)]
pub struct Text {
    bytes: [u8; KEPT],
    /// Of all the text, kept or not.
    length: usize,
}

impl Default for Text {
    fn default() -> Self {
        Self { bytes: [0; KEPT], length: 0 }
    }
}

impl Text {
    pub fn of(bytes: &[u8]) -> Self {
        let mut text = Self::default();
        text.extend(bytes);
        text
    }

    pub fn clear(&mut self) {
        self.length = 0;
    }

    pub fn push(&mut self, byte: u8) {
        if let Some(slot) = self.bytes.get_mut(self.length) {
            *slot = byte;
        }
        self.length = self.length.saturating_add(1);
    }

    pub fn extend(&mut self, bytes: &[u8]) {
        for (slot, byte) in self.bytes.iter_mut().skip(self.length).zip(bytes) {
            *slot = *byte;
        }
        self.length = self.length.saturating_add(bytes.len());
    }

    /// All of the text, if it fitted.
    pub fn whole(&self) -> Option<&[u8]> {
        self.bytes.get(..self.length)
    }

    /// As much of the text as fitted.
    pub fn start(&self) -> &[u8] {
        self.whole().unwrap_or(&self.bytes)
    }
}
