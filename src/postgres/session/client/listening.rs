//! The channels to which a client listens through its pool's shared connection.
//!
//! `LISTEN` and `UNLISTEN` still run on the client's server connection, so the server decides which of them commit.
//! An `UNLISTEN` leaves no trace there, so riprap follows it with a `LISTEN` to a marker. After the transaction riprap
//! reads the connection's channels, and takes them off it again.

use std::collections::{BTreeMap, BTreeSet};

use super::{ClientWriter, Obstacle};
use crate::postgres::notifications::{Notification, Subscription};
use crate::postgres::session::state::{SessionState, identifier};
use crate::postgres::wire::text;

/// The memory for one channel, here and in the hub.
const CHANNEL_SIZE: usize = 512;

pub struct Listening {
    subscription: Subscription,
    channels: BTreeMap<Box<[u8]>, Channel>,
    /// How many of the channels are not committed.
    uncommitted: usize,
    /// The marker for each channel that the transaction has tried to leave. `None` is `*`.
    markers: BTreeMap<Option<Box<[u8]>>, String>,
    /// The server connection has been made to listen to all the channels, for code that lists or leaves them.
    is_mirrored: bool,
    /// Statements have been sent since the uncommitted channels were added.
    has_sent: bool,
    wait: Option<Wait>,
    gap: Option<String>,
}

#[derive(Clone, Copy, PartialEq)]
enum Channel {
    Adding,
    Added,
    /// A commit has been sent since its `LISTEN`, and no state sync has told the outcome.
    Committing,
    Committed,
}

#[derive(Clone, Copy, PartialEq)]
enum Wait {
    Add,
    Flush,
}

impl Listening {
    pub fn new(state: &mut SessionState) -> Box<Self> {
        let mut subscription = state.config.notifications.subscribe(state.login.waker.clone());
        subscription.count_as(state.login.memory.share(&state.login.waker));
        let (channels, uncommitted, markers, is_mirrored, has_sent, wait, gap) = Default::default();
        Box::new(Self { subscription, channels, uncommitted, markers, is_mirrored, has_sent, wait, gap })
    }

    pub fn size(&self) -> usize {
        (self.channels.len() + self.markers.len()) * CHANNEL_SIZE
    }

    pub fn has(&self, channel: &[u8]) -> bool {
        self.channels.contains_key(channel)
    }

    /// Whether a notification on the client's own server connection is a copy of a shared one, or is for a marker.
    pub fn hides(&self, channel: &[u8]) -> bool {
        self.has(channel) || self.markers.values().any(|marker| marker.as_bytes() == channel)
    }

    pub fn is_empty(&self) -> bool {
        self.channels.is_empty() && self.gap.is_none()
    }

    /// Has the shared connection listen ahead of the client's `LISTEN`, and says whether the channel is new.
    pub fn add(&mut self, channel: &[u8]) -> bool {
        let is_new = !self.has(channel);
        if is_new {
            self.subscription.add(channel);
            self.channels.insert(channel.into(), Channel::Adding);
            (self.uncommitted, self.wait) = (self.uncommitted + 1, Some(Wait::Add));
        }
        is_new
    }

    pub fn poll_added(&mut self) -> Result<(), Obstacle> {
        if self.wait != Some(Wait::Add) {
            return Ok(());
        }
        let outcome = self.subscription.poll_settled().ok_or(Obstacle::Wait)?;
        self.wait = None;
        match outcome {
            Ok(()) => {
                self.channels.values_mut().filter(|it| **it == Channel::Adding).for_each(|it| *it = Channel::Added)
            }
            Err(_) => self.retain(|_, channel| channel != Channel::Adding),
        }
        Ok(outcome?)
    }

    /// The statement that must follow an `UNLISTEN` of `channel`, if any.
    pub fn marker_sql(&mut self, channel: Option<Box<[u8]>>) -> Option<String> {
        let is_shared = !self.is_mirrored() && channel.as_ref().is_none_or(|channel| self.has(channel));
        let count = self.markers.len();
        let marker =
            is_shared.then(|| self.markers.entry(channel).or_insert_with(|| format!("riprap_unlisten_{count}")));
        Some(format!("LISTEN {}", marker?))
    }

    pub fn is_mirrored(&self) -> bool {
        self.is_mirrored || self.channels.len() == self.uncommitted
    }

