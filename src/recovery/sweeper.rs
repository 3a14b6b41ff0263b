//! Keeps one `[[recovery]]` running, and reports on it.
//!
//! Its connection stays open between sweeps, because losing that is how it learns of an outage
//! that no client was there to see.

use std::convert::Infallible;
use std::mem::replace;
use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use fastrand::Rng;
use metrics::counter;
use parking_lot::Mutex;
use serde::Serialize;
use tokio::time::{sleep, sleep_until, timeout};

use super::rota::Rota;
use super::session::Kind;
use super::{Fault, Outcome, Plan, Session, Sweep, Tally};
use crate::config::{self, Recovery, Settings};
use crate::health::{EventKind, Health, Moment};

const PING_INTERVAL: Duration = Duration::from_secs(2);
/// A URL may lead through this very riprap, and then the pause holds the job that it waits for.
const LONGEST_SETTLING: Duration = Duration::from_secs(5);

#[derive(Clone, Debug, Default, Serialize)]
pub struct Status {
    pub name: String,
    pub last_run: Option<Moment>,
    /// None while there is no connection, since a sweep then runs as soon as there is one.
    pub next_run: Option<Moment>,
    /// Of the latest sweep, so far.
    #[serde(flatten)]
    pub tally: Tally,
    pub recovered_total: u64,
    /// None once a sweep has run without a fault.
    pub last_error: Option<String>,
}

#[derive(Clone)]
pub struct Sweeper {
    plan: Arc<Plan>,
    health: Arc<Health>,
    status: Arc<Mutex<Status>>,
    /// Held during each job's transaction. It is fair, so whoever asks for it comes before the next job.
    job_in_hand: Arc<tokio::sync::Mutex<()>>,
}

/// What outlives a connection and a pause.
struct Memory {
    rota: Rota,
    passed: usize,
    /// How the latest dial failed, if it did.
    trouble: Option<EventKind>,
}

impl Sweeper {
    /// Reads the files that the settings name, and opens no socket.
    pub fn new(recovery: &Recovery, settings: &Settings, health: Arc<Health>) -> Result<Self, config::Error> {
        let status = Arc::new(Mutex::new(Status { name: recovery.name.clone(), ..Status::default() }));
        Ok(Self { plan: Arc::new(Plan::new(recovery, settings)?), health, status, job_in_hand: Arc::default() })
    }

    /// Changes with what it takes from outside its own section.
    pub fn fingerprint(&self) -> u64 {
        self.plan.database.fingerprint
    }

    pub fn status(&self) -> Status {
        self.status.lock().clone()
    }

    /// Sweeps until `stop`, and then finishes the job in hand.
    pub async fn serve(self, stop: impl Future<Output = ()> + Send) {
        // An alert on a counter's increase misses the first one unless the series starts at 0.
        for (jobs, sweeps) in [("recovered", "ok"), ("failed", "failed")] {
            self.count_jobs(jobs, 0);
            self.count_sweeps(sweeps, 0);
        }
        let rota = Rota::new(self.plan.recovery.every, Instant::now(), Rng::new());
        let mut memory = Memory { rota, passed: 0, trouble: None };
        let unless_paused = async {
            loop {
                self.until_paused_is(false).await;
                let pause = async {
                    self.until_paused_is(true).await;
                    self.settled().await;
                };
                interrupt(pause, self.keep_connected(&mut memory)).await;
                self.status.lock().next_run = None;
            }
        };
        let stop = async {
            stop.await;
            drop(self.job_in_hand.lock().await);
        };
        interrupt(stop, unless_paused).await;
    }

    /// During a pause, waits until the job in hand is finished or given up. No other will be begun.
    pub async fn settled(&self) {
        let _ = timeout(LONGEST_SETTLING, self.job_in_hand.lock()).await;
    }

    async fn until_paused_is(&self, wanted: bool) {
        let _ = self.health.changes().wait_for(|()| self.health.is_paused() == wanted).await;
    }

    async fn keep_connected(&self, memory: &mut Memory) -> Infallible {
        loop {
            let pause = match self.plan.database.primary().await {
                Ok(session) => {
                    if memory.trouble.take().is_some() {
                        self.raise(EventKind::ConnectionRestored, "the sweep has reached its database".into());
                    }
                    memory.rota.connected(Instant::now());
                    self.keep_sweeping(session, memory).await
                }
                Err(fault) => self.cannot_connect(&fault, memory),
            };
            self.status.lock().next_run = None;
            sleep(pause).await;
        }
    }

