//! A pattern for names, in which `*` stands for any run of bytes.

use memchr::memmem;

use crate::config::read::{Node, Setting};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Glob(String);

impl Glob {
    /// The one name that it matches, if it has no `*`.
    pub fn exact(&self) -> Option<&str> {
        Some(self.0.as_str()).filter(|pattern| !pattern.contains('*'))
    }

    /// Takes linear time: the leftmost place for each piece leaves the most for the rest.
    pub fn matches(&self, name: &[u8]) -> bool {
        let Some((prefix, rest)) = self.0.split_once('*') else {
            return self.0.as_bytes() == name;
        };
        let (middle, suffix) = rest.rsplit_once('*').unwrap_or(("", rest));
        let name = name.strip_prefix(prefix.as_bytes()).and_then(|name| name.strip_suffix(suffix.as_bytes()));
        name.is_some_and(|name| middle.split('*').try_fold(name, after).is_some())
    }
}

fn after<'a>(name: &'a [u8], piece: &str) -> Option<&'a [u8]> {
    name.get(memmem::find(name, piece.as_bytes())? + piece.len()..)
}

/// Matches everything.
impl Default for Glob {
    fn default() -> Self {
        Self("*".into())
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
            prop_assert_eq!(Glob(pattern.clone()).matches(name.as_bytes()), expected);
        }
    }
}
