//! One running riprap: its gateways, workers and health, and how it serves, pauses, reloads and stops.

mod accepting;
mod gateways;
mod listeners;
mod pause;
mod prepared;
mod supervisor;
mod takeover;

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use accepting::Accepting;
use futures_util::future::join_all;
use gateways::Gateways;
pub use listeners::Listeners;
use listeners::Service;
use parking_lot::Mutex;
pub use pause::PauseError;
use pause::{Pause, PausedDatabase};
use prepared::Prepared;
pub use prepared::{SetupError, load};
use serde::Serialize;
use supervisor::Supervisor;
use tokio::task::{JoinError, JoinSet};
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;
use tracing::{info, warn};

use crate::amqp::parking::{DeadLetterStatus, Replayed};
use crate::config::{Deployment, Inputs, Settings};
use crate::forward::{self, Forwarder};
use crate::health::clients::{Act, ActError, ClientInfo, Filter, Listing};
use crate::health::{DependencyStatus, EventKind, Health, Problem, Timestamp};
use crate::net::takeover::CancelSockets;
use crate::net::{Incoming, within};
use crate::postgres::wire::backend::CancelKey;
use crate::recovery::{self, Sweeper};
use crate::{amqp, postgres};

/// How long clients that are cut off get to read why.
const LINGER: Duration = Duration::from_millis(100);
/// After a signal, how long the last client to log in gets to begin its work. New clients may be waiting for the next riprap.
const RESTART_GRACE: Duration = Duration::from_secs(1);

pub struct Replica {
    /// Locked for the whole of a reload.
    inputs: Mutex<Inputs>,
    settings: Mutex<Arc<Settings>>,
    /// Shared by all parts, so that a consumer's failure can be attributed to a Postgres outage.
    pub health: Arc<Health>,
    gateways: Gateways,
    forwarders: Supervisor<Forwarder>,
    sweepers: Supervisor<Sweeper>,
    started: Instant,
    pause: Arc<Pause>,
    shutdown: CancellationToken,
    accepting: Accepting,
}

/// The keys whose values, or whose files' contents, differ from before.
#[derive(Serialize)]
pub struct Reloaded {
    changed: Vec<String>,
    /// These keep their old values.
    needs_restart: Vec<String>,
}

/// Whether a replica is serving, paused or stopping.
#[derive(Serialize)]
pub struct State {
    state: &'static str,
    paused_until: Option<Timestamp>,
    paused_databases: Vec<PausedDatabase>,
}

/// A replica as `/status` shows it.
#[derive(Serialize)]
pub struct Status {
    version: &'static str,
    now: Timestamp,
    started_at: Timestamp,
    #[serde(flatten)]
    state: State,
    postgres: Option<postgres::Status>,
    amqp: Option<amqp::Status>,
    dependencies: Vec<DependencyStatus>,
    forwards: Vec<forward::Status>,
    dead_letter_queues: Vec<DeadLetterStatus>,
    sweeps: Vec<recovery::Status>,
    event_counts: BTreeMap<&'static str, u64>,
}

impl Replica {
    /// Reads the files that the settings name, and opens no socket. A reload reads `inputs` again.
    pub fn new(inputs: Inputs, settings: Settings) -> Result<Arc<Self>, SetupError> {
        let health = Health::new();
        let mut prepared = Prepared::new(settings, &health)?;
        let gateways = Gateways::new(prepared.postgres.take(), prepared.amqp.take(), &health);
        let pause = Pause::new(health.clone(), gateways.postgres().cloned());
        let (inputs, settings, started) = (Mutex::new(inputs), Mutex::new(prepared.settings.clone()), Instant::now());
        let (forwarders, sweepers, shutdown, accepting) = Default::default();
        let replica =
            Self { inputs, settings, health, gateways, forwarders, sweepers, started, pause, shutdown, accepting };
        replica.apply(prepared);
        Ok(Arc::new(replica))
    }

    /// The current settings. A key that needs a restart has the value that it had at the start.
    pub fn settings(&self) -> Arc<Settings> {
        self.settings.lock().clone()
    }

    pub fn state(&self) -> State {
        let paused_until = self.pause.end().map(Timestamp);
        let state = match paused_until {
            _ if self.is_stopping() => "stopping",
            Some(_) => "paused",
            None => "serving",
        };
        State { state, paused_until, paused_databases: self.pause.databases() }
    }

    pub fn status(&self) -> Status {
        Status {
            version: env!("CARGO_PKG_VERSION"),
            now: Timestamp(Instant::now()),
            started_at: Timestamp(self.started),
            state: self.state(),
            postgres: self.postgres().map(postgres::Gateway::status),
            amqp: self.gateways.amqp().map(amqp::Gateway::status),
            dependencies: self.health.dependencies(),
            forwards: self.forwarders.workers().iter().map(Forwarder::status).collect(),
            dead_letter_queues: self.dead_letter_queues(),
            sweeps: self.sweepers.workers().iter().map(Sweeper::status).collect(),
            event_counts: self.health.events.totals(),
        }
    }

