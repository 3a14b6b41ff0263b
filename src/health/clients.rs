//! A connected client as an operator sees it, whatever its protocol, and what an operator can do to one.

use std::cmp::Ordering;
use std::net::IpAddr;
use std::ops::Range;
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use serde::{Deserialize, Serialize};
use tokio::sync::oneshot;
use tokio::time::timeout;

use super::Timestamp;
use crate::net::ClientAddress;

/// Ids are random, so that replicas need not agree on them and a mistyped one names nobody. JavaScript reads them exactly.
const IDS: Range<u64> = 100_000_000_000..1_000_000_000_000;
/// How many clients are asked at once. Traffic waits for no more than these.
const BATCH: usize = 64;
/// How long a listing waits for a client's task.
const DESCRIBE_TIMEOUT: Duration = Duration::from_secs(2);
/// Longer than a task waits for a server to take a cancel, and shorter than a peer waits for the outcome.
const ACT_TIMEOUT: Duration = Duration::from_secs(8);

pub fn new_id() -> u64 {
    fastrand::u64(IDS)
}

/// One row of `GET /clients`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ClientInfo {
    pub id: u64,
    /// The peer that has the client. `None` for the replica that was asked.
    pub replica: Option<String>,
    pub address: String,
    pub port: Option<u16>,
    pub tls: bool,
    pub user: String,
    pub connected_at: String,
    pub state: State,
    pub state_seconds: Option<f64>,
    /// How long it has had its server connection, or its oldest unsettled message.
    pub held_seconds: Option<f64>,
    pub memory_bytes: usize,
    #[serde(flatten)]
    pub details: Details,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(tag = "protocol", rename_all = "snake_case")]
pub enum Details {
    Postgres(PostgresDetails),
    Amqp(AmqpDetails),
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct PostgresDetails {
    pub database: String,
    pub application_name: String,
    /// The process id that the client was given at login.
    pub pid: i32,
    pub server_pid: Option<i32>,
    pub pinned: Option<String>,
    /// Without its literals.
    pub statement: Option<String>,
    /// `logical` or `physical`, for the console.
    #[serde(skip)]
    pub replication: Option<&'static str>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct AmqpDetails {
    pub vhost: String,
    pub connection_name: Option<String>,
    /// The queues that it consumes from.
    pub queues: Vec<String>,
    pub unsettled: usize,
    pub waiting: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "snake_case")]
#[value(rename_all = "snake_case")]
pub enum State {
    Idle,
    Waiting,
    Active,
    IdleInTransaction,
    Pinned,
    Recovering,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "snake_case")]
pub enum Protocol {
    Postgres,
    Amqp,
}

/// Selects the clients that match every field that is set. It is both a URL's query and a command's flags.
#[derive(Clone, Debug, Default, Serialize, Deserialize, clap::Args)]
#[serde(deny_unknown_fields)]
#[command(next_help_heading = "Filters")]
pub struct Filter {
    /// Only clients of this protocol
    #[arg(long, ignore_case = true)]
    pub protocol: Option<Protocol>,
    /// Only clients in this state
    #[arg(long, ignore_case = true)]
    pub state: Option<State>,
    /// Only this user's clients
    #[arg(long, value_name = "NAME")]
    pub user: Option<String>,
    /// Only clients of this Postgres database
    #[arg(long, value_name = "NAME")]
    pub database: Option<String>,
    /// Only clients with this application_name or AMQP connection name
    #[arg(long, value_name = "NAME", alias = "application-name")]
    #[serde(alias = "application_name")]
    pub application: Option<String>,
    /// Only clients at this IP address, or "unix" for those on a Unix socket
    #[arg(long, value_name = "IP")]
    pub address: Option<String>,
    /// Only clients of this AMQP virtual host
    #[arg(long, value_name = "NAME")]
    pub vhost: Option<String>,
    /// Only consumers of this AMQP queue
    #[arg(long, value_name = "NAME")]
    pub queue: Option<String>,
    /// Only the first N clients
    #[arg(long, value_name = "N")]
    pub limit: Option<usize>,
    /// `false` leaves out the peers' clients.
    #[arg(skip)]
    pub peers: Option<bool>,
}

/// What an operator does to a client.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Act {
    Kill,
    Cancel,
}

/// Why an [`Act`] had no effect.
#[derive(Debug)]
pub enum ActError {
    NoSuchClient,
    /// The client's task did not answer in time, and the request has been withdrawn.
    TimedOut,
    NothingToCancel(Box<ClientInfo>),
}

/// One replica's clients, in no order.
#[derive(Default)]
pub struct Listing {
    pub clients: Vec<ClientInfo>,
    /// How many clients are missing because their tasks did not answer in time.
    pub timed_out: usize,
}

/// What an operator asks of a client's task. The task drops the request if its client has gone.
pub struct Request {
    /// `None` only asks for the description.
    act: Option<Act>,
    answer: oneshot::Sender<ClientInfo>,
}

impl Request {
    pub fn is_awaited(&self) -> bool {
        !self.answer.is_closed()
    }

    /// Takes the client's description, and returns what the task must do to the client. A request that has been
    /// withdrawn does nothing, since the operator has been told so.
    pub fn answer(self, client: ClientInfo) -> Option<Act> {
        self.answer.send(client).ok().and(self.act)
    }
}

