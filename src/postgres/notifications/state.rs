//! A hub's subscribers: their channels, what each waits for, and who has missed something.

use std::collections::{BTreeMap, BTreeSet};
use std::mem;
use std::sync::Arc;
use std::task::Waker;
use std::time::Instant;

use super::backlogs::Backlogs;
use super::channels::{Channels, Command};
use super::senders::Senders;
use super::{Channel, Limits, Notification, SubscriberId};
use crate::postgres::memory::Share;
use crate::postgres::signal::{Fault, Signal};
use crate::postgres::wire::{MAX_NAME, Notice, SqlState};

#[derive(Default)]
pub(super) struct State {
    limits: Limits,
    /// By id.
    subscribers: Vec<Subscriber>,
    free_ids: Vec<SubscriberId>,
    /// The subscribers that have a channel or are adding one.
    users: BTreeSet<SubscriberId>,
    waits: BTreeMap<SubscriberId, Wait>,
    /// The number of the latest batch that has begun.
    batch: u64,
    channels: Channels,
    backlogs: Backlogs,
    senders: Senders,
    /// Set while there is a feed.
    feed: Option<Waker>,
}

struct Subscriber {
    waker: Waker,
    /// The channels that the session knows it has.
    settled: BTreeSet<Channel>,
    /// The channels added since `poll_settled` last gave a result.
    adding: BTreeSet<Channel>,
    /// Why those adds have failed.
    error: Option<Box<Fault>>,
    gap: Option<Arc<str>>,
}

/// An outstanding add or flush.
struct Wait {
    /// The batch whose end ends the wait. It is one that began after the request.
    batch: u64,
    /// Since when the wait has had no connection.
    since: Option<Instant>,
}

impl Subscriber {
    fn new(waker: Waker) -> Self {
        Self { waker, settled: BTreeSet::new(), adding: BTreeSet::new(), error: None, gap: None }
    }
}

/// The sessions' side.
impl State {
    pub fn subscribe(&mut self, waker: Waker) -> SubscriberId {
        let Some(id) = self.free_ids.pop() else {
            self.subscribers.push(Subscriber::new(waker));
            return self.subscribers.len() - 1;
        };
        self.subscribers[id] = Subscriber::new(waker);
        id
    }

    pub fn unsubscribe(&mut self, id: SubscriberId) {
        self.remove_all(id);
        self.backlogs.count_as(id, None);
        self.subscribers[id] = Subscriber::new(Waker::noop().clone());
        self.free_ids.push(id);
    }

    pub fn count_as(&mut self, id: SubscriberId, share: Share) {
        self.backlogs.count_as(id, Some(share));
    }

    pub fn add(&mut self, id: SubscriberId, channel: &[u8]) {
        let Subscriber { settled, adding, error, gap, .. } = &mut self.subscribers[id];
        if error.is_some() || settled.contains(channel) || adding.contains(channel) {
            return;
        }
        let max = self.limits.client_channels;
        let fault = if let Some(why) = gap {
            Signal::session_lost().because(why).into()
        } else if settled.len() + adding.len() >= max {
            let message = format!("riprap lets one client listen to at most {max} channels");
            Notice::error(SqlState::LIMIT_EXCEEDED, message).into()
        } else if channel.len() > MAX_NAME || channel.contains(&0) {
            // The server would cut the name short, and take it for another client's channel.
            Notice::error(SqlState::SYNTAX_ERROR, "invalid channel name").into()
        } else {
            adding.insert(channel.into());
            self.users.insert(id);
            // Even if the server listens already, older notifications may be on their way.
            return self.wait_for_next_batch(id);
        };
        self.fail_adds(id, fault);
    }

    pub fn remove(&mut self, id: SubscriberId, channel: &[u8]) {
        let Subscriber { settled, adding, .. } = &mut self.subscribers[id];
        if let Some(channel) = settled.take(channel).or_else(|| adding.take(channel)) {
            self.channels.leave(&channel, id);
        }
        self.backlogs.discard(id, |notification| *notification.channel == *channel);
        self.channels_removed(id);
    }

    pub fn remove_all(&mut self, id: SubscriberId) {
        self.backlogs.clear(id);
        self.leave_all(id);
    }

    pub fn flush(&mut self, id: SubscriberId) {
        if self.users.contains(&id) {
            self.wait_for_next_batch(id);
        }
    }

    pub fn poll_settled(&mut self, id: SubscriberId) -> Option<Result<(), Fault>> {
        if self.waits.contains_key(&id) {
            return None;
        }
        let Subscriber { settled, adding, error, .. } = &mut self.subscribers[id];
        settled.extend(mem::take(adding));
        Some(error.take().map_or(Ok(()), |fault| Err(*fault)))
    }

    pub fn backlog(&self, id: SubscriberId) -> usize {
        self.backlogs.len(id)
    }

    pub fn pop(&mut self, id: SubscriberId) -> Option<Arc<Notification>> {
        let was_full = self.backlogs.is_full();
        let notification = self.backlogs.pop(id);
        if was_full && !self.backlogs.is_full() {
            self.wake_feed();
        }
        notification
    }

    pub fn gap(&self, id: SubscriberId) -> Option<String> {
        self.subscribers[id].gap.as_deref().map(String::from)
    }

    pub fn begin_sending(&mut self, server_pid: i32, client_pid: i32, waker: &Waker) {
        self.senders.begin(server_pid, client_pid, waker);
    }

    pub fn may_send(&self, server_pid: i32) -> bool {
        !self.senders.is_waiting(server_pid)
    }

    pub fn end_sending(&mut self, server_pid: i32, client_pid: i32) {
        self.senders.end(server_pid, client_pid, (!self.channels.is_empty()).then_some(self.batch + 1));
        self.wake_feed();
    }
}

