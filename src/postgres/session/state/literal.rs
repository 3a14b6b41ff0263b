//! How a client's text gets into riprap's own SQL.

use std::fmt::Write;

/// A string constant for `bytes` in the server's encoding. It is plain ASCII with no quote inside,
/// so it means the same under every client encoding and string setting.
pub fn literal(bytes: &[u8]) -> String {
    let mut literal = String::from("E'");
    for &byte in bytes {
        if byte.is_ascii_alphanumeric() || b" _.,-/:".contains(&byte) {
            literal.push(char::from(byte));
        } else {
            let _ = write!(literal, "\\x{byte:02x}");
        }
    }
    literal + "'"
}

#[cfg(test)]
mod tests {
    #[test]
    fn text_stays_text() {
        assert_eq!(super::literal(b"a'; --\\\xffb"), r"E'a\x27\x3b --\x5c\xffb'");
    }
}
