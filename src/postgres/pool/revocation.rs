//! Decides, without I/O, which logged-in clients have lost their right to a pool.
//!
//! An administrator throws a user's clients out by changing the password and terminating every backend. A pool
//! outlives its backends, so it has to put the two together, in whichever order it notices them.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use crate::postgres::wire::{Notice, SqlState};

/// Backends that are terminated within this time of each other count as terminated together.
const TOGETHER: Duration = Duration::from_secs(10);
/// A pool that has had no backend for this long may have missed an administrator's attempt to terminate them all.
const UNOBSERVED_AFTER: Duration = Duration::from_secs(10);
/// A backend that still runs this long after another was terminated has been spared.
const SPARED_AFTER: Duration = Duration::from_millis(100);

static NEXT_CLIENT: AtomicU64 = AtomicU64::new(1);

/// An id above that of every earlier client. riprap's own checkouts use 0.
pub(super) fn next_client_id() -> u64 {
    NEXT_CLIENT.fetch_add(1, Ordering::Relaxed)
}

/// The clients that get no more connections.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Revocation {
    below: u64,
    cause: Cause,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Cause {
    Terminated,
    Unobserved,
    Replaced,
}

/// A pooled connection's process on the server.
#[derive(Clone, PartialEq)]
pub(super) struct Backend {
    pub pid: i32,
    /// When its server started.
    pub server: Box<[u8]>,
    /// When it joined the pool.
    pub since: Instant,
}

#[derive(Default)]
pub(super) struct Revocations {
    backends: Vec<Backend>,
    /// When backends were recently found terminated, while others may still run.
    terminations: Vec<Instant>,
    /// Every backend was terminated then, and the server has not accepted the pool's credential since.
    all_terminated: Option<Instant>,
    /// When the pool last had a backend or a checked login. `None` if a client has since been admitted unchecked.
    observed: Option<Instant>,
    /// Clients with a lower id logged in with a credential that another has replaced.
    outdated_below: u64,
    current: Option<Revocation>,
}

impl Revocation {
    #[inline]
    pub fn covers(&self, client: u64) -> bool {
        (1..self.below).contains(&client)
    }

    /// The later of two revocations covers the clients of both.
    pub fn or_later(self, other: Option<Self>) -> Self {
        other.filter(|other| other.below > self.below).unwrap_or(self)
    }

    /// The error that a direct connection would have had.
    pub fn error(&self) -> Notice {
        let detail = match self.cause {
            Cause::Terminated => "The user's password has changed, and all of its backends were terminated.",
            Cause::Unobserved => "The user's password changed while riprap had no backend for it.",
            Cause::Replaced => "Another role or database has taken the name that this session logged in with.",
        };
        Notice::fatal(SqlState::ADMIN_SHUTDOWN, "terminating connection due to administrator command")
            .with(Notice::DETAIL, detail)
    }
}

impl Revocations {
    pub fn current(&self) -> Option<Revocation> {
        self.current
    }

    pub fn opened(&mut self, backend: Backend) {
        self.backends.push(backend);
    }

    /// The pool has moved, so a login would not find its backends although they run.
    pub fn forget_backends(&mut self) {
        self.backends.clear();
    }

    /// A backend ends for a reason of riprap's own, or by a timeout.
    pub fn closed(&mut self, backend: &Backend, now: Instant) {
        if self.remove(backend) {
            self.observed = self.observed.map(|at| at.max(now));
            self.terminations.retain(|at| now < *at + SPARED_AFTER || *at < backend.since);
            self.settle(now);
        }
    }

    pub fn terminated(&mut self, backend: &Backend, now: Instant) {
        if self.remove(backend) {
            self.terminations.push(now);
            self.settle(now);
        }
    }

    /// A login that `began` then found only these sorted process ids running on `server`. That reveals the end of a
    /// backend whose socket nobody has read yet.
    pub fn found_running(&mut self, server: &[u8], pids: &[i32], began: Instant) {
        let is_gone =
            |it: &mut Backend| it.since < began && *it.server == *server && pids.binary_search(&it.pid).is_err();
        if !pids.is_empty() && self.backends.extract_if(.., is_gone).count() > 0 {
            self.terminations.push(began);
            self.settle(began);
        }
    }

    /// The server accepted the pool's credential in a login that `began` then.
    pub fn credential_confirmed(&mut self, began: Instant) {
        self.all_terminated.take_if(|at| *at <= began);
        self.observed = self.observed.max(Some(began));
    }

    /// A client was admitted on an old login, because the server could not be asked.
    pub fn admitted_unchecked(&mut self) {
        self.observed = None;
    }

    /// A login that `began` then has given the pool a new credential, which no client with an id below `next_client`
    /// has given.
    pub fn credential_replaced(&mut self, next_client: u64, began: Instant) {
        self.outdated_below = next_client;
        if self.all_terminated.take().is_some() {
            self.revoke(next_client, Cause::Terminated);
        } else if self.backends.is_empty() && self.observed.is_none_or(|at| at + UNOBSERVED_AFTER <= began) {
            self.revoke(next_client, Cause::Unobserved);
        }
        self.observed = Some(began);
    }

