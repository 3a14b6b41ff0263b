//! Small operations on the text of SQL.

/// Whether `word` is one of these `words`, which are separated by spaces.
pub fn is_among(word: &[u8], words: &str) -> bool {
    words.split(' ').any(|known| known.as_bytes() == word)
}

/// A quoted name. No encoding uses the byte of a double quote inside a character, so doubling it is enough.
pub fn identifier(name: &[u8]) -> Vec<u8> {
    let escaped = name.split(|byte| *byte == b'"').collect::<Vec<_>>().join(&b"\"\""[..]);
    [b"\"", &escaped[..], b"\""].concat()
}

/// One of riprap's own `.sql` files on one line, without its comments.
pub fn compact(sql: &str) -> String {
    sql.lines().map(str::trim).filter(|line| !line.starts_with("--")).collect::<Vec<_>>().join(" ")
}
