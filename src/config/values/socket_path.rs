//! The path of a Unix socket, named as Postgres names it.

use std::fmt;
use std::path::Path;

/// The size of `sun_path`, less its NUL.
const MAX_LENGTH: usize = if cfg!(target_os = "linux") { 107 } else { 103 };
const PREFIX: &str = ".s.PGSQL.";

/// Held inline, as the kernel holds it, so that a server's address is `Copy`.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SocketPath {
    bytes: [u8; MAX_LENGTH],
    length: u8,
}

impl SocketPath {
    pub fn new(folder: &str, port: u16) -> Result<Self, String> {
        let (path, mut bytes) = (Self::spell(folder, port), [0; MAX_LENGTH]);
        let too_long =
            || format!("the socket's path, {path}, is longer than {MAX_LENGTH} bytes; choose a shorter folder");
        bytes.get_mut(..path.len()).ok_or_else(too_long)?.copy_from_slice(path.as_bytes());
        Ok(Self { bytes, length: path.len() as u8 })
    }

    pub(super) fn spell(folder: &str, port: u16) -> String {
        format!("{}/{PREFIX}{port}", folder.trim_end_matches('/'))
    }

    /// Splits `/folder`, `/folder:PORT` or `/folder/.s.PGSQL.PORT`. `None` if `text` is no absolute path.
    pub(super) fn split(text: &str) -> Option<Result<(String, Option<u16>), String>> {
        if text.starts_with('@') {
            return Some(Err("abstract sockets are not supported; write a folder, such as \"/run/postgresql\"".into()));
        }
        let (parent, name) = text.strip_prefix('/').and(text.rsplit_once('/'))?;
        let (folder, port) = match name.strip_prefix(PREFIX) {
            Some(port) => (parent, Some(port)),
            None if name.contains(':') => text.rsplit_once(':').map(|(folder, port)| (folder, Some(port)))?,
            None => (text, None),
        };
        let folder = format!("/{}", folder.trim_matches('/'));
        Some(match port.map(str::parse) {
            _ if text.contains(char::is_control) => Err("remove the control character".into()),
            None => Ok((folder, None)),
            Some(Ok(port @ 1..)) => Ok((folder, Some(port))),
            Some(_) => Err("end the path with a port from 1 to 65535, or write only the folder".into()),
        })
    }

    fn as_str(&self) -> &str {
        self.bytes.get(..self.length.into()).and_then(|bytes| str::from_utf8(bytes).ok()).unwrap_or_default()
    }
}

impl AsRef<Path> for SocketPath {
    fn as_ref(&self) -> &Path {
        self.as_str().as_ref()
    }
}

impl fmt::Display for SocketPath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}

impl fmt::Debug for SocketPath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.as_str().fmt(f)
    }
}
