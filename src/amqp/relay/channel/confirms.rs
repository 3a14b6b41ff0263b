//! Publisher confirms. The client and the broker each number a channel's publishes for themselves.

use std::collections::VecDeque;

#[derive(Default)]
pub(super) struct Confirms {
    /// The client's number for its latest publish, once it has selected confirms.
    latest: Option<u64>,
    /// Up to this number of the broker's, every publish is confirmed.
    settled: u64,
    /// The client's number for each later one, until it is confirmed.
    unconfirmed: VecDeque<Option<u64>>,
}

impl Confirms {
    pub fn select(&mut self) {
        self.latest.get_or_insert(0);
    }

    #[inline]
    pub fn published(&mut self) {
        if let Some(latest) = &mut self.latest {
            *latest += 1;
            self.unconfirmed.push_back(Some(*latest));
        }
    }

    /// The number under which to pass on an ack or a nack, unless it tells the client nothing new.
    pub fn confirmed(&mut self, number: u64, multiple: bool) -> Option<u64> {
        let index = usize::try_from(number.checked_sub(self.settled + 1)?).ok()?;
        let exact = self.unconfirmed.get_mut(index)?.take();
        let earlier = self.unconfirmed.range_mut(..if multiple { index } else { 0 });
        let theirs = exact.max(earlier.filter_map(Option::take).max());
        while self.unconfirmed.front() == Some(&None) {
            self.unconfirmed.pop_front();
            self.settled += 1;
        }
        theirs
    }
}
