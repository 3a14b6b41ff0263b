//! An import gives settings that riprap takes, or an error, and never repeats a password.

use std::io;
use std::net::IpAddr;
use std::path::{Path, PathBuf};

use riprap::import::{Machine, import};

const PASSWORD: &str = "q7Zk1v9XbT4mW2pL";

/// A machine with one file.
struct OneFile(Vec<u8>);

impl Machine for OneFile {
    fn read(&self, path: &Path) -> io::Result<Vec<u8>> {
        self.identify(path).map(|_| self.0.clone()).ok_or(io::ErrorKind::NotFound.into())
    }

    fn identify(&self, path: &Path) -> Option<PathBuf> {
        path.ends_with("/none/pgbouncer.ini").then(|| path.into())
    }

    fn resolve(&self, name: &str) -> Vec<IpAddr> {
        Vec::from_iter((name == "localhost").then(|| [127, 0, 0, 1].into()))
    }

    fn can_listen_on(&self, _: IpAddr) -> bool {
        true
    }
}

pub fn check(input: &[u8]) {
    let own = format!("\n[databases]\nfuzzed = host=db user=owner password={PASSWORD}\n");
    let printed = match import("/none/pgbouncer.ini".as_ref(), None, &OneFile([input, own.as_bytes()].concat())) {
        Ok(import) => {
            assert!(!import.toml.contains(|c: char| c.is_control() && c != '\n'));
            import.notes.iter().fold(import.toml.clone(), |all, note| all + &note.to_string())
        }
        Err(error) => error.to_string(),
    };
    assert!(!printed.contains(PASSWORD));
}
