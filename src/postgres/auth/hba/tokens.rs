//! Cuts `pg_hba.conf` and `pg_ident.conf` into lines, fields and tokens, and follows their references to other files.

use std::borrow::Cow;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fmt, fs, io};

use crate::config::text_file;

/// Postgres's own limit, which ends a file that includes itself.
const MAX_DEPTH: usize = 10;
const MAX_FILES: usize = 10_000;

/// Where a line begins.
#[derive(Clone, Debug)]
pub struct Place {
    file: Arc<Path>,
    line: usize,
}

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct HbaError(pub(super) String);

#[derive(Clone, Debug)]
pub struct Token {
    bytes: Vec<u8>,
    /// It begins with a quote, which makes a keyword an ordinary name.
    is_quoted: bool,
}

/// The tokens of a list with commas.
pub type Field = Vec<Token>;

pub struct Line {
    pub place: Place,
    pub fields: Vec<Field>,
}

pub struct Tokenizer {
    /// How many more files may be opened.
    files_left: usize,
}

impl Place {
    pub(super) fn error(&self, cause: impl fmt::Display) -> HbaError {
        HbaError(format!("{self}: {cause}"))
    }

    fn sibling(&self, name: &[u8]) -> PathBuf {
        self.file.with_file_name("").join(&*String::from_utf8_lossy(name))
    }
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}, line {}", self.file.display(), self.line)
    }
}

impl Token {
    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    pub fn text(&self) -> Cow<'_, str> {
        String::from_utf8_lossy(&self.bytes)
    }

    /// The token, if it can be a keyword.
    pub fn unquoted(&self) -> Option<&[u8]> {
        (!self.is_quoted).then_some(&self.bytes)
    }
}

impl Tokenizer {
    pub fn new() -> Self {
        Self { files_left: MAX_FILES }
    }

    /// One to which a reference to a file is an error.
    pub fn without_files() -> Self {
        Self { files_left: 0 }
    }

    pub fn file(&mut self, path: &Path) -> Result<Vec<Line>, HbaError> {
        let text = text_file::read(path).map_err(|cause| HbaError(unreadable(path, &cause)))?;
        self.text(path, &text)
    }

    pub fn text(&mut self, name: &Path, text: &[u8]) -> Result<Vec<Line>, HbaError> {
        self.lines(name.into(), text, 0)
    }

    fn lines(&mut self, file: Arc<Path>, text: &[u8], depth: usize) -> Result<Vec<Line>, HbaError> {
        let (mut lines, mut physical) = (Vec::new(), text_file::lines(text));
        while let Some((line, mut part)) = physical.next() {
            // As in Postgres, a backslash continues a comment or a quoted name too.
            let mut joined = Vec::new();
            while let Some(start) = part.strip_suffix(b"\\") {
                joined.extend(start);
                part = physical.next().unwrap_or_default().1;
            }
            joined.extend(part);
            let place = Place { file: file.clone(), line };
            let fields = split(&joined).map_err(|cause| place.error(cause))?;
            let fields = fields.into_iter().map(|field| self.expand(field, &place, depth));
            let fields = fields.collect::<Result<Vec<_>, _>>()?;
            match self.included(&fields, &place, depth)? {
                Some(included) => lines.extend(included),
                None if fields.is_empty() => {}
                None => lines.push(Line { place, fields }),
            }
        }
        Ok(lines)
    }

    /// Replaces each `@file` with the names in that file.
    fn expand(&mut self, field: Field, place: &Place, depth: usize) -> Result<Field, HbaError> {
        let mut expanded = Vec::new();
        for token in field {
            match token.unquoted() {
                Some([b'@', name @ ..]) if !name.is_empty() => {
                    let lines = self.open(&place.sibling(name), place, depth)?;
                    expanded.extend(lines.into_iter().flat_map(|line| line.fields).flatten());
                }
                _ => expanded.push(token),
            }
        }
        Ok(expanded)
    }

