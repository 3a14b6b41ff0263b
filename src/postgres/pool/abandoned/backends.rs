//! Decides, without I/O, when to ask about the backends that riprap has given up on, how to end them, and when they
//! have ended.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use crate::postgres::cluster::{Activity, BackendSignal, Process};
use crate::postgres::pool::scheduler::PoolId;
use crate::postgres::session::{CloseReason, InFlight};

/// The pause between two inspections starts at this, and doubles.
const FIRST_PAUSE: Duration = Duration::from_millis(50);
const MAX_PAUSE: Duration = Duration::from_secs(1);
/// While its socket is open, that will usually show the end.
const MAX_PAUSE_WHILE_OPEN: Duration = Duration::from_secs(5);
/// A backend that waits this long for its client will not hear that the client has gone.
const TERMINATE_AFTER: Duration = Duration::from_secs(1);
/// How long a backend counts, if the server will not tell about it and its socket stays open.
const MAX_UNKNOWN: Duration = Duration::from_secs(60);
/// How long a pause waits for a statement whose client has gone.
const MAX_FINISHING: Duration = Duration::from_secs(10);
const MAX_ASKED: usize = 1000;

pub type BackendId = u64;

/// When a backend's statement may be cancelled. A cancel that finds a commit waiting for a synchronous standby makes
/// the write visible, although no standby has it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Cancel {
    /// An operator has killed its client, so the backend is terminated too, in case it ignores the cancel.
    AndTerminate,
    /// The same, for a statement that may commit. It could catch a cancel and then commit, so it is terminated first.
    AfterTerminate,
    Always,
    IfAsynchronousOrUnwritten,
    /// If the server has no synchronous standbys.
    IfAsynchronous,
    /// If its transaction has written nothing.
    IfUnwritten,
    Never,
}

/// `T` holds the backend's share of the caps.
pub struct AbandonedBackends<T> {
    backends: BTreeMap<BackendId, Backend<T>>,
    /// The pools that have an inspection under way.
    inspecting: BTreeSet<PoolId>,
    last_id: BackendId,
}

struct Backend<T> {
    pool: PoolId,
    process: Option<Process>,
    cancel: Cancel,
    since: Instant,
    /// Its server was well, and it may be finishing a statement.
    is_finishing: bool,
    is_socket_open: bool,
    /// Since when every inspection has found it waiting for its client.
    waiting_since: Option<Instant>,
    has_ended: bool,
    due: Instant,
    pause: Duration,
    share: T,
}

/// One question to the server, about some of a pool's backends.
pub struct Inquiry {
    ids: Vec<BackendId>,
    pub backends: Vec<(Process, Option<BackendSignal>)>,
}

impl Cancel {
    /// A deadline never cancels. After a loss, a write is left to finish, and a read makes room for its second attempt.
    pub fn of(reason: &CloseReason, in_flight: InFlight, is_standby: bool) -> Self {
        match (reason, in_flight) {
            (CloseReason::Killed, InFlight::Nothing | InFlight::Uncommitted) => Self::AndTerminate,
            (CloseReason::Killed, _) => Self::AfterTerminate,
            (_, InFlight::Nothing | InFlight::Unbreakable) => Self::Never,
            (CloseReason::Abandoned, InFlight::Uncommitted) => Self::Always,
            (CloseReason::Abandoned, InFlight::Read) if is_standby => Self::Always,
            (CloseReason::Abandoned, InFlight::Read) => Self::IfAsynchronousOrUnwritten,
            (CloseReason::Abandoned, InFlight::Commit) => Self::IfAsynchronous,
            (CloseReason::Lost(_), InFlight::Uncommitted) => Self::Always,
            (CloseReason::Lost(_), InFlight::Read) => Self::IfUnwritten,
            _ => Self::Never,
        }
    }

    /// Whether it needs no inspection first.
    pub fn is_immediate(self) -> bool {
        matches!(self, Self::AndTerminate | Self::Always)
    }
}

impl<T> Default for AbandonedBackends<T> {
    fn default() -> Self {
        Self { backends: BTreeMap::new(), inspecting: BTreeSet::new(), last_id: 0 }
    }
}

impl<T> AbandonedBackends<T> {
    /// `share` gets the new backend's id.
    pub fn add(
        &mut self,
        (pool, process): (PoolId, Option<Process>),
        cancel: Cancel,
        is_finishing: bool,
        now: Instant,
        share: impl FnOnce(BackendId) -> T,
    ) {
        self.last_id += 1;
        let backend = Backend {
            pool,
            process,
            cancel,
            since: now,
            is_finishing,
            is_socket_open: true,
            waiting_since: None,
            has_ended: false,
            // A cancel that needs no inspection has been sent, and may well end the backend first.
            due: if cancel.is_immediate() { now + FIRST_PAUSE } else { now },
            pause: FIRST_PAUSE,
            share: share(self.last_id),
        };
        self.backends.insert(self.last_id, backend);
    }

    /// This proves nothing, since a middlebox may have closed the socket.
    pub fn socket_closed(&mut self, id: BackendId, now: Instant) {
        if let Some(backend) = self.backends.get_mut(&id) {
            (backend.is_socket_open, backend.due, backend.pause) = (false, now, FIRST_PAUSE);
        }
    }