    /// The query that makes the server connection listen to the committed channels.
    pub fn mirror(&mut self) -> String {
        self.is_mirrored = true;
        let committed = self.channels.iter().filter(|(_, channel)| **channel == Channel::Committed);
        committed.map(|(name, _)| format!("LISTEN {};", identifier(&text(name)))).collect()
    }

    /// Comes last before a statement. A `LISTEN` takes effect at commit, so before that its channel starts afresh.
    pub fn poll_before(&mut self, commits: bool) -> Result<(), Obstacle> {
        if commits && std::mem::take(&mut self.has_sent) {
            for (name, channel) in self.channels.iter_mut().filter(|(_, channel)| **channel == Channel::Added) {
                self.subscription.remove(name);
                self.subscription.add(name);
                (*channel, self.wait) = (Channel::Adding, Some(Wait::Add));
            }
        }
        self.poll_added()?;
        self.has_sent = self.uncommitted > 0;
        // A later commit, before the state sync, must not drop what these have collected by then.
        self.channels
            .values_mut()
            .filter(|it| commits && **it == Channel::Added)
            .for_each(|it| *it = Channel::Committing);
        Ok(())
    }

    /// Collects the notifications that a direct connection would send before a transaction's ReadyForQuery, and says
    /// whether that is done. A flush that fails shows as a gap.
    pub fn poll_flush(&mut self) -> bool {
        if self.wait.replace(Wait::Flush) != Some(Wait::Flush) {
            self.subscription.flush();
        }
        self.subscription.poll_settled().inspect(|_| self.wait = None).is_some()
    }

    /// Takes in the channels that the server connection has after a transaction. Gives the query that takes
    /// riprap's among them off it, and leaves the client's own in `found`.
    pub fn synced(&mut self, found: &mut BTreeSet<Box<[u8]>>) -> String {
        let (markers, is_mirrored) = (std::mem::take(&mut self.markers), std::mem::take(&mut self.is_mirrored));
        let has_left = |channel| markers.get(&channel).is_some_and(|marker: &String| found.contains(marker.as_bytes()));
        let has_left_all = is_mirrored || has_left(None);
        self.retain(|name, channel| {
            found.contains(name) || (channel == Channel::Committed && !has_left_all && !has_left(Some(name.into())))
        });
        self.channels.values_mut().for_each(|channel| *channel = Channel::Committed);
        (self.uncommitted, self.has_sent) = (0, false);
        self.wait.take_if(|wait| *wait == Wait::Add);
        let markers: BTreeSet<_> = markers.values().map(String::as_bytes).collect();
        let shared = found.extract_if(.., |name| self.has(name) || markers.contains(&**name));
        shared.map(|name| format!("UNLISTEN {};", identifier(&text(&name)))).collect()
    }

    /// Undoes what statements began that were never sent, or whose connection is lost.
    pub fn roll_back(&mut self) {
        if self.uncommitted > 0 {
            self.retain(|_, channel| channel == Channel::Committed);
        }
        (self.markers, self.is_mirrored, self.has_sent, self.wait) = Default::default();
    }

    fn retain(&mut self, keeps: impl Fn(&[u8], Channel) -> bool) {
        for (name, channel) in self.channels.extract_if(.., |name, channel| !keeps(name, *channel)) {
            self.subscription.remove(&name);
            self.uncommitted -= usize::from(channel != Channel::Committed);
        }
    }

    /// Writes notifications to a client between transactions, until it has `most` bytes to read.
    /// Fails if it may have missed one.
    pub fn deliver(&mut self, writer: &mut ClientWriter, state: &SessionState, most: usize) -> Result<(), String> {
        while let Some(notification) =
            (self.uncommitted == 0 && writer.backlog() < most).then(|| self.subscription.pop()).flatten()
        {
            let Notification { pid, channel, payload } = &*notification;
            if (channel.is_ascii() && payload.is_ascii()) || state.reported.is_unconverted() {
                writer.notification(*pid, channel, payload);
            } else {
                self.gap = Some("the client changed its client_encoding while it listened".into());
                self.retain(|_, _| false);
            }
        }
        self.gap.clone().or_else(|| self.subscription.gap()).map_or(Ok(()), Err)
    }
}
