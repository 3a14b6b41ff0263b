//! What lets a process id mean a client: as the caller of `pg_cancel_backend` or `pg_terminate_backend`, and as their target.
//!
//! The caller's statement is held while its targets are located, and then [rewritten](rewrite). If a target is at work on
//! a backend, that backend is reserved for it and the server signals it. Otherwise the server only checks the caller's
//! right, and tells riprap through a warning to interrupt the target's session.

mod rewrite;

use std::sync::Arc;
use std::time::{Duration, Instant};

use rewrite::Plan;
pub use rewrite::Rewritten;
use serde::{Deserialize, Serialize};

use super::client::Event;
use super::loss::Cause;
use super::state::SessionState;
use crate::postgres::sql::{Interrupt, Pid, SignalCall, integer};
use crate::postgres::wire::{Notice, SqlState, frontend};

/// The ids that clients get at login. They are above any real one: Linux ends at 2²², and the BSDs below that.
pub const LOGIN_IDS: std::ops::RangeInclusive<i32> = 1 << 30..=i32::MAX;

/// How long a client that was located for a termination takes the end of its backend for that termination.
const TERMINATION_WINDOW: Duration = Duration::from_secs(5);
/// How many calls that have been sent are remembered. A portal may run long after it was bound.
const MAX_SENT: usize = 128;

/// Which client is to be interrupted, and how.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Address {
    pub id: i32,
    pub interrupt: Interrupt,
}

/// Where a client is. Replicas exchange it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Location {
    pub user: Box<[u8]>,
    pub cluster: String,
    /// When its server started.
    pub server: Box<[u8]>,
    /// The backend to signal, which no other client will ever get.
    pub backend: Option<i32>,
}

/// A client that a caller has located.
pub struct Target {
    pub id: i32,
    pub location: Location,
    pub is_in_same_cluster: bool,
    pub is_on_peer: bool,
}

/// Costs a client that never uses a process id one pointer.
#[derive(Default)]
pub struct ProcessIds(Option<Box<State>>);

#[derive(Default)]
struct State {
    /// For the message that is held.
    lookup: Option<Lookup>,
    sent: Vec<SentCall>,
    terminated_until: Option<Instant>,
    /// The backends that are reserved for this client see from it that the client is still there.
    presence: Arc<()>,
}

struct Lookup {
    addresses: Vec<Address>,
    targets: Option<Vec<Target>>,
}

struct SentCall {
    address: Address,
    plan: Plan,
    is_on_peer: bool,
    delivery: Delivery,
}

/// Whether riprap interrupts the target when the call's warning comes.
#[derive(Clone, Copy, PartialEq)]
enum Delivery {
    /// A caller can forge that warning, so riprap's own query must first confirm that it could have the right.
    Unconfirmed,
    Due,
    No,
}

impl ProcessIds {
    fn state(&mut self) -> &mut State {
        self.0.get_or_insert_default()
    }

    pub(super) fn presence(&mut self) -> &Arc<()> {
        &self.state().presence
    }

    /// Starts to locate the clients at `addresses`, and gives the event that does so. `None` if that has begun before.
    pub(super) fn locate(&mut self, addresses: Vec<Address>) -> Option<Event> {
        let lookup = &mut self.state().lookup;
        if lookup.as_ref().is_some_and(|lookup| lookup.addresses == addresses) {
            return None;
        }
        *lookup = Some(Lookup { addresses: addresses.clone(), targets: None });
        Some(Event::Locate(addresses.into()))
    }

    pub(super) fn located(&mut self, targets: Vec<Target>) {
        if let Some(lookup) = &mut self.state().lookup {
            lookup.targets = Some(targets);
        }
    }

    #[inline]
    pub(super) fn has_lookup(&self) -> bool {
        self.0.as_ref().is_some_and(|state| state.lookup.is_some())
    }

    pub(super) fn is_located(&self) -> bool {
        self.0.as_ref().and_then(|state| state.lookup.as_ref()).is_some_and(|lookup| lookup.targets.is_some())
    }

    #[inline]
    pub(super) fn forget_lookup(&mut self) {
        self.0.iter_mut().for_each(|state| state.lookup = None);
    }

