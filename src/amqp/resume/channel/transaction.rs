//! A transaction on a broker channel that cannot have one, because riprap has turned confirms on there.
//!
//! Reopening the channel would requeue its deliveries and cancel its consumers. So riprap holds the transaction, and
//! commits its publishes on a borrowed channel. It then sends the acks and rejects, which only the channel of their
//! deliveries can carry.
//!
//! A direct reply-to request is valid only on its caller's own channel. The broker takes or refuses a single publish as
//! a whole, so a transaction of one publish can be committed there. One of several cannot, and is refused.

use std::mem;

use super::confirms::Confirms;
use crate::amqp::resume::Publish;
use crate::amqp::resume::command::Request;
use crate::amqp::resume::numbers::Borrower;
use crate::amqp::resume::state::ConnectionState;
use crate::amqp::wire::{Method, frame};

/// A transaction up to this size is held even past `max_memory`.
const SMALL: usize = 1 << 20;
/// It changes nothing, and its reply shows that the broker has read the settlements.
const BARRIER: Method<'_> = Method::ConfirmSelect { no_wait: false };

#[derive(Default)]
pub struct HeldTransaction {
    publishes: Vec<Publish>,
    /// With the broker's delivery tags.
    settlements: Vec<Request>,
    bytes: usize,
    state: CommitState,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum CommitState {
    #[default]
    Open,
    /// The publishes are being committed on this borrowed channel.
    Committing(u16),
    /// The only publish went on the client's own channel.
    Confirming,
    Settling,
}

/// Why the broker could keep some of a transaction's publishes and refuse another.
#[derive(Debug, thiserror::Error)]
pub enum NotAtomic {
    #[error(
        "a direct reply-to request must be its transaction's only publish, unless tx.select comes before the \
         channel's first publish"
    )]
    ReplyTo,
    #[error("every channel number is in use; close a channel, or send tx.select before the channel's first publish")]
    NoChannel,
}

impl HeldTransaction {
    pub fn hold_publish(&mut self, publish: Publish) {
        self.bytes += publish.size();
        self.publishes.push(publish);
    }

    pub fn hold_settlement(&mut self, settlement: Request) {
        self.bytes += settlement.method.size();
        self.settlements.push(settlement);
    }

    pub fn is_too_large(&self, conn: &ConnectionState) -> bool {
        self.bytes > SMALL && conn.shared.memory.is_over_limit()
    }

    /// The broker requeues their messages, since it has not seen them.
    pub fn forget_settlements(&mut self) {
        self.settlements.clear();
    }

    pub fn roll_back(&mut self) {
        *self = Self::default();
    }

    /// Starts the commit, and returns whether it is complete.
    pub fn commit(
        &mut self,
        channel: u16,
        confirms: &mut Confirms,
        conn: &mut ConnectionState,
    ) -> Result<bool, NotAtomic> {
        let publishes = mem::take(&mut self.publishes);
        self.bytes = 0;
        if publishes.is_empty() {
            return Ok(self.settle(channel, conn));
        }
        let borrowed = if publishes.iter().any(Publish::uses_direct_reply_to) {
            Err(NotAtomic::ReplyTo)
        } else {
            conn.numbers.borrow(Borrower::Commit(channel), conn.handshake.channel_max).ok_or(NotAtomic::NoChannel)
        };
        let out = &mut conn.to_broker;
        let borrowed = match borrowed {
            Ok(borrowed) => borrowed,
            Err(cause) => {
                let [only] = <[_; 1]>::try_from(publishes).map_err(|_| cause)?;
                confirms.send(only, channel, out);
                self.state = CommitState::Confirming;
                return Ok(false);
            }
        };
        Method::CHANNEL_OPEN.write(borrowed, out);
        Method::TxSelect.write(borrowed, out);
        for frame in publishes.iter().flat_map(Publish::frames) {
            frame::write(out, frame.kind, borrowed, frame.payload);
        }
        Method::TxCommit.write(borrowed, out);
        self.state = CommitState::Committing(borrowed);
        Ok(false)
    }

    pub fn is_committing_on(&self, borrowed: u16) -> bool {
        self.state == CommitState::Committing(borrowed)
    }

    pub fn is_confirming(&self) -> bool {
        self.state == CommitState::Confirming
    }

    /// The broker has the publishes. Returns whether the commit is complete.
    pub fn settle(&mut self, channel: u16, conn: &mut ConnectionState) -> bool {
        if self.settlements.is_empty() {
            self.state = CommitState::Open;
            return true;
        }
        self.settlements.drain(..).for_each(|it| it.method.get().write(channel, &mut conn.to_broker));
        BARRIER.write(channel, &mut conn.to_broker);
        self.state = CommitState::Settling;
        false
    }

    /// Returns whether `reply` completes the commit.
    pub fn on_reply(&mut self, reply: Method<'_>) -> bool {
        let is_complete = self.state == CommitState::Settling && reply.is_reply_to(BARRIER);
        if is_complete {
            self.state = CommitState::Open;
        }
        is_complete
    }
}
