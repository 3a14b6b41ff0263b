//! Events: the few things that happen which an operator should hear about.

use std::time::SystemTime;

use tokio::sync::broadcast;

/// How many events a subscriber may fall behind before it misses some.
const BACKLOG: usize = 256;

#[derive(Clone, Debug)]
pub struct Event {
    pub kind: EventKind,
    pub at: SystemTime,
    /// What it happened to, such as a cluster.
    pub subject: String,
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EventKind {
    ConnectionFailed,
    ConnectionRestored,
    Error,
    /// The server announced a shutdown.
    Maintenance,
    Failover,
    MessageParked,
}

impl EventKind {
    pub fn name(self) -> &'static str {
        match self {
            Self::ConnectionFailed => "connection_failed",
            Self::ConnectionRestored => "connection_restored",
            Self::Error => "error",
            Self::Maintenance => "maintenance",
            Self::Failover => "failover",
            Self::MessageParked => "message_parked",
        }
    }
}

pub(super) struct Events(broadcast::Sender<Event>);

impl Default for Events {
    fn default() -> Self {
        Self(broadcast::Sender::new(BACKLOG))
    }
}

impl Events {
    pub fn raise(&self, kind: EventKind, subject: &str, message: String) {
        // Messages quote servers and clients, so they are logged as values, which are escaped.
        let (event, detail) = (kind.name(), message.as_str());
        match kind {
            EventKind::ConnectionRestored => tracing::info!(event, subject, detail),
            _ => tracing::warn!(event, subject, detail),
        }
        metrics::counter!("riprap_events_total", "event" => event).increment(1);
        // Sending fails only when nobody listens.
        let _ = self.0.send(Event { kind, at: SystemTime::now(), subject: subject.to_owned(), message });
    }

    pub fn subscribe(&self) -> broadcast::Receiver<Event> {
        self.0.subscribe()
    }
}
