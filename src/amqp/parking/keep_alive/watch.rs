//! What is known about one dead-letter queue: its length, its age, and whether it has messages to replay.

use std::mem;
use std::net::{IpAddr, Ipv4Addr};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant, SystemTime};

use parking_lot::Mutex;

use super::age::Age;
use super::status::DeadLetterStatus;
use crate::amqp::broker::{Depth, Login};
use crate::amqp::parking::replay_when_healthy::{Pass, Schedule};
use crate::amqp::parking::services::Notice;
use crate::amqp::retry::Policy;

/// Messages that another reader holds for a moment are back within this time.
const SETTLING_TIME: Duration = Duration::from_secs(3);
/// How long a queue with messages is still watched after its source's last consumer has left.
const NO_CONSUMER_WATCH: Duration = Duration::from_secs(24 * 60 * 60);

pub struct Watch {
    /// The source's.
    policy: Arc<Policy>,
    /// The address of the source's latest consumer.
    address: IpAddr,
    /// The latest length, and when it was read. `None` while the queue is missing.
    length: Option<(u32, Instant)>,
    /// The most messages seen, and since when there have been fewer.
    peak: u32,
    shorter_since: Option<Instant>,
    /// How many messages this process has parked that no look has seen yet.
    unseen: u32,
    watched_until: Instant,
    age: Arc<Mutex<Age>>,
    replays: Arc<Mutex<Schedule>>,
}

impl Watch {
    pub fn new(policy: Arc<Policy>, now: Instant) -> Self {
        Self {
            policy,
            address: Ipv4Addr::UNSPECIFIED.into(),
            length: None,
            peak: 0,
            shorter_since: None,
            unseen: 0,
            watched_until: now + NO_CONSUMER_WATCH,
            age: Arc::default(),
            replays: Arc::new(Mutex::new(Schedule::new(now))),
        }
    }

    pub fn consumed(&mut self, policy: &Arc<Policy>, address: IpAddr) {
        (self.policy, self.address) = (policy.clone(), address);
    }

    pub fn parked(&mut self, notice: &Notice) {
        self.unseen = self.unseen.saturating_add(notice.count);
        self.age.lock().parked(notice.count, &notice.causes, SystemTime::now());
        if notice.has_patient {
            self.replays.lock().add_work();
        }
    }

    pub fn source(&self) -> &[u8] {
        &self.policy.queue
    }

    /// The source's policy, if the dead-letter queue exists.
    pub fn policy_if_found(&self) -> Option<&Arc<Policy>> {
        self.length.map(|_| &self.policy)
    }

    pub fn age(&self) -> &Arc<Mutex<Age>> {
        &self.age
    }

    pub fn has_consumer(&mut self, now: Instant) {
        self.watched_until = now + NO_CONSUMER_WATCH;
    }

    /// Whether it is worth watching though its source has no consumer.
    pub fn has_messages(&self, now: Instant) -> bool {
        (self.peak > 0 || self.unseen > 0) && now < self.watched_until
    }

    pub fn is_shrinking(&self) -> bool {
        self.shorter_since.is_some()
    }

    /// Records a passive declare. Says whether messages have been missing for so long that they may be gone.
    pub fn found(&mut self, depth: Depth, now: Instant) -> bool {
        self.length = Some((depth.ready, now));
        if depth.ready > self.peak.saturating_add(mem::take(&mut self.unseen)) {
            self.replays.lock().add_work();
        }
        if depth.ready >= self.peak {
            (self.peak, self.shorter_since) = (depth.ready, None);
            self.age.lock().found(depth.ready, now);
            return false;
        } else if depth == Depth::default() {
            *self.age.lock() = Age::default();
        }
        now >= *self.shorter_since.get_or_insert(now) + SETTLING_TIME
    }

    /// Another reader may be holding the missing messages.
    pub fn wait_longer(&mut self, now: Instant) {
        self.shorter_since = Some(now);
    }

    /// Takes the latest length for the truth, and returns how many messages are gone.
    pub fn settle(&mut self) -> u32 {
        let length = self.length.map_or(0, |(length, _)| length);
        *self.age.lock() = Age::default();
        self.shorter_since = None;
        mem::replace(&mut self.peak, length).saturating_sub(length)
    }

    /// The queue cannot be looked at. Returns how many messages it had.
    pub fn lose(&mut self) -> u32 {
        (self.length, self.unseen) = (None, 0);
        self.settle()
    }

    /// The pass that `replay_when_healthy` would run now, if the dependencies are healthy.
    pub fn due_pass(&self, login: &Arc<Login>, consumers: Weak<()>, now: Instant) -> Option<Pass> {
        let settings = self.policy.replay_when_healthy?;
        (self.length?.0 > 0 && self.replays.lock().is_due(now)).then(|| Pass {
            settings,
            policy: self.policy.clone(),
            login: login.clone(),
            address: self.address,
            consumers,
            schedule: self.replays.clone(),
        })
    }

    pub fn status(&self, vhost: &[u8], name: &[u8]) -> Option<DeadLetterStatus> {
        let (depth, checked_at) = self.length?;
        Some(DeadLetterStatus::new(vhost, self.source(), name, depth, checked_at, &self.age.lock()))
    }
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;
    use crate::amqp::retry::{QueueKind, Rules};
    use crate::config;

    pub fn policy() -> Arc<Policy> {
        Arc::new(Rules::new(&config::Amqp::default()).policy(b"q", QueueKind::default()).unwrap())
    }

    #[test]
    fn messages_count_as_gone_only_if_they_stay_away() {
        let start = Instant::now();
        let mut watch = Watch::new(policy(), start);
        let gone = [(5, 0), (0, 1), (5, 2), (3, 5), (3, 9), (3, 20)].map(|(ready, second)| {
            let is_short = watch.found(Depth { ready, consumers: 0 }, start + Duration::from_secs(second));
            if is_short { watch.settle() } else { 0 }
        });
        assert_eq!(gone, [0, 0, 0, 0, 2, 0]);
    }
}
