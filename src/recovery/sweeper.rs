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
use tokio_util::sync::CancellationToken;

use super::schedule::Schedule;
use super::{Counts, Fault, Outcome, Plan, Session, Sweep};
use crate::config::{self, Recovery, Settings, Target};
use crate::health::{EventKind, Health, Timestamp};

const PING_INTERVAL: Duration = Duration::from_secs(2);
/// How long a pause waits for the current job. A URL may lead through this riprap, which then holds the job.
const MAX_JOB_WAIT: Duration = Duration::from_secs(5);

#[derive(Clone, Debug, Default, Serialize)]
pub struct Status {
    name: String,
    last_run: Option<Timestamp>,
    /// None while there is no connection, since a sweep then runs as soon as there is one.
    next_run: Option<Timestamp>,
    /// Of the latest sweep, so far.
    #[serde(flatten)]
    counts: Counts,
    recovered_total: u64,
    /// None once a sweep has run without a fault.
    last_error: Option<String>,
}

#[derive(Clone)]
pub struct Sweeper {
    plan: Arc<Plan>,
    health: Arc<Health>,
    status: Arc<Mutex<Status>>,
    /// Held during each job's transaction. It is fair, so whoever asks for it comes before the next job.
    job_lock: Arc<tokio::sync::Mutex<()>>,
}

/// The state that is kept across connections and pauses.
struct State {
    schedule: Schedule,
    offset: usize,
    /// How the latest dial failed, if it did.
    dial_error: Option<EventKind>,
}

impl Sweeper {
    /// Reads the files that the settings name, and opens no socket.
    pub fn new(recovery: &Recovery, settings: &Settings, health: Arc<Health>) -> Result<Self, config::Error> {
        let status = Arc::new(Mutex::new(Status { name: recovery.name.clone(), ..Status::default() }));
        Ok(Self { plan: Arc::new(Plan::new(recovery, settings)?), health, status, job_lock: Arc::default() })
    }

    /// A hash of the settings that it takes from outside its own section.
    pub fn fingerprint(&self) -> u64 {
        self.plan.database.fingerprint()
    }

    pub fn status(&self) -> Status {
        self.status.lock().clone()
    }

    /// Sweeps until `stop`, and then finishes the current job.
    pub async fn serve(self, stop: CancellationToken) {
        // An alert on a counter's increase misses the first one unless the series starts at 0.
        for (jobs, sweeps) in [("recovered", "ok"), ("failed", "failed")] {
            self.count_jobs(jobs, 0);
            self.count_sweeps(sweeps, 0);
        }
        let schedule = Schedule::new(self.plan.recovery.every, Instant::now(), Rng::new());
        let mut state = State { schedule, offset: 0, dial_error: None };
        let unless_paused = async {
            loop {
                self.until_paused_is(false).await;
                let pause = async {
                    self.until_paused_is(true).await;
                    self.finish_job().await;
                };
                interrupt(pause, self.keep_connected(&mut state)).await;
                self.status.lock().next_run = None;
            }
        };
        let stop = async {
            stop.cancelled().await;
            drop(self.job_lock.lock().await);
        };
        interrupt(stop, unless_paused).await;
    }

    /// Whether an operator has paused riprap, or the database that the URL names.
    pub fn is_paused(&self) -> bool {
        self.health.paused().covers(self.plan.database.name().as_bytes())
    }

    /// During a pause, waits for the current job. No other job will begin.
    pub async fn finish_job(&self) {
        let _ = timeout(MAX_JOB_WAIT, self.job_lock.lock()).await;
    }

    async fn until_paused_is(&self, wanted: bool) {
        let _ = self.health.changes().wait_for(|()| self.is_paused() == wanted).await;
    }

    async fn keep_connected(&self, state: &mut State) -> Infallible {
        loop {
            let pause = match self.plan.database.connect(Target::Primary).await {
                Ok(session) => {
                    if state.dial_error.take().is_some() {
                        self.raise(EventKind::ConnectionRestored, "the sweep has reached its database".into());
                    }
                    state.schedule.connected(Instant::now());
                    self.keep_sweeping(session, state).await
                }
                Err(fault) => self.cannot_connect(&fault, state),
            };
            self.status.lock().next_run = None;
            sleep(pause).await;
        }
    }

    /// Gives the pause before the next dial.
    fn cannot_connect(&self, fault: &Fault, State { schedule, dial_error, .. }: &mut State) -> Duration {
        let (is_refusal, now) = (!fault.is_lost(), Instant::now());
        let kind = if is_refusal { EventKind::Error } else { EventKind::ConnectionFailed };
        if dial_error.replace(kind) != Some(kind) {
            self.raise(kind, format!("the sweep cannot connect, and will keep trying: {fault}"));
        }
        self.status.lock().last_error = Some(format!("cannot connect: {fault}"));
        if schedule.due() <= now {
            self.count_sweeps("failed", 1);
            schedule.missed(now);
        }
        schedule.lost(is_refusal)
    }

    /// Returns when the connection is lost, with the pause before the next dial.
    async fn keep_sweeping(&self, mut session: Session, State { schedule, offset, .. }: &mut State) -> Duration {
        let mut outage_ends = pin!(self.outage_ends());
        loop {
            self.status.lock().next_run = Some(Timestamp(schedule.due()));
            tokio::select! {
                () = sleep_until(schedule.due().into()) => {}
                () = session.until_lost(PING_INTERVAL) => return schedule.lost(false),
                () = &mut outage_ends => {
                    outage_ends.set(self.outage_ends());
                    schedule.outage_ended(Instant::now());
                }
            }
            let outcome = self.sweep(&session, offset).await;
            self.report(outcome.as_ref().err());
            match outcome {
                Err(fault) if !fault.is_of_statement() => return schedule.interrupted(Instant::now()),
                _ => schedule.swept(Instant::now()),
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
    async fn sweep(&self, session: &Session, offset: &mut usize) -> Result<(), Fault> {
        self.status.lock().last_run = Some(Timestamp(Instant::now()));
        self.status.lock().counts = Counts::default();
        let mut sweep = Sweep::begin(session, &self.plan.recovery, offset).await?;
        let mut first_failure = None;
        loop {
            self.status.lock().counts = sweep.counts();
            let _job = self.job_lock.lock().await;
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

    fn report(&self, fault: Option<&Fault>) {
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
