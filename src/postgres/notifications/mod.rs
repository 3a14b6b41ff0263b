//! Fans the notifications that one server connection receives out to a pool's listeners.
//!
//! Each listening session has a [`Subscription`]. The task that owns the connection has the [`Feed`]. Neither does I/O.

mod backlogs;
mod channels;
mod senders;
mod state;
#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::task::Waker;
use std::time::{Duration, Instant};

pub use channels::Command;
use parking_lot::Mutex;
use state::State;

use super::memory::Share;
use super::signal::Fault;
use super::wire::{Notice, Reader};

/// What a pool's listeners share with the task that owns the listening connection.
#[derive(Default)]
pub struct Hub(Mutex<State>);

/// One client's channels and backlog. Dropping it stops the listening.
pub struct Subscription {
    hub: Arc<Hub>,
    id: SubscriberId,
}

/// Says that a server process is running a client's transaction, which may notify. Drop it once the transaction is over,
/// and before the server connection is released.
pub struct Sender {
    hub: Arc<Hub>,
    server_pid: i32,
    client_pid: i32,
}

/// The listening connection's side of a hub. A hub has one at a time.
pub struct Feed(Arc<Hub>);

#[derive(Debug, PartialEq, Eq)]
pub struct Notification {
    /// The process id of the client's login if it had a [`Sender`], and otherwise the server's.
    pub pid: i32,
    pub channel: Box<[u8]>,
    pub payload: Box<[u8]>,
}

/// A small number, which is used again after its subscription has been dropped.
type SubscriberId = usize;
/// A channel's name, in the server's encoding.
type Channel = Arc<[u8]>;

#[derive(Clone, Copy)]
struct Limits {
    client_channels: usize,
    /// The server searches a list of them for each notification.
    total_channels: usize,
    client_bytes: usize,
    total_bytes: usize,
    /// While a backlog is full, the server is not read. Its client must then take `min_progress` bytes in each
    /// `max_stall`, which bounds how much it can slow the others down.
    min_progress: usize,
    max_stall: Duration,
}

impl Default for Limits {
    fn default() -> Self {
        const MIB: usize = 1024 * 1024;
        Self {
            client_channels: 10_000,
            total_channels: 100_000,
            client_bytes: 64 * MIB,
            total_bytes: 128 * MIB,
            min_progress: 2 * MIB,
            max_stall: Duration::from_secs(2),
        }
    }
}

impl Notification {
    /// Reads the body of a NotificationResponse.
    pub fn parse(body: &[u8]) -> Option<Self> {
        let mut body = Reader(body);
        Some(Self { pid: body.i32()?, channel: body.string()?.into(), payload: body.string()?.into() })
    }
}

impl Hub {
    /// `waker` is woken when a wait ends, when an empty backlog gets a notification, and on a gap.
    pub fn subscribe(self: &Arc<Self>, waker: Waker) -> Subscription {
        Subscription { hub: self.clone(), id: self.0.lock().subscribe(waker) }
    }

    /// `waker` is woken when the sender becomes ready, unless it is ready at once.
    pub fn sender(self: &Arc<Self>, server_pid: i32, client_pid: i32, waker: &Waker) -> Sender {
        self.0.lock().begin_sending(server_pid, client_pid, waker);
        Sender { hub: self.clone(), server_pid, client_pid }
    }

    /// `None` while there is a feed already.
    pub fn feed(self: &Arc<Self>) -> Option<Feed> {
        self.0.lock().open_feed().then(|| Feed(self.clone()))
    }
}

impl Subscription {
    /// Has its backlog count toward the memory budget, as this client's.
    pub fn count_as(&mut self, share: Share) {
        self.hub.0.lock().count_as(self.id, share);
    }

    /// Asks for this channel's notifications. Those committed before this call never arrive, and those committed after
    /// [`Self::poll_settled`] has succeeded always do. Adding a channel twice is the same as adding it once.
    pub fn add(&mut self, channel: &[u8]) {
        self.hub.0.lock().add(self.id, channel);
    }