    /// The lines that an include directive stands for, if `fields` is one.
    fn included(&mut self, fields: &[Field], place: &Place, depth: usize) -> Result<Option<Vec<Line>>, HbaError> {
        let [directive, name] = fields else { return Ok(None) };
        let ([directive], [name]) = (&directive[..], &name[..]) else { return Ok(None) };
        let path = place.sibling(name.bytes());
        let paths = match directive.bytes() {
            b"include" | b"include_if_exists" | b"include_dir" if self.files_left == 0 => vec![path],
            b"include_if_exists" if matches!(path.try_exists(), Ok(false)) => Vec::new(),
            b"include" | b"include_if_exists" => vec![path],
            b"include_dir" => conf_files(&path).map_err(|cause| place.error(unreadable(&path, &cause)))?,
            _ => return Ok(None),
        };
        let mut lines = Vec::new();
        for path in paths {
            lines.extend(self.open(&path, place, depth)?);
        }
        Ok(Some(lines))
    }

    fn open(&mut self, path: &Path, from: &Place, depth: usize) -> Result<Vec<Line>, HbaError> {
        if depth >= MAX_DEPTH {
            return Err(from.error(format!("files are nested over {MAX_DEPTH} deep; see that none includes itself")));
        }
        let left = self.files_left.checked_sub(1);
        self.files_left = left.ok_or_else(|| from.error("no more files may be read; put the names on the line"))?;
        let text = text_file::read(path).map_err(|cause| from.error(unreadable(path, &cause)))?;
        self.lines(path.into(), &text, depth + 1)
    }
}

fn unreadable(path: &Path, cause: &io::Error) -> String {
    format!("cannot read {}: {cause}; check the path and its permissions", path.display())
}

/// The files that `include_dir` reads, in its order.
fn conf_files(folder: &Path) -> io::Result<Vec<PathBuf>> {
    let mut paths = Vec::new();
    for entry in fs::read_dir(folder)? {
        let (name, path) = entry.map(|entry| (entry.file_name(), entry.path()))?;
        let name = name.as_encoded_bytes();
        if name.ends_with(b".conf") && !name.starts_with(b".") && !path.is_dir() {
            paths.push(path);
        }
    }
    paths.sort();
    Ok(paths)
}

/// A comma joins two tokens even with a space before it, as in PgBouncer.
fn split(mut line: &[u8]) -> Result<Vec<Field>, &'static str> {
    if line.contains(&0) {
        return Err("the line holds zero bytes, as UTF-16 does; save the file as UTF-8");
    }
    let (mut fields, mut is_joined) = (Vec::<Field>::new(), false);
    loop {
        match line.trim_ascii_start() {
            [] | [b'#', ..] => return Ok(fields),
            [b',', rest @ ..] => (line, is_joined) = (rest, true),
            start => {
                let token;
                (token, line) = take_token(start)?;
                match fields.last_mut().filter(|_| is_joined) {
                    Some(field) => field.push(token),
                    None => fields.push(vec![token]),
                }
                is_joined = false;
            }
        }
    }
}

fn take_token(mut rest: &[u8]) -> Result<(Token, &[u8]), &'static str> {
    let (mut token, mut in_quotes) = (Token { bytes: Vec::new(), is_quoted: rest.starts_with(b"\"") }, false);
    loop {
        rest = match (rest, in_quotes) {
            ([], true) => return Err("a double quote is not closed"),
            ([] | [b' ' | b'\t' | b'\x0c' | b',' | b'#', ..], false) => return Ok((token, rest)),
            ([0xc2, 0xa0, ..] | [0xe2, 0x80, 0xaf, ..], false) => {
                return Err("the line has a no-break space; retype its spaces");
            }
            ([0xe2, 0x80, 0x9c | 0x9d, ..], false) => {
                return Err("the line has curly quotes; retype them as straight ones");
            }
            ([b'"', b'"', tail @ ..], true) => {
                token.bytes.push(b'"');
                tail
            }
            ([b'"', tail @ ..], _) => {
                in_quotes = !in_quotes;
                tail
            }
            ([byte, tail @ ..], _) => {
                token.bytes.push(*byte);
                tail
            }
        };
    }
}
