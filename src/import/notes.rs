//! What the operator must know before running the imported settings.

use std::collections::BTreeSet;
use std::fmt::{self, Display};

use super::entry::{Entry, Place};

#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub struct Note {
    kind: Kind,
    place: Option<Place>,
    text: String,
}

/// In the order in which they are printed, which leaves the most urgent on the screen.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Kind {
    Dropped,
    Changed,
    NewBound,
    ToDo,
}

#[derive(Default)]
pub(super) struct Notes(BTreeSet<Note>);

impl Notes {
    pub fn dropped(&mut self, entry: &Entry, why: impl Display) {
        self.dropped_at(entry.place(), format!("{}: {why}", entry.key()));
    }

    pub fn dropped_at(&mut self, place: &Place, text: impl Display) {
        self.add(Kind::Dropped, Some(place), text);
    }

    pub fn changed(&mut self, entry: &Entry, how: impl Display) {
        self.changed_or_default(entry.key(), Some(entry), how);
    }

    /// For a key whose meaning changes whether it is written or left at PgBouncer's default.
    pub fn changed_or_default(&mut self, key: &str, entry: Option<&Entry>, how: impl Display) {
        self.add(Kind::Changed, entry.map(Entry::place), format!("{key}: {how}"));
    }

    pub fn new_bound(&mut self, text: impl Display) {
        self.add(Kind::NewBound, None, text);
    }

    pub fn needs_action(&mut self, entry: &Entry, what: impl Display) {
        self.add(Kind::ToDo, Some(entry.place()), format!("{}: {what}", entry.key()));
    }

    fn add(&mut self, kind: Kind, place: Option<&Place>, text: impl Display) {
        self.0.insert(Note { kind, place: place.cloned(), text: text.to_string() });
    }

    pub fn into_sorted(self) -> Vec<Note> {
        self.0.into_iter().collect()
    }
}

impl Display for Note {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self.kind {
            Kind::Dropped => "dropped: ",
            Kind::Changed => "changed: ",
            Kind::NewBound => "new bound: ",
            Kind::ToDo => "to do: ",
        })?;
        f.write_str(&self.text)?;
        self.place.iter().try_for_each(|place| write!(f, " ({place})"))
    }
}