    /// Stops collecting a channel, and drops what has been collected from it.
    pub fn remove(&mut self, channel: &[u8]) {
        self.hub.0.lock().remove(self.id, channel);
    }

    pub fn remove_all(&mut self) {
        self.hub.0.lock().remove_all(self.id);
    }

    /// Asks for a round trip that begins after this call, which collects every notification committed before it.
    pub fn flush(&mut self) {
        self.hub.0.lock().flush(self.id);
    }

    /// `None` while an [`Self::add`] or a [`Self::flush`] is outstanding. An error is given once, and undoes every add
    /// since the previous result. A gap fails an add, and ends a flush without an error.
    pub fn poll_settled(&mut self) -> Option<Result<(), Fault>> {
        self.hub.0.lock().poll_settled(self.id)
    }

    /// How many notifications are in the backlog.
    pub fn backlog(&self) -> usize {
        self.hub.0.lock().backlog(self.id)
    }

    /// The oldest notification in the backlog.
    pub fn pop(&mut self) -> Option<Arc<Notification>> {
        self.hub.0.lock().pop(self.id)
    }

    /// Why a notification on one of its channels may have been missed, if that has happened. Whatever is left in the
    /// backlog came before the gap.
    pub fn gap(&self) -> Option<String> {
        self.hub.0.lock().gap(self.id)
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        self.hub.0.lock().unsubscribe(self.id);
    }
}

impl Sender {
    /// Whether the client may go on. Until then, the notifications of the process's previous client may be on their way.
    pub fn is_ready(&self) -> bool {
        self.hub.0.lock().may_send(self.server_pid)
    }
}

impl Drop for Sender {
    fn drop(&mut self) {
        self.hub.0.lock().end_sending(self.server_pid, self.client_pid);
    }
}

impl Feed {
    /// `waker` is woken when there is a batch to send, when the server may be read again, and when the hub falls unused.
    pub fn set_waker(&self, waker: Waker) {
        self.0.0.lock().set_feed_waker(waker);
    }

    /// Whether any client listens to a channel, or waits to.
    pub fn is_used(&self) -> bool {
        self.0.0.lock().is_used()
    }

    /// Gives the feed back if the hub is used. The two are one step, so that no add is left without a feed.
    pub fn close_if_unused(self) -> Option<Self> {
        let is_closed = self.0.0.lock().close_feed_if_unused();
        (!is_closed).then_some(self)
    }

    /// The commands to send now, each as a request of its own. There are none while earlier ones are unanswered.
    pub fn next_batch(&self, wants_heartbeat: bool) -> Vec<Command> {
        self.0.0.lock().next_batch(wants_heartbeat)
    }

    /// Whether a command is unanswered.
    pub fn awaits_answer(&self) -> bool {
        self.0.0.lock().awaits_answer()
    }

    /// Takes the server's answer to the oldest unanswered command.
    pub fn answered(&self, error: Option<Notice>) {
        self.0.0.lock().answered(error);
    }

    /// Call this only while [`Self::stalled_until`] gives `None`.
    pub fn notified(&self, notification: Notification, now: Instant) {
        self.0.0.lock().notified(notification, now);
    }

    /// While a backlog is full, when to ask again. Clients that have read too little by `now` get a gap.
    pub fn stalled_until(&self, now: Instant) -> Option<Instant> {
        self.0.0.lock().stalled_until(now)
    }

    /// The connection is gone. Clients with a settled channel get a gap, and other adds wait for the next connection.
    pub fn disconnected(&self, why: &str) {
        self.0.0.lock().disconnected(why);
    }

    /// While there is no connection, fails the adds that `refusal` has an error for. It is given the time at which the
    /// wait began, which is the `now` of the first call that saw it.
    pub fn refuse(&self, now: Instant, refusal: impl Fn(Instant) -> Option<Fault>) {
        self.0.0.lock().refuse(now, refusal);
    }
}
