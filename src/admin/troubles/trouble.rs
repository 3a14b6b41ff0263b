//! One thing that is wrong, in words for an operator.

use std::time::Instant;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::health::Timestamp;
use crate::health::clients::{ClientInfo, Details};

const MAX_HOLDERS: usize = 3;

/// The worst first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Severity {
    Down,
    Warning,
    Unchecked,
    /// Worth knowing, but no client suffers from it now.
    Note,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Trouble {
    kind: String,
    severity: Severity,
    title: String,
    subject: Option<String>,
    /// The peer that has it.
    replica: Option<String>,
    since: Option<String>,
    /// What riprap does about it.
    doing: Option<String>,
    /// Who or what suffers.
    affected: Vec<String>,
    cause: Option<String>,
    holders: Vec<ClientInfo>,
    commands: Vec<Suggestion>,
    #[serde(skip)]
    wanted_holders: Option<Holders>,
    /// The subject of the `error` events that say the same.
    #[serde(skip)]
    explains: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Suggestion {
    purpose: String,
    command: String,
}

/// Whose connections a trouble is about.
#[derive(Clone, Debug)]
pub(super) enum Holders {
    /// Those of the pools with these users and databases, who may be to blame.
    Blocking(Vec<[String; 2]>),
    /// Those of these pools, none of whom is known to be to blame.
    Involved(Vec<[String; 2]>),
}

impl Trouble {
    pub fn new(severity: Severity, kind: &str, title: impl Into<String>) -> Self {
        Self {
            kind: kind.into(),
            severity,
            title: title.into(),
            subject: None,
            replica: None,
            since: None,
            doing: None,
            affected: Vec::new(),
            cause: None,
            holders: Vec::new(),
            commands: Vec::new(),
            wanted_holders: None,
            explains: None,
        }
    }

    pub fn warning(kind: &str, title: impl Into<String>) -> Self {
        Self::new(Severity::Warning, kind, title)
    }

    pub fn subject(self, subject: impl Into<String>) -> Self {
        Self { subject: Some(subject.into()), ..self }
    }

    /// From a time in the status.
    pub fn since(self, time: &Value) -> Self {
        Self { since: time.as_str().map(Into::into), ..self }
    }

    pub fn since_instant(self, time: Instant) -> Self {
        Self { since: Some(Timestamp(time).to_string()), ..self }
    }

    pub fn doing(self, doing: impl Into<String>) -> Self {
        Self { doing: Some(doing.into()), ..self }
    }

    pub fn affecting(mut self, lines: impl IntoIterator<Item = Option<String>>) -> Self {
        self.affected.extend(lines.into_iter().flatten());
        self
    }

    /// An empty cause is none.
    pub fn cause(self, cause: &str) -> Self {
        Self { cause: (!cause.is_empty()).then(|| cause.into()), ..self }
    }

    pub fn suggesting(mut self, purpose: &str, command: String) -> Self {
        self.commands.push(Suggestion { purpose: purpose.into(), command });
        self
    }

    pub fn held_by(self, holders: Holders) -> Self {
        Self { wanted_holders: Some(holders), ..self }
    }

    pub fn explaining(self, subject: &str) -> Self {
        Self { explains: Some(subject.into()), ..self }
    }

    pub fn kind(&self) -> &str {
        &self.kind
    }

    pub fn severity(&self) -> Severity {
        self.severity
    }

    pub fn title(&self) -> &str {
        &self.title
    }

    pub fn explains(&self, subject: &str) -> bool {
        self.explains.as_deref() == Some(subject)
    }

    pub fn wants_holders(&self) -> bool {
        matches!(&self.wanted_holders, Some(Holders::Blocking(pools) | Holders::Involved(pools)) if !pools.is_empty())
    }

    /// `clients` all hold a connection, and the longest holder is first.
    pub fn name_holders(&mut self, clients: &[ClientInfo]) {
        let Some(wanted @ (Holders::Blocking(pools) | Holders::Involved(pools))) = &self.wanted_holders else { return };
        let is_wanted = |client: &&ClientInfo| {
            let Details::Postgres(details) = &client.details else { return false };
            pools.iter().any(|[user, database]| *user == client.user && *database == details.database)
        };
        self.holders = clients.iter().filter(is_wanted).take(MAX_HOLDERS).cloned().collect();
        if let (Holders::Blocking(_), Some(longest)) = (wanted, self.holders.first()) {
            let command = format!("riprap kill {}", longest.id);
            self.commands.push(Suggestion { purpose: "End the longest holder".into(), command });
        }
    }

    /// Replicas share their servers and queues, so a peer's trouble may be known already. Its clients are its own.
    pub fn is_worth_adding_to(&self, known: &[Self]) -> bool {
        let is_same = |other: &Self| (&other.kind, &other.subject) == (&self.kind, &self.subject);
        // These say only that the peer has had no client yet.
        let is_about_idle_peer = ["parked_unknown", "postgres_unverified"].contains(&&*self.kind);
        !is_about_idle_peer && (!self.holders.is_empty() || !known.iter().any(is_same))
    }

    pub fn on_peer(mut self, address: &str) -> Self {
        self.replica = Some(address.into());
        self.holders.iter_mut().for_each(|holder| holder.replica = Some(address.into()));
        if self.severity != Severity::Note {
            self.title += " on another replica";
        }
        self
    }
}