    /// The SQL that signals the located clients, for a caller whose connection leads to `backend` of `server`.
    pub(super) fn rewrite(
        &mut self,
        sql: &[u8],
        calls: Vec<(SignalCall, Address)>,
        caller: &SessionState,
        (backend, server): (i32, &[u8]),
        now: Instant,
    ) -> Option<Rewritten> {
        let state = self.state();
        let targets = state.lookup.take()?.targets?;
        // A verdict that has not come by now would be taken for the next one's.
        state.sent.retain(|call| call.delivery != Delivery::Unconfirmed);
        let (mut planned, mut other_users) = (Vec::new(), Vec::new());
        for (call, address) in calls {
            let Some(Target { location, is_in_same_cluster, is_on_peer, .. }) =
                targets.iter().find(|it| it.id == address.id)
            else {
                continue;
            };
            let (is_own, is_same_server) = (address.id == caller.login.pid && !is_on_peer, *location.server == *server);
            if !(is_same_server || *is_in_same_cluster) {
                continue;
            }
            let backend = if is_own { Some(backend) } else { location.backend.filter(|_| is_same_server) };
            let plan = Plan { user: location.user.clone(), backend, marker: fastrand::i32(LOGIN_IDS) };
            let delivery = match (address.interrupt, backend) {
                (Interrupt::Cancel, Some(_)) => Delivery::No,
                _ if location.user == caller.config.user => Delivery::Due,
                _ => Delivery::Unconfirmed,
            };
            if delivery == Delivery::Unconfirmed {
                other_users.push(&*location.user);
            }
            if is_own && address.interrupt == Interrupt::Terminate {
                state.terminated_until = Some(now + TERMINATION_WINDOW);
            }
            planned.push((call, plan.clone()));
            state.sent.push(SentCall { address, plan, is_on_peer: *is_on_peer, delivery });
        }
        state.sent.drain(..state.sent.len().saturating_sub(MAX_SENT));
        let is_utf8 = caller.reported.get(b"client_encoding") == Some(b"UTF8");
        let confirmation = (!other_users.is_empty()).then(|| rewrite::confirmation(&caller.config.user, &other_users));
        (!planned.is_empty()).then(|| rewrite::rewrite(sql, &planned, is_utf8, confirmation))?
    }

    /// Takes the command tag of [`Rewritten::confirmation`].
    pub(super) fn confirm(&mut self, tag: &[u8]) {
        for call in self.state().sent.iter_mut().filter(|call| call.delivery == Delivery::Unconfirmed) {
            call.delivery = if tag == b"SELECT 1\0" { Delivery::Due } else { Delivery::No };
        }
    }

    /// Says whether `warning` is riprap's own, and gives the event that it calls for.
    pub(super) fn take_warning(&mut self, warning: &Notice) -> (bool, Option<Event>) {
        let Some(state) = self.0.as_mut().filter(|_| warning.field(Notice::ROUTINE) == b"pg_signal_backend") else {
            return (false, None);
        };
        let digits = warning.field(Notice::MESSAGE).split(|byte| !byte.is_ascii_digit());
        let Some(pid) = digits.filter_map(integer).next() else { return (false, None) };
        if let Some(call) = state.sent.iter_mut().find(|call| call.plan.marker == pid) {
            let is_due = std::mem::replace(&mut call.delivery, Delivery::No) == Delivery::Due;
            call.plan.backend = None;
            return (true, is_due.then_some(Event::Interrupt { address: call.address, is_on_peer: call.is_on_peer }));
        }
        // The target has left its backend since it was located, and the pool has closed that.
        (state.sent.iter().any(|call| call.plan.backend == Some(pid)), None)
    }

    /// The error to send in place of `error`, if a rewritten call raised it for want of the right.
    pub(super) fn denial(&self, error: &Notice) -> Option<Notice> {
        self.0.as_ref().and_then(|_| rewrite::denial(error))
    }

    /// Another client may be about to terminate this one's backend.
    pub(super) fn expect_termination(&mut self, now: Instant) {
        self.state().terminated_until = Some(now + TERMINATION_WINDOW);
    }

    /// Whether the loss of a server connection is the end of this client. A backend that is writing ends with no error.
    pub(super) fn is_terminated_by(&self, cause: &Cause, now: Instant) -> bool {
        let is_expected = self.0.as_ref().is_some_and(|state| state.terminated_until.is_some_and(|until| now < until));
        is_expected
            && match cause {
                Cause::Fatal(error) => error.code() == SqlState::ADMIN_SHUTDOWN,
                cause => matches!(cause, Cause::Disconnected),
            }
    }
}

/// What a terminated client is told.
pub(super) fn termination() -> Notice {
    Notice::fatal(SqlState::ADMIN_SHUTDOWN, "terminating connection due to administrator command")
}

/// Those of `calls` that name an id from a login, given the `parameters` of their Bind.
pub(super) fn addressed(calls: Vec<SignalCall>, parameters: Option<&[u8]>) -> Vec<(SignalCall, Address)> {
    let id = |pid| match pid {
        Pid::Constant(id) => Some(id),
        // An id has ten digits, so its length tells the binary formats from text.
        Pid::Parameter(index) => match frontend::values(parameters?)?.nth(index)?? {
            value if value.len() > 8 => integer(value),
            [0, 0, 0, 0, a, b, c, d] => Some(i32::from_be_bytes([*a, *b, *c, *d])),
            value => value.try_into().ok().map(i32::from_be_bytes),
        },
    };
    let address = |call: SignalCall| {
        let address = Address { id: id(call.pid).filter(|id| LOGIN_IDS.contains(id))?, interrupt: call.interrupt };
        Some((call, address))
    };
    calls.into_iter().filter_map(address).collect()
}