/// The clients that `filter` selects among `keys`, each of which `send` can reach.
pub async fn describe_all<Key: Copy>(keys: Vec<Key>, filter: &Filter, send: impl Fn(Key, Request)) -> Listing {
    let mut listing = Listing::default();
    for batch in keys.chunks(BATCH) {
        let answers = batch.iter().map(|key| ask(None, DESCRIBE_TIMEOUT, |request| send(*key, request)));
        for answer in join_all(answers).await {
            match answer {
                Ok(client) if filter.selects(&client) => listing.clients.push(client),
                Err(ActError::TimedOut) => listing.timed_out += 1,
                _ => {}
            }
        }
    }
    listing
}

/// Has the task that `send` reaches carry out `act`. Returns its client as it was before.
pub async fn act(act: Act, send: impl FnOnce(Request)) -> Result<ClientInfo, ActError> {
    match ask(Some(act), ACT_TIMEOUT, send).await? {
        client if act == Act::Cancel && !client.has_statement() => Err(ActError::NothingToCancel(client.into())),
        client => Ok(client),
    }
}

async fn ask(act: Option<Act>, limit: Duration, send: impl FnOnce(Request)) -> Result<ClientInfo, ActError> {
    let (answer, mut answered) = oneshot::channel();
    send(Request { act, answer });
    if let Ok(outcome) = timeout(limit, &mut answered).await {
        return outcome.map_err(|_| ActError::NoSuchClient);
    }
    // The task may be answering at this very moment. Once the channel is closed, it either has or never will.
    answered.close();
    answered.try_recv().map_err(|_| ActError::TimedOut)
}

/// To the millisecond.
pub fn seconds(since: Instant, now: Instant) -> f64 {
    now.saturating_duration_since(since).as_millis() as f64 / 1000.0
}

impl ClientInfo {
    /// A client of this replica that is idle, and holds nothing.
    pub fn new(id: u64, address: ClientAddress, tls: bool, user: &[u8], connected: Instant, details: Details) -> Self {
        Self {
            id,
            replica: None,
            address: address.to_string(),
            port: address.port(),
            tls,
            user: String::from_utf8_lossy(user).into(),
            connected_at: Timestamp(connected).to_string(),
            state: State::Idle,
            state_seconds: None,
            held_seconds: None,
            memory_bytes: 0,
            details,
        }
    }

    /// Whether it waits for the result of a Postgres statement.
    fn has_statement(&self) -> bool {
        let is_busy = matches!(self.state, State::Waiting | State::Active | State::Recovering);
        is_busy && matches!(self.details, Details::Postgres(_))
    }

    /// The longest holder first, then whoever has waited longest, and idle clients last.
    pub fn order(&self, other: &Self) -> Ordering {
        let rank = |it: &Self| (it.held_seconds, it.state != State::Idle, it.state_seconds);
        rank(other).partial_cmp(&rank(self)).unwrap_or(Ordering::Equal).then(self.id.cmp(&other.id))
    }
}

impl std::fmt::Display for ClientInfo {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let (place, within, name) = match &self.details {
            Details::Postgres(it) => ("database", &it.database, it.application_name.as_str()),
            Details::Amqp(it) => ("virtual host", &it.vhost, it.connection_name.as_deref().unwrap_or_default()),
        };
        let name = if name.is_empty() { String::new() } else { format!("{name:?}, ") };
        write!(f, "client {} ({name}user {:?} on {place} {within:?}, from {})", self.id, self.user, self.address)
    }
}

impl Filter {
    /// Whether any client of `protocol` could match.
    pub fn includes(&self, protocol: Protocol) -> bool {
        let names_the_other = match protocol {
            Protocol::Postgres => self.vhost.is_some() || self.queue.is_some(),
            Protocol::Amqp => self.database.is_some(),
        };
        !names_the_other && self.protocol.is_none_or(|wanted| wanted == protocol)
    }

    fn selects(&self, client: &ClientInfo) -> bool {
        let is = |wanted: &Option<String>, actual: &str| wanted.as_deref().is_none_or(|wanted| wanted == actual);
        let has_details = match &client.details {
            Details::Postgres(it) => is(&self.database, &it.database) && is(&self.application, &it.application_name),
            Details::Amqp(it) => {
                is(&self.vhost, &it.vhost)
                    && is(&self.application, it.connection_name.as_deref().unwrap_or_default())
                    && self.queue.as_ref().is_none_or(|queue| it.queues.contains(queue))
            }
        };
        has_details
            && is(&self.user, &client.user)
            && is(&self.address.as_deref().map(canonical_address), &client.address)
            && self.state.is_none_or(|state| state == client.state)
    }
}

/// An IPv6 address has many spellings.
fn canonical_address(text: &str) -> String {
    text.parse::<IpAddr>().map_or_else(|_| text.into(), |ip| ip.to_canonical().to_string())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_kill_that_has_timed_out_is_not_carried_out_later() {
        let mut unread = None;
        let outcome = ask(Some(Act::Kill), Duration::ZERO, |request| unread = Some(request)).await;
        assert!(matches!(outcome, Err(ActError::TimedOut)));

        let details = Details::Postgres(PostgresDetails::default());
        let client = ClientInfo::new(1, ClientAddress::Unix { uid: 0 }, false, b"app", Instant::now(), details);
        assert_eq!(unread.unwrap().answer(client), None);
        assert!(matches!(act(Act::Kill, drop).await, Err(ActError::NoSuchClient)));
    }
}
