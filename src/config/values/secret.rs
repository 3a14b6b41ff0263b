//! Text that never prints, and is wiped when dropped.

use std::fmt;
use std::path::{Path, PathBuf};

use ring::digest::{SHA256, digest};
use subtle::ConstantTimeEq;
use zeroize::Zeroizing;

use crate::config::read::{Node, Setting, fingerprint};
use crate::config::text_file;

#[derive(Clone, Default)]
pub struct Secret {
    text: Zeroizing<String>,
    file: Option<PathBuf>,
}

impl Secret {
    pub fn expose(&self) -> &str {
        &self.text
    }

    /// Whether `given` is this token, in constant time. Spaces at the ends do not count, since
    /// an HTTP header cannot carry them.
    pub fn is(&self, given: &[u8]) -> bool {
        are_equal(self.text.trim().as_bytes(), given.trim_ascii())
    }

    /// Reads its file again, if it has one. A file that is being replaced leaves it as it was.
    pub fn refresh(&mut self) {
        if let Some(Ok(fresh)) = self.file.as_deref().map(Self::from_file) {
            *self = fresh;
        }
    }

    /// Drops the line ends and blank lines that editors and `echo` add. Spaces may be meant.
    pub(in crate::config) fn from_file(path: &Path) -> Result<Self, String> {
        // The path is not quoted: it could be the secret itself, under the wrong key.
        let text = text_file::read_to_string(path).map_err(|error| format!("cannot read that file: {error}"))?;
        let mut lines = text.split(['\r', '\n']).filter(|line| !line.trim().is_empty());
        let secret = lines.next().ok_or("that file is empty; put the secret in it")?;
        if lines.next().is_some() || secret.contains('\0') {
            return Err("put only the secret in that file, on one line".into());
        }
        Ok(Self { text: secret.to_owned().into(), file: Some(path.into()) })
    }
}

impl From<String> for Secret {
    fn from(text: String) -> Self {
        Self { text: text.into(), file: None }
    }
}

impl PartialEq for Secret {
    fn eq(&self, other: &Self) -> bool {
        are_equal(self.text.as_bytes(), other.text.as_bytes())
    }
}

impl Eq for Secret {}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("<hidden>")
    }
}

impl Setting for Secret {
    fn parse(node: &Node) -> Result<Self, String> {
        <String as Setting>::parse(node).map(Self::from)
    }

    fn show(&self) -> String {
        format!("{self:?}").show()
    }

    fn fingerprint(&self) -> u64 {
        fingerprint(self.expose())
    }
}

/// In constant time. Comparing digests hides the lengths too.
fn are_equal(one: &[u8], other: &[u8]) -> bool {
    digest(&SHA256, one).as_ref().ct_eq(digest(&SHA256, other).as_ref()).into()
}