    /// Gives the pause before the next dial.
    fn cannot_connect(&self, fault: &Fault, Memory { rota, trouble, .. }: &mut Memory) -> Duration {
        let (is_refusal, now) = (fault.kind != Kind::Lost, Instant::now());
        let kind = if is_refusal { EventKind::Error } else { EventKind::ConnectionFailed };
        if trouble.replace(kind) != Some(kind) {
            self.raise(kind, format!("the sweep cannot connect, and will keep trying: {fault}"));
        }
        self.status.lock().last_error = Some(format!("cannot connect: {fault}"));
        if rota.due <= now {
            self.count_sweeps("failed", 1);
            rota.missed(now);
        }
        rota.lost(is_refusal)
    }

    /// Returns when the connection is lost, with the pause before the next dial.
    async fn keep_sweeping(&self, mut session: Session, Memory { rota, passed, .. }: &mut Memory) -> Duration {
        let mut outage_ends = pin!(self.outage_ends());
        loop {
            self.status.lock().next_run = Some(Moment(rota.due));
            tokio::select! {
                () = sleep_until(rota.due.into()) => {}
                () = session.until_lost(PING_INTERVAL) => return rota.lost(false),
                () = &mut outage_ends => {
                    outage_ends.set(self.outage_ends());
                    rota.outage_ended(Instant::now());
                }
            }
            let outcome = self.sweep(&session, passed).await;
            self.conclude(outcome.as_ref().err());
            match outcome {
                Err(fault) if fault.kind != Kind::Statement => return rota.cut(Instant::now()),
                _ => rota.swept(Instant::now()),
            }
        }
    }

    async fn outage_ends(&self) {
        let mut changes = self.health.changes();
        for is_down in [true, false] {
            let _ = changes.wait_for(|()| self.health.has_outage() == is_down).await;
        }
    }

    /// Fails if any job did.
    async fn sweep(&self, session: &Session, passed: &mut usize) -> Result<(), Fault> {
        self.status.lock().last_run = Some(Moment(Instant::now()));
        self.status.lock().tally = Tally::default();
        let mut sweep = Sweep::begin(session, &self.plan.recovery, passed).await?;
        let mut first_failure = None;
        loop {
            self.status.lock().tally = sweep.tally;
            let _in_hand = self.job_in_hand.lock().await;
            match sweep.next().await? {
                Some((job, Outcome::Recovered)) => {
                    self.status.lock().recovered_total += 1;
                    self.count_jobs("recovered", 1);
                    self.raise(EventKind::JobRecovered, format!("recovered job {job}"));
                }
                Some((job, Outcome::Failed(fault))) => {
                    self.count_jobs("failed", 1);
                    first_failure.get_or_insert_with(|| fault.during(format_args!("job {job}")));
                }
                Some((_, Outcome::Skipped)) => {}
                None => return first_failure.map_or(Ok(()), Err),
            }
        }
    }

    fn conclude(&self, fault: Option<&Fault>) {
        self.count_sweeps(if fault.is_some() { "failed" } else { "ok" }, 1);
        let error = fault.map(Fault::to_string);
        let before = replace(&mut self.status.lock().last_error, error.clone());
        if let Some(error) = error.filter(|error| Some(error) != before.as_ref()) {
            self.raise(EventKind::Error, format!("the sweep failed: {error}"));
        }
    }

    fn raise(&self, kind: EventKind, message: String) {
        self.health.raise(kind, &self.plan.recovery.name, message);
    }

    fn count_jobs(&self, result: &'static str, jobs: u64) {
        let sweep = self.plan.recovery.name.clone();
        counter!("riprap_recovery_jobs_total", "sweep" => sweep, "result" => result).increment(jobs);
    }

    fn count_sweeps(&self, result: &'static str, sweeps: u64) {
        let sweep = self.plan.recovery.name.clone();
        counter!("riprap_recovery_sweeps_total", "sweep" => sweep, "result" => result).increment(sweeps);
    }
}

/// Looks at `signal` first, so that `work` takes no further step once it has come.
async fn interrupt(signal: impl Future<Output = ()>, work: impl Future<Output = Infallible>) {
    tokio::select! {
        biased;
        () = signal => {}
        never = work => match never {},
    }
}
