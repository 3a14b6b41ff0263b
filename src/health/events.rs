//! Events: the few things that happen which an operator should hear about.

use std::collections::{BTreeMap, VecDeque};
use std::time::SystemTime;

use hashlink::LruCache;
use parking_lot::Mutex;
use tokio::sync::broadcast;

/// How many events a subscriber may fall behind before it misses some.
const BACKLOG: usize = 2048;
/// How many are remembered of each kind, so that a flood of one cannot push out the outage that caused it.
const HISTORY: usize = 50;
/// How many pairs of a kind and a subject are counted. Beyond that, the least recent starts again from 0.
const MAX_COUNTED: usize = 4096;
/// Of text that is kept, since it may quote a server or a client.
const MAX_CHARS: usize = 1000;

#[derive(Clone, Debug)]
pub struct Event {
    /// Grows with each event. It follows the clock, in microseconds, so it goes on growing after a restart.
    pub id: u64,
    pub kind: EventKind,
    pub at: SystemTime,
    /// What it happened to, such as a cluster.
    pub subject: String,
    pub message: String,
    /// How many events of this kind its subject has had, this one included.
    pub count: u64,
}

impl Event {
    /// The id that an event at `time` gets, unless that is taken.
    pub fn id_at(time: SystemTime) -> u64 {
        time.duration_since(SystemTime::UNIX_EPOCH).map_or(0, |time| time.as_micros() as u64)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum EventKind {
    ConnectionFailed,
    ConnectionRestored,
    Error,
    /// The server announced a shutdown.
    Maintenance,
    Failover,
    /// Lost transactions went on without an error.
    TransactionsRecovered,
    TransactionsLost,
    MessageParked,
    /// A dead-letter queue holds fewer messages than it did.
    ParkedMessagesGone,
    JobRecovered,
    ClientKilled,
    StatementCancelled,
}

impl EventKind {
    pub fn name(self) -> &'static str {
        match self {
            Self::ConnectionFailed => "connection_failed",
            Self::ConnectionRestored => "connection_restored",
            Self::Error => "error",
            Self::Maintenance => "maintenance",
            Self::Failover => "failover",
            Self::TransactionsRecovered => "transactions_recovered",
            Self::TransactionsLost => "transactions_lost",
            Self::MessageParked => "message_parked",
            Self::ParkedMessagesGone => "parked_messages_gone",
            Self::JobRecovered => "job_recovered",
            Self::ClientKilled => "client_killed",
            Self::StatementCancelled => "statement_cancelled",
        }
    }
}

pub struct Events {
    live: broadcast::Sender<Event>,
    history: Mutex<History>,
}

struct History {
    last_id: u64,
    kinds: BTreeMap<EventKind, VecDeque<Event>>,
    totals: BTreeMap<&'static str, u64>,
    counts: LruCache<(EventKind, String), u64>,
}

impl Default for Events {
    fn default() -> Self {
        let (kinds, totals) = Default::default();
        let history = History { last_id: 0, kinds, totals, counts: LruCache::new(MAX_COUNTED) };
        Self { live: broadcast::Sender::new(BACKLOG), history: Mutex::new(history) }
    }
}

impl Events {
    pub fn raise(&self, kind: EventKind, subject: &str, message: String) {
        // Messages quote servers and clients, so they are logged as values, which are escaped.
        let (event, detail) = (kind.name(), message.as_str());
        match kind {
            EventKind::ConnectionRestored | EventKind::TransactionsRecovered | EventKind::JobRecovered => {
                tracing::info!(event, subject, detail)
            }
            _ => tracing::warn!(event, subject, detail),
        }
        metrics::counter!("riprap_events_total", "event" => event).increment(1);

        let (subject, message) = (cut(subject), cut(detail));
        let (mut history, at) = (self.history.lock(), SystemTime::now());
        history.last_id = Event::id_at(at).max(history.last_id + 1);
        *history.totals.entry(event).or_default() += 1;
        let key = (kind, subject.clone());
        let count = history.counts.remove(&key).unwrap_or(0) + 1;
        history.counts.insert(key, count);
        let event = Event { id: history.last_id, kind, at, subject, message, count };
        let recent = history.kinds.entry(kind).or_default();
        if recent.len() == HISTORY {
            recent.pop_front();
        }
        recent.push_back(event.clone());
        // Sending fails only when nobody listens.
        let _ = self.live.send(event);
    }

    /// How many events of each kind there have been.
    pub fn totals(&self) -> BTreeMap<&'static str, u64> {
        self.history.lock().totals.clone()
    }

    /// The remembered events that followed `last_id`, oldest first, and then each new one, with none in both.
    pub fn subscribe(&self, last_id: u64) -> (Vec<Event>, broadcast::Receiver<Event>) {
        let history = self.history.lock();
        let mut past: Vec<_> = history.kinds.values().flatten().filter(|event| event.id > last_id).cloned().collect();
        past.sort_by_key(|event| event.id);
        (past, self.live.subscribe())
    }
}

pub(super) fn cut(text: &str) -> String {
    text.chars().take(MAX_CHARS).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_does_not_push_out_the_outage_that_caused_it() {
        let events = Events::default();
        events.raise(EventKind::ConnectionFailed, "db", "refused".into());
        (0..1000).for_each(|n| events.raise(EventKind::MessageParked, "queue", n.to_string()));
        let (past, _) = events.subscribe(0);
        assert_eq!(past.len(), 1 + HISTORY);
        assert_eq!((past[HISTORY].count, events.totals()["message_parked"]), (1000, 1000));
        assert_eq!((past[0].kind, past[HISTORY].message.as_str()), (EventKind::ConnectionFailed, "999"));
    }

    #[test]
    fn a_subscriber_gets_each_event_after_its_last_exactly_once() {
        let events = Events::default();
        let raise = |message: &str| events.raise(EventKind::Error, "db", message.into());
        raise("seen");
        let seen = events.subscribe(0).0[0].id;
        raise("missed");
        let (past, mut live) = events.subscribe(seen);
        raise("new");
        assert_eq!(past.iter().map(|event| event.message.as_str()).collect::<Vec<_>>(), ["missed"]);
        assert_eq!(live.try_recv().unwrap().message, "new");
        assert!(live.is_empty());
    }
}
