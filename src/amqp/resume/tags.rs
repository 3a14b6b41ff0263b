//! Delivery tags. Each broker channel counts from 1, and the relay sees one count that never starts again.

#[derive(Default)]
pub(super) struct Tags {
    latest: u64,
    /// Up to this tag, deliveries came on an earlier broker channel.
    void: u64,
    /// Up to this tag, that channel was transactional.
    void_in_transaction: u64,
}

/// What the relay's tag stands for.
pub(super) enum Meaning {
    Live(u64),
    Void,
    /// A commit could not be true to settling this.
    VoidInTransaction,
}

impl Tags {
    #[inline]
    pub fn issue(&mut self, brokers: u64) -> u64 {
        self.latest = brokers.saturating_add(self.void);
        self.latest
    }

    #[inline]
    pub fn meaning(&self, tag: u64) -> Meaning {
        match tag {
            // It was never issued, and the broker is to say so.
            _ if tag > self.latest => Meaning::Live(tag),
            _ if tag > self.void => Meaning::Live(tag - self.void),
            _ if tag > self.void_in_transaction => Meaning::Void,
            _ => Meaning::VoidInTransaction,
        }
    }

    pub fn void_all(&mut self, is_transactional: bool) {
        self.void = self.latest;
        if is_transactional {
            self.void_in_transaction = self.latest;
        }
    }
}
