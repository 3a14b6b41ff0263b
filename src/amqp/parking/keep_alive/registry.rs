//! Which queues are to be kept alive, with whose credentials, and when each is next looked at.

use std::collections::HashMap;
use std::mem;
use std::net::IpAddr;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use super::status::DeadLetterStatus;
use super::watch::Watch;
use crate::amqp::broker::{Arguments, Depth, Login};
use crate::amqp::parking::services::Notice;
use crate::amqp::retry::Policy;
use crate::amqp::wire::text;

/// How often a queue that needs it is renewed.
pub const INTERVAL: Duration = Duration::from_millis(500);
/// A consumer or a pause that ends sooner causes no work.
const FIRST_VISIT: Duration = Duration::from_secs(1);
/// A quorum queue first checks whether it has expired 5 s after it starts.
const FIRST_HOLD: Duration = Duration::from_secs(3);
/// An empty dead-letter queue has nothing to lose, but another replica may park in it.
const MAX_EMPTY_PAUSE: Duration = Duration::from_secs(5);
/// How often a dead-letter queue is looked at whose source has no consumer any more.
pub const NO_CONSUMER_PAUSE: Duration = Duration::from_secs(10);
/// Each look at a queue that is missing or forbidden writes to the broker's log.
const REFUSED_PAUSES: (Duration, Duration) = (Duration::from_secs(2 * 60), Duration::from_secs(15 * 60));
/// How often the consumers of a missing dead-letter queue's source are counted, which logs nothing.
const SOURCE_PAUSE: Duration = Duration::from_secs(10);
/// A queue can be deleted and declared with another type between two looks.
const ARGUMENTS_PAUSE: Duration = Duration::from_secs(5);
const MAX_UNAVAILABLE_PAUSE: Duration = Duration::from_secs(10);

/// A virtual host and a user.
pub type Account = [Box<[u8]>; 2];
pub type Key = (Box<[u8]>, Purpose);

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Purpose {
    DeadLetters,
    Source { keeps_order: bool },
}

#[derive(Default)]
pub struct Registry {
    accounts: HashMap<Account, Queues>,
    /// The accounts that have no task yet.
    unserved: Vec<Account>,
}

pub struct Queues {
    /// The newest, since a token expires.
    pub login: Arc<Login>,
    pub entries: HashMap<Key, Entry>,
}

pub struct Entry {
    guards: Weak<()>,
    /// This process has parked in the queue, and its source may have consumers that are connected elsewhere.
    has_parked: bool,
    due: Instant,
    pause: Duration,
    /// A quorum queue needs no hold before this.
    safe_until: Instant,
    presence: Presence,
    /// For a dead-letter queue.
    watch: Option<Watch>,
}

enum Presence {
    /// A dead-letter queue is looked for before `next_search` if the number of its source's consumers changes, since
    /// one that has left may have parked messages through another replica.
    Missing { next_search: Instant, source_consumers: Option<u32> },
    /// The arguments come with the time at which they were read.
    Found { depth: Depth, arguments: Option<(Arc<Arguments>, Instant)> },
}

impl Registry {
    pub fn entry(&mut self, login: &Arc<Login>, queue: &[u8], purpose: Purpose, now: Instant) -> &mut Entry {
        let account = [&login.vhost[..], login.user().unwrap_or_default()].map(Box::from);
        let queues = self.accounts.entry(account).or_insert_with_key(|account| {
            self.unserved.push(account.clone());
            Queues { login: login.clone(), entries: HashMap::new() }
        });
        queues.login = login.clone();
        queues.entries.entry((queue.into(), purpose)).or_insert_with(|| Entry::new(now))
    }

    pub fn parked(&mut self, notice: &Notice, now: Instant) {
        let entry = self.entry(&notice.login, &notice.policy.dead_letter_queue(), Purpose::DeadLetters, now);
        entry.watch.get_or_insert_with(|| Watch::new(notice.policy.clone(), now)).parked(notice);
        (entry.has_parked, entry.due, entry.pause) = (true, entry.due.min(now + FIRST_VISIT), Duration::ZERO);
        entry.search_by(now);
        if notice.is_new {
            entry.safe_until = now + FIRST_HOLD;
            entry.set_arguments(None, now);
        }
    }

