//! The channels that one connection listens to, who gets each, and the batches of commands that change them.

use std::collections::{BTreeSet, HashMap, VecDeque};

use super::{Channel, SubscriberId};
use crate::net::Buffer;
use crate::postgres::sql::identifier;
use crate::postgres::wire::{Notice, SqlState, frontend};

/// A request on the listening connection, which one ReadyForQuery answers.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Command {
    Listen(Channel),
    Unlisten(Channel),
    /// The server sends every notification that has been committed before it answers.
    RoundTrip,
}

#[derive(Default)]
pub(super) struct Channels {
    /// Has a key for each channel that the server listens to once the batch is answered.
    members: HashMap<Channel, BTreeSet<SubscriberId>>,
    /// Channels that may have no member. They are checked when the next batch begins.
    maybe_unused: BTreeSet<Channel>,
    unanswered: VecDeque<Command>,
    /// The channels that the latest batch failed to listen to.
    refused: HashMap<Channel, Notice>,
}

impl Command {
    /// The connection must pass bytes without converting them.
    pub fn write(&self, out: &mut Buffer) {
        let (verb, channel) = match self {
            Self::Listen(channel) => ("LISTEN", channel),
            Self::Unlisten(channel) => ("UNLISTEN", channel),
            Self::RoundTrip => return out.push(frontend::SYNC),
        };
        frontend::query(out, &[verb.as_bytes(), b" ", &identifier(channel)].concat());
    }
}

impl Channels {
    pub fn is_empty(&self) -> bool {
        self.members.is_empty()
    }

    pub fn members(&self, channel: &[u8]) -> impl Iterator<Item = SubscriberId> {
        self.members.get(channel).into_iter().flatten().copied()
    }

    /// The latest batch must have wanted the channel, and not have been refused it.
    pub fn join(&mut self, channel: &Channel, id: SubscriberId) {
        if let Some(members) = self.members.get_mut(channel) {
            members.insert(id);
        }
    }

    pub fn leave(&mut self, channel: &Channel, id: SubscriberId) {
        if self.members.get_mut(channel).is_some_and(|members| members.remove(&id) && members.is_empty()) {
            self.maybe_unused.insert(channel.clone());
        }
    }

    pub fn awaits_answer(&self) -> bool {
        !self.unanswered.is_empty()
    }

    /// The commands that make the server listen to `wanted` and to the channels with members, and to no other.
    /// Each channel has a command to itself, so that one bad name fails no other.
    pub fn begin_batch(&mut self, wanted: BTreeSet<Channel>, needs_round_trip: bool, max: usize) -> Vec<Command> {
        let mut batch = Vec::new();
        self.refused = HashMap::new();
        for channel in self.maybe_unused.difference(&wanted) {
            if self.members.get(channel).is_some_and(BTreeSet::is_empty) {
                self.members.remove(channel);
                batch.push(Command::Unlisten(channel.clone()));
            }
        }
        for channel in &wanted {
            if self.members.contains_key(channel) {
                continue;
            }
            if self.members.len() < max {
                self.members.insert(channel.clone(), BTreeSet::new());
                batch.push(Command::Listen(channel.clone()));
            } else {
                let message = format!("riprap listens to at most {max} channels for one user and database");
                self.refused.insert(channel.clone(), Notice::error(SqlState::LIMIT_EXCEEDED, message));
            }
        }
        // Their clients may be gone by the time of the answer.
        self.maybe_unused = wanted;
        batch.extend(needs_round_trip.then_some(Command::RoundTrip));
        self.unanswered = batch.iter().cloned().collect();
        batch
    }

    /// Takes the answer to the oldest command, and says whether that has ended the batch. After a failed `UNLISTEN` the
    /// channel's notifications still come, and are dropped.
    pub fn answered(&mut self, error: Option<Notice>) -> bool {
        let Some(command) = self.unanswered.pop_front() else { return false };
        if let (Command::Listen(channel), Some(error)) = (command, error) {
            self.members.remove(&channel);
            self.refused.insert(channel, error);
        }
        self.unanswered.is_empty()
    }

    pub fn refusal(&self, channel: &Channel) -> Option<&Notice> {
        self.refused.get(channel)
    }
}