    pub fn dead_letter_queues(&self) -> Vec<DeadLetterStatus> {
        let consumed = self.gateways.amqp().into_iter().flat_map(amqp::Gateway::dead_letter_queues);
        let forwarders = self.forwarders.workers();
        DeadLetterStatus::merge(consumed.chain(forwarders.iter().flat_map(Forwarder::dead_letter_queues)))
    }

    /// Replays the dead-letter queue of `queue`, if a consumer or a forward has made this replica watch that.
    pub async fn replay(&self, vhost: &str, queue: &str) -> Option<Replayed> {
        for forwarder in self.forwarders.workers() {
            if let Some(replayed) = forwarder.replay(vhost, queue).await {
                return Some(replayed);
            }
        }
        self.gateways.amqp()?.replay(vhost, queue).await
    }

    /// Has the message that keeps killing the consumer of `queue` parked. Returns how many crashes it has had.
    pub fn unblock(&self, vhost: &str, queue: &str) -> Option<u32> {
        let crashes = self.gateways.amqp()?.unblock(vhost, queue)?;
        self.health.problems.forget(&Problem::queue_blocked(vhost, queue));
        self.health.raise(EventKind::Maintenance, queue, "an operator has had its blocking message parked".into());
        Some(crashes)
    }

    /// Executes a peer's cancel, and says whether its client is here. It is never passed on again.
    pub async fn cancel(&self, pid: i32, secret: i32) -> bool {
        let Some(gateway) = self.postgres() else { return false };
        gateway.cancel(CancelKey { pid, secret }).await
    }

    pub fn postgres(&self) -> Option<&postgres::Gateway> {
        self.gateways.postgres()
    }

    pub async fn clients(&self, filter: &Filter) -> Listing {
        self.gateways.clients(filter).await
    }

    /// Acts on one of this replica's clients for an operator. Returns the client as it was.
    pub async fn act(&self, id: u64, act: Act) -> Result<ClientInfo, ActError> {
        let client = self.gateways.act(id, act).await?;
        let (kind, done) = match act {
            Act::Kill => (EventKind::ClientKilled, "ended"),
            Act::Cancel => (EventKind::StatementCancelled, "cancelled the statement of"),
        };
        self.health.raise(kind, "riprap", format!("an operator {done} {client}"));
        Ok(client)
    }

    /// Pauses `database`, or else everything, for `span` from now. Returns when the servers are quiet. Dropping the
    /// future ends no pause.
    pub async fn pause(&self, span: Duration, database: Option<&str>) -> Result<(), PauseError> {
        // No pause holds a predecessor's clients, so the servers are not quiet until it has exited.
        let predecessors = self.postgres().map(postgres::Gateway::predecessors);
        let quiet = async {
            join_all(predecessors.map(CancelSockets::until_closed)).await;
            join_all(self.sweepers.workers().iter().filter(|it| it.is_paused()).map(Sweeper::finish_job)).await;
            join_all(self.postgres().map(|gateway| gateway.quiet(database))).await;
        };
        self.pause.begin(database, span, quiet).await.map_err(|error| match error {
            PauseError::StillBusy if predecessors.is_some_and(|it| !it.names().is_empty()) => {
                PauseError::PredecessorRunning
            }
            other => other,
        })
    }

    /// Ends the pause of `database`, or else every pause.
    pub fn resume(&self, database: Option<&str>) {
        self.pause.resume(database);
    }

    /// Replaces the server connections to `database`, or to all, as soon as no client has them.
    pub fn reconnect(&self, database: Option<&str>) {
        self.postgres().inspect(|gateway| gateway.reconnect(database.map(str::as_bytes)));
        let database = database.map(|database| format!(" to database {database:?}")).unwrap_or_default();
        self.health.raise(EventKind::Maintenance, "riprap", format!("replacing the server connections{database}"));
    }

    /// Reads the settings and the files that they name again, which blocks. An error changes nothing.
    pub fn reload(&self) -> Result<Reloaded, SetupError> {
        let outcome = self.try_reload(&self.inputs.lock());
        match &outcome {
            Ok(Reloaded { changed, needs_restart }) => {
                info!(changed = changed.join(", "), "reloaded");
                if !needs_restart.is_empty() {
                    warn!(keys = needs_restart.join(", "), "these keys need a restart, and keep their old values");
                }
                self.log_warnings();
            }
            Err(error) => self.health.raise(EventKind::Error, "riprap", format!("the reload changed nothing: {error}")),
        }
        count_reloads(if outcome.is_ok() { "ok" } else { "failed" }, 1);
        outcome
    }

    /// About the files that the settings name.
    pub fn warnings(&self) -> Vec<String> {
        self.postgres().map(postgres::Gateway::warnings).unwrap_or_default()
    }