    pub fn dead_letter_queues(&self) -> Vec<DeadLetterStatus> {
        let now = Instant::now();
        let entries =
            self.accounts.iter().flat_map(|([vhost, _], queues)| queues.entries.iter().map(move |it| (vhost, it)));
        let watched = entries.filter(|(_, (_, entry))| entry.is_watched(now));
        watched.filter_map(|(vhost, ((name, _), entry))| entry.watch.as_ref()?.status(vhost, name)).collect()
    }

    /// The login that watches the dead-letter queue of `queue`, and that queue's policy. The names are as the status
    /// shows them.
    pub fn watcher(&self, vhost: &str, queue: &str, now: Instant) -> Option<(Arc<Login>, Arc<Policy>)> {
        self.accounts.iter().filter(|([own, _], _)| text(own) == vhost).find_map(|(_, queues)| {
            let watches = queues.entries.values().filter(|entry| entry.is_watched(now)).filter_map(Entry::watch);
            let policy = watches.filter_map(Watch::policy_if_found).find(|policy| text(&policy.queue) == queue)?;
            Some((queues.login.clone(), policy.clone()))
        })
    }

    #[cfg(test)]
    pub fn has_source(&self) -> bool {
        let mut entries = self.accounts.values().flat_map(|queues| &queues.entries);
        entries.any(|((_, purpose), entry)| *purpose != Purpose::DeadLetters && entry.is_wanted())
    }

    pub fn has_unserved(&self) -> bool {
        !self.unserved.is_empty()
    }

    pub fn take_unserved(&mut self) -> Vec<Account> {
        mem::take(&mut self.unserved)
    }

    /// Forgets the queues that nobody needs any more, and the account if that leaves it none.
    pub fn prune(&mut self, account: &Account, now: Instant) -> Option<&mut Queues> {
        let entries = &mut self.accounts.get_mut(account)?.entries;
        // A missing or empty queue is remembered until it is due, so that short-lived consumers cause no more looks.
        entries.retain(|_, entry| entry.is_watched(now) || !entry.needs_renewing() && now < entry.due);
        if entries.is_empty() {
            self.accounts.remove(account);
        }
        self.accounts.get_mut(account)
    }

    pub fn get(&mut self, account: &Account, key: &Key) -> Option<&mut Entry> {
        self.accounts.get_mut(account)?.entries.get_mut(key)
    }

    pub fn recheck_all(&mut self, now: Instant) {
        let entries = self.accounts.values_mut().flat_map(|queues| queues.entries.values_mut());
        for entry in entries {
            entry.due = entry.due.min(now);
            entry.search_by(now);
        }
    }
}

impl Entry {
    fn new(now: Instant) -> Self {
        let (guards, due) = (Weak::new(), now + FIRST_VISIT);
        let presence = Presence::Missing { next_search: now, source_consumers: None };
        Self { guards, has_parked: false, due, pause: Duration::ZERO, safe_until: now, presence, watch: None }
    }

    fn search_by(&mut self, now: Instant) {
        if let Presence::Missing { next_search, .. } = &mut self.presence {
            *next_search = now;
        }
    }

    pub fn interest(&mut self) -> Arc<()> {
        let interest = self.guards.upgrade().unwrap_or_default();
        self.guards = Arc::downgrade(&interest);
        interest
    }

    pub fn guards(&self) -> Weak<()> {
        self.guards.clone()
    }

    pub fn consumed(&mut self, source: &Arc<Policy>, address: IpAddr, now: Instant) {
        self.watch.get_or_insert_with(|| Watch::new(source.clone(), now)).consumed(source, address);
        // It may have come from another replica, which would leave the number as it was.
        if let Presence::Missing { source_consumers, .. } = &mut self.presence {
            *source_consumers = None;
        }
        if self.needs_renewing() {
            self.due = self.due.min(now + FIRST_VISIT);
        }
    }

    pub fn watch(&self) -> Option<&Watch> {
        self.watch.as_ref()
    }

    pub fn watch_mut(&mut self) -> Option<&mut Watch> {
        self.watch.as_mut()
    }

    pub fn may_expire(&self, now: Instant) -> bool {
        now >= self.safe_until
    }

    /// Whether it is to be kept alive.
    pub fn is_wanted(&self) -> bool {
        self.guards.strong_count() > 0 || self.has_parked
    }

    fn is_watched(&self, now: Instant) -> bool {
        self.is_wanted() || self.watch.as_ref().is_some_and(|watch| watch.has_messages(now))
    }

    pub fn is_due(&self, now: Instant) -> bool {
        self.due <= now && self.is_watched(now)
    }

