//! A pattern for names, in which `*` stands for any run of bytes.

use memchr::memmem;

use crate::config::read::{Node, Setting};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Glob(String);

impl Glob {
    /// Takes linear time: the leftmost place for each piece leaves the most for the rest.
    pub fn matches(&self, name: &[u8]) -> bool {
        let Some((prefix, rest)) = self.0.split_once('*') else {
            return self.0.as_bytes() == name;
        };
        let (middle, suffix) = rest.rsplit_once('*').unwrap_or(("", rest));
        name.strip_prefix(prefix.as_bytes())
            .and_then(|name| name.strip_suffix(suffix.as_bytes()))
            .and_then(|name| middle.split('*').try_fold(name, after))
            .is_some()
    }
}

fn after<'a>(name: &'a [u8], piece: &str) -> Option<&'a [u8]> {
    let start = memmem::find(name, piece.as_bytes())?;
    name.get(start..)?.get(piece.len()..)
}

/// Matches everything.
impl Default for Glob {
    fn default() -> Self {
        "*".into()
    }
}

impl From<&str> for Glob {
    fn from(pattern: &str) -> Self {
        Self(pattern.to_owned())
    }
}

impl Setting for Glob {
    fn parse(node: &Node) -> Result<Self, String> {
        <String as Setting>::parse(node).map(Self)
    }

    fn show(&self) -> String {
        self.0.show()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::Glob;

    fn by_backtracking(pattern: &[u8], name: &[u8]) -> bool {
        match pattern.split_first() {
            None => name.is_empty(),
            Some((b'*', rest)) => (0..=name.len()).any(|skip| by_backtracking(rest, &name[skip..])),
            Some((byte, rest)) => name.first() == Some(byte) && by_backtracking(rest, &name[1..]),
        }
    }

    proptest! {
        #[test]
        fn a_star_matches_any_run(pattern in "[ab*]{0,6}", name in "[ab]{0,6}") {
            let expected = by_backtracking(pattern.as_bytes(), name.as_bytes());
            prop_assert_eq!(Glob::from(pattern.as_str()).matches(name.as_bytes()), expected);
        }
    }
}
