//! The keys of `[pgbouncer]`, or of one connection string. Each is taken once, so what is left has been dropped.

use super::entry::{Entry, Error};

#[derive(Clone, Default)]
pub(super) struct Parameters(Vec<Entry>);

impl Parameters {
    /// A key's last value counts.
    pub fn set(&mut self, entry: Entry) {
        self.0.retain(|earlier| earlier.key() != entry.key());
        self.0.push(entry);
    }

    pub fn iter(&self) -> impl Iterator<Item = &Entry> {
        self.0.iter()
    }

    pub fn get(&self, key: &str) -> Option<&Entry> {
        self.0.iter().find(|entry| entry.key() == key)
    }

    pub fn take(&mut self, key: &str) -> Option<Entry> {
        self.0.extract_if(.., |entry| entry.key() == key).next()
    }

    /// An empty value is none.
    pub fn take_text(&mut self, key: &str) -> Option<Entry> {
        self.take(key).filter(|entry| !entry.text().is_empty())
    }

    pub fn read<T>(&mut self, key: &str, read: impl Fn(&Entry) -> Result<T, Error>) -> Result<Option<T>, Error> {
        self.take(key).as_ref().map(read).transpose()
    }
}