    /// The source of a dead-letter queue that has not been found, or that only consumers elsewhere keep alive.
    pub fn source_to_count(&self) -> Option<Box<[u8]>> {
        let is_needed = self.depth().is_none() || self.has_parked && self.guards.strong_count() == 0;
        Some(self.watch.as_ref().filter(|_| is_needed)?.source().into())
    }

    /// Records that source's `consumers`, if it could be asked. Says whether to look at the dead-letter queue now.
    pub fn source_counted(&mut self, consumers: Option<u32>, now: Instant) -> bool {
        self.has_parked &= self.guards.strong_count() > 0 || consumers > Some(0);
        let Presence::Missing { next_search, source_consumers } = &mut self.presence else { return true };
        if mem::replace(source_consumers, consumers) != consumers {
            *next_search = now;
        }
        self.due = next_visit(*next_search, consumers, now);
        now >= *next_search
    }

    /// The broker no longer accepts the account's credentials.
    pub fn login_refused(&mut self) {
        self.has_parked = false;
        self.watch.iter_mut().for_each(|watch| _ = watch.lose());
    }

    pub fn arguments(&self) -> Option<&Arc<Arguments>> {
        let Presence::Found { arguments: Some((arguments, _)), .. } = &self.presence else { return None };
        Some(arguments)
    }

    /// An incomplete reading writes to the broker's log, so it is not repeated.
    pub fn needs_arguments(&self, now: Instant) -> bool {
        let Presence::Found { arguments, .. } = &self.presence else { return false };
        arguments.as_ref().is_none_or(|(arguments, read)| arguments.is_complete() && now >= *read + ARGUMENTS_PAUSE)
    }

    pub fn set_arguments(&mut self, read: Option<Arc<Arguments>>, now: Instant) {
        if let Presence::Found { arguments, .. } = &mut self.presence {
            *arguments = read.zip(Some(now));
        }
    }

    pub fn depth(&self) -> Option<Depth> {
        let Presence::Found { depth, .. } = self.presence else { return None };
        Some(depth)
    }

    /// Whether it is an empty dead-letter queue. During a rotation, a quorum queue has consumers and no ready message.
    pub fn is_idle(&self) -> bool {
        self.watch.is_some() && self.depth() == Some(Depth::default())
    }

    /// Whether it is looked at every [`INTERVAL`] while it is wanted.
    fn needs_renewing(&self) -> bool {
        self.depth().is_some() && !self.is_idle()
    }

    /// Records a passive declare. Says whether a dead-letter queue may have lost messages.
    pub fn found(&mut self, depth: Depth, now: Instant) -> bool {
        match &mut self.presence {
            Presence::Found { depth: known, .. } => *known = depth,
            missing => *missing = Presence::Found { depth, arguments: None },
        }
        let (is_idle, is_wanted) = (self.is_idle(), self.is_wanted());
        let is_short = self.watch.as_mut().is_some_and(|watch| watch.found(depth, now));
        self.watch.iter_mut().filter(|_| is_wanted).for_each(|watch| watch.has_consumer(now));
        self.pause = match &self.watch {
            Some(watch) if watch.is_shrinking() => Duration::ZERO,
            Some(_) if is_idle => (self.pause * 2).clamp(INTERVAL, MAX_EMPTY_PAUSE),
            Some(_) if !is_wanted => NO_CONSUMER_PAUSE,
            _ => Duration::ZERO,
        };
        self.due = now + self.pause;
        is_short
    }

    pub fn unavailable(&mut self, now: Instant) {
        self.pause = (self.pause * 2).clamp(INTERVAL, MAX_UNAVAILABLE_PAUSE);
        self.due = now + self.pause;
    }

    /// Records a refused passive declare. Returns how many messages the queue had.
    pub fn refused(&mut self, now: Instant) -> u32 {
        let (first, longest) = REFUSED_PAUSES;
        self.pause = (self.pause * 4).clamp(first, longest);
        let source_consumers = match self.presence {
            Presence::Missing { source_consumers, .. } => source_consumers,
            // The first count leads to another search, since the consumers may have changed before it.
            Presence::Found { .. } => self.watch.as_ref().map(|_| 0),
        };
        let next_search = now + self.pause;
        (self.presence, self.has_parked) = (Presence::Missing { next_search, source_consumers }, false);
        self.due = next_visit(next_search, source_consumers, now);
        self.watch.as_mut().map_or(0, Watch::lose)
    }
}

