//! The messages that a forwarder holds, and which of them is posted when. It has no I/O.

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use fastrand::Rng;

use crate::amqp::Message;
use crate::amqp::retry::{Attempts, Cause, Policy, Timetable};

/// How long parking may run past `max_hold`.
const PARKING_GRACE: Duration = Duration::from_secs(5);

/// Messages with the same one go one at a time, in order.
pub(super) type Key = Option<Box<[u8]>>;

pub(super) struct Post {
    pub tag: u64,
    pub message: Arc<Message>,
    pub policy: Arc<Policy>,
    /// This one included.
    pub attempts: Attempts,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Verdict {
    Done,
    Failed {
        cause: Cause,
        retry_after: Option<Duration>,
    },
    /// The message is not to blame, so no attempt is spent.
    Excused,
}

pub(super) enum Order {
    Post(Post),
    Park(Post, Cause),
    Ack(u64),
}

pub(super) struct Docket {
    policy: Arc<Policy>,
    concurrency: usize,
    /// By the broker's tag, with the time at which each next needs attention.
    entries: Timetable<u64, Entry>,
    /// The tags that share each key, oldest first. Only the first is ever ready.
    lanes: HashMap<Box<[u8]>, VecDeque<u64>>,
    ready: BTreeSet<u64>,
    held: usize,
    posting: usize,
    /// A message has reached `max_hold`. All go back together, so that none overtakes another.
    is_overdue: bool,
    rng: Rng,
}

struct Entry {
    message: Arc<Message>,
    key: Key,
    attempts: Attempts,
    hold_ends: Option<Instant>,
    stage: Stage,
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    /// For its turn.
    Waiting,
    Posting,
    /// After a failure of this cause, or an excused one.
    Pausing(Option<Cause>),
    GivenUp(Cause),
    Parking,
    Done,
}

impl Docket {
    pub fn new(policy: Arc<Policy>, concurrency: usize, rng: Rng) -> Self {
        let (entries, lanes, ready) = Default::default();
        Self { policy, concurrency, entries, lanes, ready, held: 0, posting: 0, is_overdue: false, rng }
    }

    pub fn delivered(&mut self, tag: u64, message: Message, key: Key, now: Instant) {
        let is_first = key.as_ref().is_none_or(|key| {
            let lane = self.lanes.entry(key.clone()).or_default();
            lane.push_back(tag);
            lane.len() == 1
        });
        self.ready.extend(is_first.then_some(tag));
        self.held += 1;
        let hold_ends = self.policy.hold_ends(now);
        let entry =
            Entry { message: Arc::new(message), key, attempts: Attempts::default(), hold_ends, stage: Stage::Waiting };
        self.entries.insert(tag, entry, hold_ends);
    }

    /// The end of an [`Order::Post`]. Gives the tier that will retry it, if one will.
    pub fn posted(&mut self, tag: u64, verdict: Verdict, now: Instant) -> Option<Cause> {
        self.posting -= 1;
        let mut entry = self.entries.remove(tag)?;
        let retries = &self.policy.retries;
        let (stage, pause) = match verdict {
            Verdict::Done => (Stage::Done, Duration::ZERO),
            Verdict::Excused => (Stage::Pausing(None), retries.patient.first_pause),
            Verdict::Failed { cause, retry_after } => match entry.attempts.retry(cause, retries, &mut self.rng) {
                Some(pause) => (
                    Stage::Pausing(Some(cause)),
                    pause.max(retry_after.unwrap_or_default().min(retries.patient.max_pause)),
                ),
                None => (Stage::GivenUp(cause), Duration::ZERO),
            },
        };
        let due = entry.hold_ends.map_or(now + pause, |end| end.min(now + pause));
        self.file(tag, entry, stage, Some(due));
        if let Stage::Pausing(cause) = stage { cause } else { None }
    }

    /// The end of an [`Order::Park`].
    pub fn parked(&mut self, tag: u64, now: Instant) {
        if let Some(entry) = self.entries.remove(tag) {
            self.file(tag, entry, Stage::Done, Some(now));
        }
    }

    /// The next thing to do. While it `is_paused`, nothing is posted or parked.
    pub fn next_order(&mut self, is_paused: bool, now: Instant) -> Option<Order> {
        while let Some(tag) = self.entries.first_due(now) {
            let entry = self.entries.remove(tag)?;
            let (hold_ends, is_past_hold) = (entry.hold_ends, entry.hold_ends.is_some_and(|end| end <= now));
            match entry.stage {
                Stage::Done => return Some(self.finish(tag, &entry)),
                Stage::GivenUp(cause) if !is_paused => {
                    return Some(self.park(tag, entry, cause, now));
                }
                Stage::Pausing(Some(cause)) if is_past_hold && !is_paused => {
                    return Some(self.park(tag, entry, cause, now));
                }
                Stage::Pausing(_) | Stage::GivenUp(_) if !is_past_hold => {
                    self.ready.insert(tag);
                    self.file(tag, entry, Stage::Waiting, hold_ends);
                }
                stage => {
                    self.is_overdue = true;
                    self.file(tag, entry, stage, None);
                }
            }
        }
        if is_paused || self.is_overdue || self.posting >= self.concurrency {
            return None;
        }
        let tag = self.ready.pop_first()?;
        let mut entry = self.entries.remove(tag)?;
        entry.attempts.delivered();
        self.posting += 1;
        let post = self.post(tag, &entry);
        self.file(tag, entry, Stage::Posting, None);
        Some(Order::Post(post))
    }

