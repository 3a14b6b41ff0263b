//! The parameters that a server reports, or that a client has been told.

use std::hash::BuildHasher;
use std::sync::{Arc, LazyLock};

use super::settings::HASHER;
use crate::net::Buffer;
use crate::postgres::sql::{Dialect, Encoding};
use crate::postgres::wire::backend::PARAMETER_STATUS;
use crate::postgres::wire::{Reader, frames, text, write};

/// More than any server reports. Past it, new names are ignored.
const MAX_BYTES: usize = 4 * 1024 * 1024;

static NONE: LazyLock<Reported> = LazyLock::new(|| Reported(Arc::default()));

/// Kept as ParameterStatus frames: compact, and ready to send. It is cheap to clone.
#[derive(Clone, Debug)]
pub struct Reported(Arc<Inner>);

#[derive(Debug, Default)]
struct Inner {
    frames: Box<[u8]>,
    /// A keyed hash of the frames, which are compared after every request.
    fingerprint: u64,
    dialect: Dialect,
}

impl Default for Reported {
    fn default() -> Self {
        NONE.clone()
    }
}

impl Reported {
    pub fn frames(&self) -> &[u8] {
        &self.0.frames
    }

    /// How the server reads SQL under these parameters.
    pub fn dialect(&self) -> Dialect {
        self.0.dialect
    }

    pub fn get(&self, name: &[u8]) -> Option<&[u8]> {
        self.iter().find(|known| known.0.eq_ignore_ascii_case(name)).map(|known| known.1)
    }

    /// Whether text passes between the client and the server as it is.
    pub fn is_unconverted(&self) -> bool {
        let [client, server] = [&b"client_encoding"[..], b"server_encoding"].map(|name| self.get(name));
        client == server || [client, server].contains(&Some(b"SQL_ASCII"))
    }

    pub fn major_version(&self) -> u32 {
        let version = text(self.get(b"server_version").unwrap_or_default());
        version.split(|letter: char| !letter.is_ascii_digit()).next().and_then(|major| major.parse().ok()).unwrap_or(0)
    }

    pub fn set(&mut self, name: &[u8], value: &[u8]) {
        let mut start = 0;
        let old = frames(self.frames()).find_map(|frame| {
            let known = frame.body().get(..name.len()).filter(|known| known.eq_ignore_ascii_case(name));
            let known = known.filter(|_| frame.body().get(name.len()) == Some(&0));
            start += if known.is_none() { frame.raw.len() } else { 0 };
            Some((known?, frame.raw.len()))
        });
        let Some((known, length)) = old.or((self.frames().len() < MAX_BYTES).then_some((name, 0))) else { return };
        let mut all = Buffer::default();
        all.push(self.frames().get(..start).unwrap_or_default());
        write(&mut all, PARAMETER_STATUS, &[known, b"\0", value, b"\0"]);
        all.push(self.frames().get(start + length..).unwrap_or_default());
        let mut dialect = self.dialect();
        match name {
            b"client_encoding" => dialect.encoding = Encoding::named(value),
            b"standard_conforming_strings" => dialect.standard_strings = value == b"on",
            _ => {}
        }
        self.0 = Arc::new(Inner { frames: (*all).into(), fingerprint: HASHER.hash_one(&*all), dialect });
    }

    /// These, with the values of `other` for the names that are `wanted`.
    pub fn with_values_of(&self, other: &Self, wanted: impl Fn(&[u8]) -> bool) -> Self {
        let mut all = self.clone();
        for (name, value) in other.iter().filter(|(name, _)| wanted(name)) {
            all.set(name, value);
        }
        all
    }

    /// Takes in the body of a ParameterStatus.
    pub fn note(&mut self, body: &[u8]) {
        if let Some((name, value)) = pair(body) {
            self.set(name, value);
        }
    }

    pub fn is_same(&self, other: &Self) -> bool {
        self.0.fingerprint == other.0.fingerprint
    }

    /// The names and values in which these differ from `before`.
    pub fn changes_since<'a>(&'a self, before: &'a Self) -> impl Iterator<Item = (&'a [u8], &'a [u8])> {
        self.iter().filter(|(name, value)| before.get(name) != Some(value))
    }

    fn iter(&self) -> impl Iterator<Item = (&[u8], &[u8])> {
        frames(self.frames()).filter_map(|frame| pair(frame.body()))
    }
}

fn pair(body: &[u8]) -> Option<(&[u8], &[u8])> {
    let mut body = Reader(body);
    Some((body.string()?, body.string()?))
}
