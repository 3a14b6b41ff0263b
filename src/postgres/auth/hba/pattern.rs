//! The regular expressions that mean the same to Postgres and to riprap.
//!
//! Postgres matches before it knows an encoding, so each byte counts as one character.

use regex_lite::{Regex, RegexBuilder};

#[derive(Debug)]
pub struct Pattern(Regex);

impl Pattern {
    pub fn new(source: &[u8]) -> Result<Self, String> {
        let fault = |cause: &dyn std::fmt::Display| {
            format!("riprap cannot use the regular expression {:?}: {cause}", String::from_utf8_lossy(source))
        };
        if let Some(construct) = ambiguous(source.strip_prefix(b"(?i)").unwrap_or(source)) {
            return Err(fault(&format!("{} is not supported", String::from_utf8_lossy(construct))));
        }
        let regex = RegexBuilder::new(&widen(source)).dot_matches_new_line(true).size_limit(1 << 20).build();
        regex.map(Self).map_err(|error| fault(&error))
    }

    pub fn matches(&self, name: &[u8]) -> bool {
        self.0.is_match(&widen(name))
    }

    pub fn has_group(&self) -> bool {
        self.0.captures_len() > 1
    }

    /// What the first pair of parentheses matched.
    pub fn capture(&self, name: &[u8]) -> Option<Vec<u8>> {
        let name = widen(name);
        Some(self.0.captures(&name)?.get(1)?.as_str().chars().map(|character| character as u8).collect())
    }
}

fn widen(bytes: &[u8]) -> String {
    bytes.iter().copied().map(char::from).collect()
}

/// The first escape or group that only one of the two dialects has, or that they read differently, such as `\b`.
fn ambiguous(mut rest: &[u8]) -> Option<&[u8]> {
    loop {
        rest = match rest {
            [b'\\', b'd' | b'D' | b's' | b'S' | b'w' | b'W' | b'A' | b't' | b'n' | b'r', tail @ ..] => tail,
            [b'\\', b'<' | b'>', ..] => return rest.get(..2),
            [b'\\', escaped, tail @ ..] if escaped.is_ascii_punctuation() || *escaped == b' ' => tail,
            [b'(', b'?', b':', tail @ ..] => tail,
            [b'\\', _, ..] | [b'(', b'?', ..] => return rest.get(..2),
            [b'[', b':', b'<' | b'>' | b'^', ..] => return rest.get(..3),
            [_, tail @ ..] => tail,
            [] => return None,
        };
    }
}
