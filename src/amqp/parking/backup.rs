//! A file with copies of the messages that a full queue may drop, which `riprap dlq import` can park.
//!
//! It is written before the publish that could push them out. Dropping a [`Backup`] leaves its file, as a kill does.

use std::fmt::{self, Display};
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::{env, fs};

use nix::unistd::geteuid;

use super::line;
use crate::amqp::message::Message;

const SUFFIX: &str = ".jsonl";
/// How much of a queue's name goes into a file's.
const MAX_NAME: usize = 200;

#[derive(Debug, thiserror::Error)]
#[error("cannot save copies of the messages that a full queue would drop ({0}); set TMPDIR to a folder that has room")]
pub struct BackupError(#[from] io::Error);

#[derive(Debug)]
pub struct Backup(PathBuf);

impl Backup {
    /// Saves messages that belong in the dead-letter `queue` if they are dropped. Only this user can read the file.
    pub(super) fn write<'a>(
        queue: &[u8],
        messages: impl IntoIterator<Item = &'a Message>,
    ) -> Result<Self, BackupError> {
        let file = tempfile::Builder::new().prefix(&prefix(queue)).suffix(SUFFIX).tempfile()?;
        let mut writer = BufWriter::new(file);
        for message in messages {
            writer.write_all(line::write(message).as_bytes())?;
        }
        let file = writer.into_inner().map_err(io::Error::from)?;
        file.as_file().sync_all()?;
        Ok(Self(file.into_temp_path().keep().map_err(io::Error::from)?))
    }

    /// This user's files for a dead-letter queue of this name.
    pub fn left_for(queue: &[u8]) -> Vec<Self> {
        let prefix = prefix(queue);
        let is_backup = |entry: &fs::DirEntry| {
            entry.file_name().to_str().is_some_and(|name| name.starts_with(&prefix) && name.ends_with(SUFFIX))
                && entry.metadata().is_ok_and(|file| file.uid() == geteuid().as_raw())
        };
        let entries = fs::read_dir(env::temp_dir()).into_iter().flatten().flatten();
        entries.filter(is_backup).map(|entry| Self(entry.path())).collect()
    }

    /// Each of its messages is known to be in a queue.
    pub(super) fn remove(self) {
        // A file that stays can cause only duplicates.
        let _ = fs::remove_file(self.0);
    }
}

impl Display for Backup {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.display().fmt(formatter)
    }
}

/// It ends with a character that is not left in the name, so it matches no longer name.
fn prefix(queue: &[u8]) -> String {
    let safe = |&byte: &u8| if byte.is_ascii_alphanumeric() || b".-".contains(&byte) { char::from(byte) } else { '_' };
    format!("riprap-{}@", String::from_iter(queue.iter().take(MAX_NAME).map(safe)))
}
