//! An amount of memory, written with its unit.

use crate::config::read::{Node, Setting};

const UNITS: [(&str, u64); 7] = [
    ("GiB", 1 << 30),
    ("GB", 1_000_000_000),
    ("MiB", 1 << 20),
    ("MB", 1_000_000),
    ("KiB", 1 << 10),
    ("kB", 1_000),
    ("B", 1),
];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ByteSize(pub u64);

impl Setting for ByteSize {
    fn parse(node: &Node) -> Result<Self, String> {
        let text = node.string().unwrap_or_default().trim();
        let unit = text.trim_start_matches(|c: char| c.is_ascii_digit());
        let count = text.strip_suffix(unit).and_then(|count| count.parse::<u64>().ok());
        let scale = UNITS.iter().find(|(name, _)| name.eq_ignore_ascii_case(unit.trim()));
        match count.zip(scale).and_then(|(count, (_, scale))| count.checked_mul(*scale)) {
            Some(bytes @ 1..) => Ok(Self(bytes)),
            _ => Err(r#"write a whole size above zero with its unit, such as "256MiB" or "1GB""#.into()),
        }
    }

    fn show(&self) -> String {
        let (unit, scale) = UNITS.into_iter().find(|(_, scale)| self.0.is_multiple_of(*scale)).unwrap_or(("B", 1));
        format!("{}{unit}", self.0 / scale).show()
    }
}