    /// When [`Self::next_order`] will next have something, unless an event comes first.
    pub fn deadline(&self) -> Option<Instant> {
        self.entries.next_time()
    }

    pub fn held(&self) -> usize {
        self.held
    }

    /// Whether all that is held must now go back to the broker.
    pub fn is_spent(&self) -> bool {
        self.is_overdue && self.posting == 0
    }

    fn park(&mut self, tag: u64, entry: Entry, cause: Cause, now: Instant) -> Order {
        let (post, until) = (self.post(tag, &entry), entry.hold_ends.map(|end| end.max(now + PARKING_GRACE)));
        self.file(tag, entry, Stage::Parking, until);
        Order::Park(post, cause)
    }

    fn finish(&mut self, tag: u64, entry: &Entry) -> Order {
        self.held -= 1;
        if let Some((key, lane)) = entry.key.as_ref().and_then(|key| Some((key, self.lanes.get_mut(key)?))) {
            lane.pop_front();
            match lane.front() {
                Some(next) => self.ready.insert(*next),
                None => self.lanes.remove(key).is_some(),
            };
        }
        Order::Ack(tag)
    }

    fn post(&self, tag: u64, entry: &Entry) -> Post {
        Post { tag, message: entry.message.clone(), policy: self.policy.clone(), attempts: entry.attempts }
    }

    fn file(&mut self, tag: u64, entry: Entry, stage: Stage, due: Option<Instant>) {
        self.entries.insert(tag, Entry { stage, ..entry }, due);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::amqp::Origin;
    use crate::amqp::retry::{QueueKind, Rules};
    use crate::config;

    fn docket(concurrency: usize, seed: u64) -> Docket {
        let policy = Rules::new(&config::Amqp::default()).policy(b"q", QueueKind::default()).unwrap();
        Docket::new(Arc::new(policy), concurrency, Rng::with_seed(seed))
    }

    fn deliver(docket: &mut Docket, tag: u64, key: Option<u8>, now: Instant) {
        let message = Message::new(Origin { exchange: b"", routing_key: b"q" }, b"", 0, None);
        docket.delivered(tag, message, key.map(|key| [key].into()), now);
    }

    #[test]
    fn each_key_keeps_its_order_and_nothing_is_acked_before_it_is_safe() {
        for seed in 0..300 {
            let (mut rng, mut docket, mut now) = (Rng::with_seed(seed), docket(3, seed), Instant::now());
            let keys: Vec<_> = (0..20).map(|_| rng.bool().then(|| rng.u8(..3))).collect();
            (0..).zip(&keys).for_each(|(tag, key)| deliver(&mut docket, tag, *key, now));
            let (mut flying, mut safe, mut acked) = (Vec::new(), BTreeSet::new(), BTreeSet::new());
            while docket.held() > 0 {
                let is_paused = rng.u8(..4) == 0;
                match docket.next_order(is_paused, now) {
                    Some(Order::Post(Post { tag, .. })) => {
                        let key = keys[tag as usize];
                        assert!(
                            (0..tag)
                                .all(|older| key.is_none() || keys[older as usize] != key || acked.contains(&older))
                        );
                        assert!(!is_paused && flying.len() < 3 && !flying.contains(&tag) && !safe.contains(&tag));
                        flying.push(tag);
                    }
                    Some(Order::Park(Post { tag, .. }, _)) => {
                        assert!(!is_paused && safe.insert(tag));
                        docket.parked(tag, now);
                    }
                    Some(Order::Ack(tag)) => assert!(safe.contains(&tag) && acked.insert(tag)),
                    None if flying.is_empty() => now += Duration::from_millis(500),
                    None => {
                        let tag = flying.swap_remove(rng.usize(..flying.len()));
                        let failed = |cause| Verdict::Failed { cause, retry_after: None };
                        let verdicts = [
                            Verdict::Done,
                            Verdict::Excused,
                            failed(Cause::Patient),
                            failed(Cause::Quick),
                            failed(Cause::Rejected),
                        ];
                        let verdict = rng.choice(verdicts).unwrap();
                        safe.extend(matches!(verdict, Verdict::Done).then_some(tag));
                        docket.posted(tag, verdict, now);
                    }
                }
                assert!(!docket.is_spent(), "seed {seed} made no progress");
            }
            assert_eq!(acked.len(), keys.len());
        }
    }

    #[test]
    fn a_failure_past_max_hold_is_parked_unless_a_dependency_is_open() {
        for is_paused in [false, true] {
            let (mut docket, start) = (docket(1, 0), Instant::now());
            deliver(&mut docket, 1, None, start);
            assert!(matches!(docket.next_order(false, start), Some(Order::Post(_))));
            let late = start + Duration::from_secs(20 * 60);
            docket.posted(1, Verdict::Failed { cause: Cause::Patient, retry_after: None }, late);
            let is_parked = matches!(docket.next_order(is_paused, late), Some(Order::Park(_, Cause::Patient)));
            assert_eq!((is_parked, docket.is_spent()), (!is_paused, is_paused));
        }
    }

    #[test]
    fn retry_after_is_honoured_up_to_the_longest_pause() {
        for (asked, waited) in [(30, 30), (3600, 60)] {
            let (mut docket, start) = (docket(1, 0), Instant::now());
            deliver(&mut docket, 1, None, start);
            docket.next_order(false, start);
            docket.posted(
                1,
                Verdict::Failed { cause: Cause::Patient, retry_after: Some(Duration::from_secs(asked)) },
                start,
            );
            assert_eq!(docket.deadline(), Some(start + Duration::from_secs(waited)));
        }
    }
}