/// When to visit a missing queue. A source whose consumers could not be counted is left alone until the next search.
fn next_visit(next_search: Instant, source_consumers: Option<u32>, now: Instant) -> Instant {
    if source_consumers.is_some() { next_search.min(now + SOURCE_PAUSE) } else { next_search }
}

#[cfg(test)]
mod tests {
    use super::super::watch::tests::policy;
    use super::*;

    #[test]
    fn a_missing_queue_is_looked_for_at_most_every_few_seconds_for_new_consumers_but_at_once_for_a_parked_message() {
        let (mut registry, now) = (Registry::default(), Instant::now());
        let login = Arc::new(Login::plain(b"app", b"secret", b"/"));
        let entry = registry.entry(&login, b"q.dlq", Purpose::DeadLetters, now);
        entry.consumed(&policy(), [127, 0, 0, 1].into(), now);
        assert!(entry.source_counted(Some(1), now));
        entry.refused(now);
        let [account] = &registry.take_unserved()[..] else { panic!("one account") };
        let later = now + SOURCE_PAUSE / 2;
        assert!(registry.prune(account, later).is_some());

        let entry = registry.entry(&login, b"q.dlq", Purpose::DeadLetters, later);
        let _guard = entry.interest();
        entry.consumed(&policy(), [127, 0, 0, 1].into(), later);
        assert!(!entry.is_due(later + FIRST_VISIT));
        registry.parked(
            &Notice {
                login: login.clone(),
                policy: policy(),
                causes: Default::default(),
                count: 1,
                has_patient: false,
                is_new: false,
            },
            later,
        );
        assert!(registry.entry(&login, b"q.dlq", Purpose::DeadLetters, later).is_due(later + FIRST_VISIT));
    }

    #[test]
    fn a_missing_dead_letter_queue_is_looked_for_again_once_its_sources_consumers_change() {
        let (mut entry, start) = (Entry::new(Instant::now()), Instant::now());
        let (_guard, address) = (entry.interest(), [127, 0, 0, 1].into());
        entry.consumed(&policy(), address, start);
        let searches = [2, 2, 1, 1, 1, 1].into_iter().zip(1..).map(|(consumers, round)| {
            let now = start + SOURCE_PAUSE * round;
            if round == 5 {
                entry.consumed(&policy(), address, now);
            }
            assert!(entry.is_due(now));
            entry.source_counted(Some(consumers), now) && entry.refused(now) == 0
        });
        assert_eq!(Vec::from_iter(searches), [true, false, true, false, true, false]);
    }

    #[test]
    fn a_dead_letter_queue_that_has_gone_is_looked_for_again_while_its_source_has_consumers() {
        let (mut entry, now) = (Entry::new(Instant::now()), Instant::now());
        let _guard = entry.interest();
        entry.consumed(&policy(), [127, 0, 0, 1].into(), now);
        entry.found(Depth::default(), now);
        // A new consumer must not stop the counting.
        entry.consumed(&policy(), [127, 0, 0, 1].into(), now);
        entry.refused(now);
        assert!(entry.is_due(now + SOURCE_PAUSE) && entry.source_counted(Some(1), now + SOURCE_PAUSE));
    }

    #[test]
    fn an_account_is_forgotten_with_its_last_guard() {
        let (mut registry, now) = (Registry::default(), Instant::now());
        let login = Arc::new(Login::plain(b"app", b"secret", b"/"));
        let guard = registry.entry(&login, b"q", Purpose::Source { keeps_order: false }, now).interest();
        let [account] = &registry.take_unserved()[..] else { panic!("one account") };
        assert!(registry.prune(account, now + FIRST_VISIT).is_some());
        drop(guard);
        assert!(registry.prune(account, now + FIRST_VISIT).is_none());
        assert_eq!(Arc::strong_count(&login), 1);
    }

    #[test]
    fn a_dead_letter_queue_is_watched_after_its_last_consumer_until_it_is_empty_or_a_day_has_passed() {
        for (ready, hours, is_watched) in [(3, 23, true), (3, 25, false), (0, 1, false)] {
            let (mut registry, now) = (Registry::default(), Instant::now());
            let entry = registry.entry(&Arc::default(), b"q.dlq", Purpose::DeadLetters, now);
            entry.consumed(&policy(), [127, 0, 0, 1].into(), now);
            entry.found(Depth { ready, consumers: 0 }, now);
            let [account] = &registry.take_unserved()[..] else { panic!("one account") };
            assert_eq!(registry.prune(account, now + Duration::from_secs(hours * 3600)).is_some(), is_watched);
        }
    }
}