    /// Whether a pause should wait for a backend of the pools that are wanted.
    pub fn is_any_finishing(&self, is_wanted: impl Fn(PoolId) -> bool, now: Instant) -> bool {
        self.backends.values().any(|backend| backend.is_finishing(now) && is_wanted(backend.pool))
    }

    /// Begins an inspection for each pool that is due one. During a pause, only what the pause waits for is asked about.
    pub fn begin_inspections(&mut self, is_paused: bool, now: Instant) -> Vec<PoolId> {
        let due = self.backends.values().filter(|it| it.due <= now && (!is_paused || it.is_finishing(now)));
        due.map(|backend| backend.pool).filter(|pool| self.inspecting.insert(*pool)).collect()
    }

    pub fn shares(&self, pool: PoolId) -> impl Iterator<Item = &T> {
        self.backends.values().filter(move |backend| backend.pool == pool).map(|backend| &backend.share)
    }

    /// It is about the backends that were abandoned before `began`. A later one may be on a later server.
    pub fn inquiry(&self, pool: PoolId, is_on_server: impl Fn(&T) -> bool, began: Instant, now: Instant) -> Inquiry {
        let asked = self.backends.iter().filter(|(_, it)| it.pool == pool && it.since <= began && !it.has_ended);
        let asked = asked.filter(|(_, it)| is_on_server(&it.share));
        let (ids, backends): (Vec<_>, Vec<_>) =
            asked.take(MAX_ASKED).map(|(id, it)| (*id, it.process.map(|process| (process, it.signal(now))))).unzip();
        Inquiry { ids, backends: backends.into_iter().flatten().collect() }
    }

    /// Takes the server's answer, and gives the backends that are to get a cancel request.
    pub fn answered(&mut self, inquiry: &Inquiry, activity: &Activity, now: Instant) -> Vec<&T> {
        let mut cancels = Vec::new();
        for (_, backend) in self.backends.iter_mut().filter(|(id, _)| inquiry.ids.binary_search(id).is_ok()) {
            let listed = backend.process.zip(activity.running.as_ref());
            let state = listed.map(|(process, running)| running.iter().find(|(pid, _)| *pid == process.pid));
            let waits_for_client = matches!(state, Some(Some((_, true))));
            backend.waiting_since = waits_for_client.then(|| backend.waiting_since.unwrap_or(now));
            let may_cancel = match backend.cancel {
                Cancel::AndTerminate | Cancel::AfterTerminate | Cancel::Always => true,
                Cancel::IfAsynchronous | Cancel::IfAsynchronousOrUnwritten => activity.is_asynchronous,
                Cancel::IfUnwritten | Cancel::Never => false,
            };
            backend.has_ended = match state {
                Some(running) => running.is_none(),
                None => !backend.is_socket_open || backend.since + MAX_UNKNOWN <= now,
            };
            if may_cancel && state != Some(None) {
                cancels.push(&backend.share);
            }
        }
        cancels
    }

    /// The backends that the inspection that `began` then was to terminate, and has not seen end.
    pub fn not_terminated(&self, pool: PoolId, began: Instant) -> impl Iterator<Item = &T> {
        let left = self.backends.values().filter(move |it| it.pool == pool && it.since <= began && !it.has_ended);
        left.filter(|it| it.cancel == Cancel::AfterTerminate).map(|it| &it.share)
    }

    /// Ends the inspection that `began` then. The next waits for a pause, unless something has happened meanwhile.
    pub fn end_inspection(&mut self, pool: PoolId, began: Instant, now: Instant) {
        self.inspecting.remove(&pool);
        for backend in self.backends.values_mut().filter(|it| it.pool == pool && it.due <= began) {
            let is_expected_to_close = backend.is_socket_open && backend.waiting_since.is_none();
            let pause = backend.pause.min(if is_expected_to_close { MAX_PAUSE_WHILE_OPEN } else { MAX_PAUSE });
            (backend.due, backend.pause) = (now + pause, pause * 2);
        }
    }

    /// Removes the backends that have ended, and those for which `is_elsewhere` says that their server is no longer in
    /// use. The former stay until the connection that asked about them has gone too.
    pub fn take_ended(&mut self, is_elsewhere: impl Fn(&T) -> bool) -> Vec<T> {
        let has_ended =
            |it: &Backend<T>| (it.has_ended && !self.inspecting.contains(&it.pool)) || is_elsewhere(&it.share);
        self.backends.extract_if(.., |_, backend| has_ended(backend)).map(|(_, backend)| backend.share).collect()
    }
}

impl<T> Backend<T> {
    fn is_finishing(&self, now: Instant) -> bool {
        self.is_finishing && now < self.since + MAX_FINISHING
    }

    /// When the path to a server heals, a delayed commit arrives along with the inspection. So a backend is terminated
    /// only once it has had time to read that.
    fn signal(&self, now: Instant) -> Option<BackendSignal> {
        if matches!(self.cancel, Cancel::AndTerminate | Cancel::AfterTerminate) {
            return Some(BackendSignal::Terminate);
        } else if self.waiting_since.is_some_and(|since| since + TERMINATE_AFTER <= now) {
            return Some(BackendSignal::TerminateIfItWaitsForClient);
        }
        matches!(self.cancel, Cancel::IfUnwritten | Cancel::IfAsynchronousOrUnwritten)
            .then_some(BackendSignal::CancelIfItHasNotWritten)
    }
}

impl Inquiry {
    pub fn is_empty(&self) -> bool {
        self.ids.is_empty()
    }
}
