//! The relay's part in finding a message that kills its consumer. A crash ends all of a client's channels, so this
//! looks at them together.

use super::Relay;
use super::channel::Channel;
use super::isolation::{Holdings, Trial};

impl Relay {
    /// The client has gone without a close.
    pub(super) fn client_crashed(&mut self) {
        Channel::record_crash(self.channels.values(), &self.cx);
        self.channels.values_mut().for_each(Channel::interrupt);
    }

    #[inline]
    pub(super) fn advance_isolation(&mut self) {
        if self.cx.isolation.is_active() {
            let held_back = self.cx.isolation.holds_back();
            while self.deliver_suspect().is_some() {}
            if held_back && !self.cx.isolation.holds_back() {
                self.channels.values_mut().for_each(Channel::review_consumers);
                self.dirty.extend(self.channels.keys());
            }
        }
    }

    /// Delivers the suspect that has been blamed least, if it is time to.
    fn deliver_suspect(&mut self) -> Option<()> {
        let (channels, cx) = (&mut self.channels, &mut self.cx);
        let next = channels.values().filter_map(|channel| Some((channel.next_suspect(cx)?, channel.number()))).min();
        let is_held = |trial: Trial| channels.get(&trial.channel).is_some_and(|channel| channel.holds(trial.tag));
        let holdings = Holdings {
            holds_any: channels.values().any(Channel::holds_any),
            holds_trial: cx.isolation.trial().is_some_and(is_held),
            has_suspects: channels.values().any(Channel::has_suspects),
            can_deliver: next.is_some(),
        };
        let is_due = cx.isolation.advance(&holdings, cx.now);
        let ((_, tag), number) = next.filter(|_| is_due)?;
        let trial = channels.get_mut(&number)?.deliver_suspect(tag, cx)?;
        cx.isolation.delivered(trial, cx.now);
        self.dirty.push(number);
        Some(())
    }
}
