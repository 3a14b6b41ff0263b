//! What the import needs from the machine that it runs on, and how it finds the files that a set-up names.

use std::io;
use std::net::{IpAddr, ToSocketAddrs, UdpSocket};
use std::path::{Path, PathBuf};

use super::entry::{Entry, Error};
use super::notes::Notes;
use crate::config::text_file;

pub trait Machine {
    fn read(&self, path: &Path) -> io::Result<Vec<u8>>;
    /// The one name that all the names of an existing file share.
    fn identify(&self, path: &Path) -> Option<PathBuf>;
    fn resolve(&self, name: &str) -> Vec<IpAddr>;
    fn can_listen_on(&self, address: IpAddr) -> bool;
}

pub struct ThisMachine;

impl Machine for ThisMachine {
    fn read(&self, path: &Path) -> io::Result<Vec<u8>> {
        text_file::read(path).map(|text| text.to_vec())
    }

    fn identify(&self, path: &Path) -> Option<PathBuf> {
        path.canonicalize().ok()
    }

    fn resolve(&self, name: &str) -> Vec<IpAddr> {
        (name, 0).to_socket_addrs().into_iter().flatten().map(|address| address.ip()).collect()
    }

    fn can_listen_on(&self, address: IpAddr) -> bool {
        UdpSocket::bind((address, 0)).is_ok()
    }
}

pub(super) struct Paths<'a> {
    machine: &'a dyn Machine,
    main: &'a Path,
}

impl<'a> Paths<'a> {
    pub fn new(main: &'a Path, machine: &'a dyn Machine) -> Self {
        Self { machine, main }
    }

    pub fn machine(&self) -> &'a dyn Machine {
        self.machine
    }

    /// An absolute path, so that the settings work from any folder. PgBouncer starts a relative one from its working
    /// directory, which is often the folder of its ini file.
    pub fn find(&self, entry: &Entry, notes: &mut Notes) -> Result<String, Error> {
        let beside = |file: &Path| file.with_file_name("").join(entry.text());
        let candidates = [entry.text().into(), beside(self.main), beside(entry.place().file())];
        let mut found = candidates.iter().filter_map(|path| Some((path, self.machine.identify(path)?)));
        let first = found.next();
        let path = first.as_ref().map_or(&candidates[1], |(path, _)| path);
        let path = std::path::absolute(path).ok().and_then(|path| path.into_os_string().into_string().ok());
        let path = path.ok_or_else(|| entry.error("it leads to no path in UTF-8; write an absolute path"))?;
        if first.is_some_and(|(_, first)| found.any(|(_, other)| other != first)) {
            notes.needs_action(
                entry,
                format!("this relative path fits several files; check that {path} is the right one"),
            );
        }
        Ok(path)
    }

    /// As [`Self::find`], for a file that riprap will read.
    pub fn find_file(&self, entry: &Entry, notes: &mut Notes) -> Result<String, Error> {
        let path = self.find(entry, notes)?;
        if !self.exists(&path) {
            notes.needs_action(
                entry,
                format!("{path} cannot be found here, so it has not been checked; riprap needs it to start"),
            );
        }
        Ok(path)
    }

    pub fn exists(&self, path: &str) -> bool {
        self.machine.identify(path.as_ref()).is_some()
    }
}
