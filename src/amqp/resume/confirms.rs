//! Publisher confirms. The client numbers a channel's publishes once, and each broker channel does so afresh.

use std::collections::VecDeque;
use std::mem;

use super::Publication;

/// What one broker channel has been sent.
#[derive(Default)]
pub(super) struct Confirms {
    pub is_selected: bool,
    /// Up to this number of the broker's, every publish is confirmed.
    settled: u64,
    /// Each later one, until it is confirmed. The first never is.
    later: VecDeque<Option<Publication>>,
}

impl Confirms {
    pub fn is_empty(&self) -> bool {
        self.later.is_empty()
    }

    pub fn unconfirmed(&self) -> impl Iterator<Item = &Publication> {
        self.later.iter().flatten()
    }

    #[inline]
    pub fn sent(&mut self, publication: Publication) {
        self.later.push_back(Some(publication));
    }

    /// The number under which to pass on an ack or a nack, unless it tells the client nothing new.
    /// Both numberings are in the same order, so `multiple` covers the same messages in each.
    pub fn confirmed(&mut self, number: u64, multiple: bool) -> Option<u64> {
        let index = usize::try_from(number.checked_sub(self.settled + 1)?).ok().filter(|&it| it < self.later.len())?;
        let covered = self.later.range_mut(if multiple { 0 } else { index }..=index);
        let theirs = covered.filter_map(|publication| publication.take()?.number).max();
        while self.later.pop_front_if(|publication| publication.is_none()).is_some() {
            self.settled += 1;
        }
        theirs
    }

    /// Starts again for another broker channel, and gives what this one has not confirmed.
    pub fn restart(&mut self) -> impl DoubleEndedIterator<Item = Publication> + use<> {
        mem::take(self).later.into_iter().flatten()
    }
}