    pub fn log_warnings(&self) {
        for warning in self.settings().advice(Deployment::default()).into_iter().chain(self.warnings()) {
            warn!("{warning}");
        }
    }

    fn try_reload(&self, inputs: &Inputs) -> Result<Reloaded, SetupError> {
        let (before, mut settings) = (self.settings(), load(inputs)?);
        let needs_restart = settings.keep_fixed(&before);
        let changed = settings.changes_from(&before);
        self.apply(Prepared::new(settings, &self.health)?);
        Ok(Reloaded { changed, needs_restart })
    }

    fn apply(&self, Prepared { settings, postgres, amqp, dependencies, forwarders, sweepers }: Prepared) {
        self.health.set_dependencies(dependencies);
        self.health.peers().configure(settings.admin.as_ref());
        self.gateways.apply(postgres, amqp);
        self.postgres().inspect(|gateway| gateway.console().set_token(settings.admin_token()));
        self.forwarders.replace(forwarders, settings.runtime.shutdown_timeout.get());
        self.sweepers.replace(sweepers, settings.runtime.shutdown_timeout.get());
        *self.settings.lock() = settings;
    }

    /// Begins the shutdown, and tells load balancers to send no more clients.
    pub fn stop(&self) {
        self.shutdown.cancel();
    }

    pub fn is_stopping(&self) -> bool {
        self.shutdown.is_cancelled()
    }

    /// The connections to the admin listener.
    pub fn admin_connections(&self, listeners: &Listeners) -> Incoming {
        self.accepting.incoming(listeners, Service::Admin)
    }

    /// Serves until the shutdown, and then until the work in progress is done. Fails if a part panics.
    pub fn serve(self: Arc<Self>, listeners: Listeners) -> impl Future<Output = Result<(), JoinError>> {
        // An alert on a counter's increase misses the first one unless the series starts at 0.
        ["ok", "failed"].into_iter().for_each(|result| count_reloads(result, 0));
        let mut background = JoinSet::<Infallible>::new();
        background.spawn(self.health.clone().keep_probing());
        background.spawn(self.pause.clone().expire());
        let mut parts = JoinSet::new();
        let incoming = |service| self.accepting.incoming(&listeners, service);
        let (postgres, amqp) = (incoming(Service::Postgres), incoming(Service::Amqp));
        let has_successor = listeners.all().iter().any(|listener| listener.is_from_systemd());
        background.spawn(takeover::run(self.clone(), listeners));
        self.gateways.serve(postgres, amqp, &mut parts);
        parts.spawn(self.forwarders.clone().serve(Forwarder::serve));
        parts.spawn(self.sweepers.clone().serve(Sweeper::serve));
        async move {
            tokio::select! {
                Some(Err(panic)) = background.join_next() => Err(panic),
                outcome = self.drain_at_shutdown(parts, has_successor) => outcome,
            }
        }
    }

    async fn drain_at_shutdown(&self, mut parts: JoinSet<()>, has_successor: bool) -> Result<(), JoinError> {
        let delay = async {
            self.shutdown.cancelled().await;
            sleep(self.settings().runtime.shutdown_delay.get().unwrap_or_default()).await;
        };
        let has_successor = tokio::select! {
            Some(Err(panic)) = parts.join_next() => return Err(panic),
            () = self.accepting.until_taken_over() => true,
            () = delay => has_successor,
        };
        self.accepting.close_gateways();
        self.forwarders.stop();
        self.sweepers.stop();
        if has_successor {
            self.serve_remaining_clients().await;
        }

        let timeout = self.settings().runtime.shutdown_timeout;
        info!(%timeout, "letting the work in hand finish");
        self.gateways.drain(&mut parts);
        let finish = async {
            while parts.join_next().await.transpose()?.is_some() {}
            Ok(())
        };
        let outcome = within(timeout.get(), finish).await;
        if outcome.is_none() {
            warn!(%timeout, "shutdown_timeout has passed, so the work still in hand is cut off");
            self.gateways.amqp().inspect(|gateway| gateway.close_all());
            sleep(LINGER).await;
        }
        self.gateways.close().await;
        outcome.unwrap_or(Ok(()))
    }

    /// The listeners outlive this process, so a client that it has just accepted must not be turned away.
    async fn serve_remaining_clients(&self) {
        let gone = async {
            self.accepting.until_no_pending_logins().await;
            self.gateways.until_no_clients().await;
        };
        let signalled = async {
            self.shutdown.cancelled().await;
            self.accepting.until_no_pending_logins().await;
            sleep(RESTART_GRACE).await;
        };
        tokio::select! {
            () = gone => {}
            () = sleep(self.settings().runtime.takeover_grace.get().unwrap_or_default()) => {}
            () = signalled => {}
        }
    }
}

fn count_reloads(result: &'static str, reloads: u64) {
    metrics::counter!("riprap_reloads_total", "result" => result).increment(reloads);
}