/// The feed's side.
impl State {
    pub fn open_feed(&mut self) -> bool {
        let is_new = self.feed.is_none();
        self.feed.get_or_insert_with(|| Waker::noop().clone());
        is_new
    }

    pub fn set_feed_waker(&mut self, waker: Waker) {
        self.feed = Some(waker);
    }

    pub fn is_used(&self) -> bool {
        !self.users.is_empty()
    }

    pub fn close_feed_if_unused(&mut self) -> bool {
        self.feed.take_if(|_| self.users.is_empty()).is_some()
    }

    pub fn next_batch(&mut self, wants_heartbeat: bool) -> Vec<Command> {
        if self.channels.awaits_answer() {
            return Vec::new();
        }
        self.batch += 1;
        let wanted = self.waits.keys().flat_map(|id| &self.subscribers[*id].adding).cloned().collect();
        let needs_round_trip = wants_heartbeat || !self.waits.is_empty() || self.senders.need_round_trip();
        self.channels.begin_batch(wanted, needs_round_trip, self.limits.total_channels)
    }

    pub fn awaits_answer(&self) -> bool {
        self.channels.awaits_answer()
    }

    pub fn answered(&mut self, error: Option<Notice>) {
        if !self.channels.answered(error) {
            return;
        }
        self.senders.batch_ended(self.batch);
        let ended: Vec<_> = self.waits.extract_if(.., |_, wait| wait.batch <= self.batch).collect();
        for (id, _) in ended {
            let Subscriber { adding, waker, .. } = &self.subscribers[id];
            if let Some(error) = adding.iter().find_map(|channel| self.channels.refusal(channel)) {
                self.fail_adds(id, error.clone().into());
            } else {
                adding.iter().for_each(|channel| self.channels.join(channel, id));
                waker.wake_by_ref();
            }
        }
    }

    pub fn notified(&mut self, mut notification: Notification, now: Instant) {
        notification.pid = self.senders.client_of(notification.pid).unwrap_or(notification.pid);
        let channel = notification.channel.clone();
        let wake = |id: SubscriberId| self.subscribers[id].waker.wake_by_ref();
        self.backlogs.push(self.channels.members(&channel), notification, now, wake);
    }

    pub fn stalled_until(&mut self, now: Instant) -> Option<Instant> {
        if self.backlogs.deadline()? <= now {
            let why = Arc::from("the client left too many notifications unread");
            self.backlogs.clear_overdue(now).into_iter().for_each(|id| self.record_gap(id, &why));
        }
        self.backlogs.deadline()
    }

    pub fn disconnected(&mut self, why: &str) {
        self.channels = Channels::default();
        self.senders.batch_ended(u64::MAX);
        let why = Arc::from(why);
        for id in self.users.clone() {
            if self.subscribers[id].settled.is_empty() {
                // The session has not been told that it listens, so its adds can start again.
                self.backlogs.clear(id);
                self.wait_for_next_batch(id);
            } else {
                self.record_gap(id, &why);
            }
        }
    }

    pub fn refuse(&mut self, now: Instant, refusal: impl Fn(Instant) -> Option<Fault>) {
        let waits = self.waits.iter_mut();
        let refused: Vec<_> =
            waits.filter_map(|(id, wait)| Some((*id, refusal(*wait.since.get_or_insert(now))?))).collect();
        refused.into_iter().for_each(|(id, fault)| self.fail_adds(id, fault));
    }
}

impl State {
    #[cfg(test)]
    pub fn new(limits: Limits) -> Self {
        Self { limits, backlogs: Backlogs::new(limits), ..Self::default() }
    }

    #[cfg(test)]
    pub fn backlogs(&self) -> &Backlogs {
        &self.backlogs
    }

    fn wait_for_next_batch(&mut self, id: SubscriberId) {
        let batch = self.batch + 1;
        self.waits.entry(id).or_insert(Wait { batch, since: None }).batch = batch;
        self.wake_feed();
    }

    fn fail_adds(&mut self, id: SubscriberId, fault: Fault) {
        let subscriber = &mut self.subscribers[id];
        let undone = mem::take(&mut subscriber.adding);
        subscriber.error = Some(Box::new(fault));
        subscriber.waker.wake_by_ref();
        undone.iter().for_each(|channel| self.channels.leave(channel, id));
        self.backlogs.discard(id, |notification| undone.contains(&*notification.channel));
        self.channels_removed(id);
    }

    fn record_gap(&mut self, id: SubscriberId, why: &Arc<str>) {
        if !self.subscribers[id].adding.is_empty() {
            self.fail_adds(id, Signal::session_lost().because(why).into());
        }
        self.leave_all(id);
        let subscriber = &mut self.subscribers[id];
        subscriber.gap.get_or_insert_with(|| why.clone());
        subscriber.waker.wake_by_ref();
    }

    fn leave_all(&mut self, id: SubscriberId) {
        let Subscriber { settled, adding, .. } = &mut self.subscribers[id];
        for channel in mem::take(settled).iter().chain(&mem::take(adding)) {
            self.channels.leave(channel, id);
        }
        self.channels_removed(id);
    }

    /// A subscriber without channels has nothing to wait for.
    fn channels_removed(&mut self, id: SubscriberId) {
        let Subscriber { settled, adding, waker, .. } = &self.subscribers[id];
        if settled.is_empty() && adding.is_empty() && self.users.remove(&id) && self.waits.remove(&id).is_some() {
            waker.wake_by_ref();
        }
        self.wake_feed();
    }

    fn wake_feed(&self) {
        if let Some(waker) = &self.feed {
            waker.wake_by_ref();
        }
    }
}
