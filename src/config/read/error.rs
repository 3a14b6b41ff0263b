//! What is wrong with the settings: for each problem the key, the place and the fix.

use std::path::PathBuf;
use std::{fmt, io};

use super::Source;

/// No error quotes a value, since a secret can be pasted under any key.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot read the settings in {}: {cause}", path.display())]
    Unreadable { path: PathBuf, cause: io::Error },
    #[error("{place}: not valid TOML: {message}")]
    Syntax { place: Source, message: String },
    #[error("{}", .0.iter().map(Problem::to_string).collect::<Vec<_>>().join("\n"))]
    Invalid(Vec<Problem>),
}

#[derive(Clone, Debug)]
pub struct Problem {
    pub key: String,
    pub place: Source,
    pub fix: String,
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.place {
            Source::Default => write!(f, "{}: {}", self.key, self.fix),
            place => write!(f, "{} ({place}): {}", self.key, self.fix),
        }
    }
}
