//! What a copy of a message carries about its crashes, so that whichever replica gets it next can count on from there.

use crate::amqp::wire::{Table, TableBuf, Value};

/// Plain data.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct CrashCount {
    /// The [`Digest::check`](super::Digest::check) of the message that it is about. Headers get copied to others.
    pub check: u32,
    pub crashes: u32,
    /// How many of those were blamed on the message.
    pub blamed: u32,
    /// How many came while the client held nothing else.
    pub alone: u32,
    /// Its consumer is known to work.
    pub has_proof: bool,
    /// A message of its queue has been parked without proof.
    pub has_unproven_parking: bool,
}

impl CrashCount {
    /// A field that is missing or invalid counts as nothing.
    pub fn read(table: Table<'_>) -> Self {
        let count = |name| table.get(name).and_then(Value::as_integer).and_then(|it| it.try_into().ok()).unwrap_or(0);
        Self {
            check: count("check"),
            crashes: count("count"),
            blamed: count("blamed"),
            alone: count("alone"),
            has_proof: count("proof") > 0,
            has_unproven_parking: count("parked") > 0,
        }
    }

    pub fn to_table(self) -> TableBuf {
        let mut table = TableBuf::default();
        table.push_count("check", self.check);
        table.push_count("count", self.crashes);
        table.push_count("blamed", self.blamed);
        table.push_count("alone", self.alone);
        table.push_count("proof", self.has_proof.into());
        table.push_count("parked", self.has_unproven_parking.into());
        table
    }
}