    /// The name of the pool's user or database means another one, from the client with the id `next_client` on.
    pub fn name_taken_over(&mut self, next_client: u64) {
        self.revoke(next_client, Cause::Replaced);
    }

    fn remove(&mut self, backend: &Backend) -> bool {
        let index = self.backends.iter().position(|known| known == backend);
        index.map(|index| self.backends.swap_remove(index)).is_some()
    }

    /// A busy pool replaces backends while they are being terminated, so only those that are older than the first
    /// termination count.
    fn settle(&mut self, now: Instant) {
        self.terminations.retain(|at| now < *at + TOGETHER);
        let Some(first) = self.terminations.iter().min() else { return };
        if self.backends.iter().all(|backend| backend.since >= *first) {
            self.all_terminated = self.terminations.drain(..).max();
            self.revoke(self.outdated_below, Cause::Terminated);
        }
    }

    fn revoke(&mut self, below: u64, cause: Cause) {
        if below > self.current.map_or(0, |current| current.below) {
            self.current = Some(Revocation { below, cause });
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The id of the first client with the new password.
    const NEW: u64 = 5;

    /// A pool whose credential was accepted at 0 ms, with its clock.
    fn pool<const N: usize>(pids: [i32; N]) -> (Revocations, [Backend; N], impl Fn(u64) -> Instant) {
        let (mut pool, start) = (Revocations::default(), Instant::now());
        let backends = pids.map(|pid| Backend { pid, server: [1].into(), since: start });
        pool.credential_confirmed(start);
        backends.iter().for_each(|backend| pool.opened(backend.clone()));
        (pool, backends, move |millis| start + Duration::from_millis(millis))
    }

    fn are_old_clients_out(pool: &Revocations) -> bool {
        assert!(!pool.current().is_some_and(|it| it.covers(NEW) || it.covers(0)));
        pool.current().is_some_and(|it| it.covers(NEW - 1))
    }

    #[test]
    fn it_takes_a_new_password_and_the_end_of_every_backend_in_either_order() {
        for new_password_at in 0..=2 {
            let (mut pool, backends, at) = pool([1, 2]);
            let mut backends = backends.iter();
            for step in 0..=2 {
                assert!(!are_old_clients_out(&pool));
                match step == new_password_at {
                    true => pool.credential_replaced(NEW, at(10 + step)),
                    false => pool.terminated(backends.next().unwrap(), at(10 + step)),
                }
            }
            assert!(are_old_clients_out(&pool));
        }
    }

    #[test]
    fn a_termination_that_the_old_password_outlived_does_not_count() {
        for (confirmed_at, is_out) in [(9, true), (11, false)] {
            let (mut pool, [backend], at) = pool([1]);
            pool.terminated(&backend, at(10));
            pool.credential_confirmed(at(confirmed_at));
            pool.credential_replaced(NEW, at(20));
            assert_eq!(are_old_clients_out(&pool), is_out);
        }
    }

    #[test]
    fn a_backend_that_closes_counts_only_if_it_had_no_time_to_be_terminated() {
        for (closed_at, is_out) in [(11, true), (500, false)] {
            let (mut pool, [first, second], at) = pool([1, 2]);
            pool.credential_replaced(NEW, at(5));
            pool.terminated(&first, at(10));
            pool.closed(&second, at(closed_at));
            assert_eq!(are_old_clients_out(&pool), is_out);
        }
    }

    #[test]
    fn a_replacement_for_the_first_terminated_backend_saves_nobody() {
        let (mut pool, [first, second], at) = pool([1, 2]);
        pool.credential_replaced(NEW, at(5));
        pool.terminated(&first, at(10));
        pool.opened(Backend { pid: 3, since: at(11), ..first });
        pool.terminated(&second, at(12));
        assert!(are_old_clients_out(&pool));
    }

    #[test]
    fn a_login_reveals_backends_that_are_gone_from_its_own_server() {
        for (server, running, is_out) in [(1, &[9][..], true), (1, &[2, 9], false), (1, &[], false), (2, &[9], false)] {
            let (mut pool, _, at) = pool([1, 2]);
            pool.found_running(&[server], running, at(10));
            pool.credential_replaced(NEW, at(10));
            assert_eq!(are_old_clients_out(&pool), is_out, "{server} {running:?}");
        }
    }

    #[test]
    fn a_new_password_ends_the_clients_of_a_pool_that_had_nothing_to_terminate() {
        for (closes, admits_unchecked, replaced_at, is_out) in [
            (false, true, 90_000, false),
            (true, false, 61_000, false),
            (true, false, 90_000, true),
            (true, true, 61_000, true),
        ] {
            let (mut pool, [backend], at) = pool([1]);
            if closes {
                pool.closed(&backend, at(60_000));
            }
            if admits_unchecked {
                pool.admitted_unchecked();
            }
            pool.credential_replaced(NEW, at(replaced_at));
            assert_eq!(are_old_clients_out(&pool), is_out, "{closes} {admits_unchecked} {replaced_at}");
        }
    }
}
