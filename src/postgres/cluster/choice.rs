//! Which server to use, among those that answer.

use std::cmp::{Ordering, Reverse};
use std::time::{Duration, Instant};

use super::history::{Entries, Histories, History, Primary};
use crate::config::Address;
use crate::net::ServerAddress;

/// How long an older timeline must be all that answers in place of the server in use, to count as a restored backup.
const RESTORED_AFTER: Duration = Duration::from_secs(20);

/// The server that answered a dial.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Identity {
    /// Its index in `servers`.
    pub index: usize,
    pub address: ServerAddress,
    /// When it started. A replication connection cannot ask.
    pub started: Option<Box<[u8]>>,
    /// Known only for a primary, and only if the server allows the query.
    pub timeline: Option<Timeline>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Timeline {
    /// Timelines compare only among copies of one database system.
    pub system: Box<[u8]>,
    /// Each promotion starts a higher one.
    pub id: u32,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Change {
    None,
    Restarted,
    Moved { from: ServerAddress },
}

impl Identity {
    /// Whether both are one server, with no restart in between as far as is known.
    pub fn is_same_server(&self, other: &Self) -> bool {
        match (&self.started, &other.started) {
            (Some(own), Some(other)) => own == other,
            _ => self.address == other.address && !self.is_other_history(other),
        }
    }

    pub fn place(&self) -> (usize, ServerAddress) {
        (self.index, self.address)
    }

    /// Whether both are known to have different systems or timelines.
    fn is_other_history(&self, other: &Self) -> bool {
        self.timeline.as_ref().zip(other.timeline.as_ref()).is_some_and(|(own, other)| {
            // A replication connection is told the system even where the query for it is denied.
            own.id != other.id || (own.system != other.system && !own.system.is_empty() && !other.system.is_empty())
        })
    }

    /// How its timeline compares, if both are copies of one database system.
    pub(super) fn compare(&self, other: &Self) -> Option<Ordering> {
        let (own, other) = (self.timeline.as_ref()?, other.timeline.as_ref()?);
        (own.system == other.system).then(|| own.id.cmp(&other.id))
    }
}

/// The default learns nothing from other clusters.
#[derive(Default)]
pub struct Choice {
    current: Option<Identity>,
    history: History,
    /// A server with an older timeline, and since when nothing else has answered.
    older: Option<(Identity, Instant)>,
    entries: Entries,
    shared: Histories,
    /// Until the first choice, what other clusters use among the same servers.
    inherited: Vec<Primary>,
}

impl Choice {
    pub fn of_primary(servers: &[Address], shared: Histories) -> Self {
        Self { entries: Entries::new(servers), shared, ..Self::default() }
    }

    /// The entry of `servers` with this `index` has these `addresses`.
    pub fn resolved(&mut self, index: usize, addresses: &[ServerAddress]) {
        self.entries.resolved(index, addresses);
        self.inherit();
    }

    fn inherit(&mut self) {
        if self.current.is_none() {
            self.inherited = self.shared.at(&self.entries);
        }
    }

    /// Takes in what other clusters have seen. Gives the server to adopt, if one has replaced the server in use.
    pub fn catch_up(&mut self) -> Option<Identity> {
        self.inherit();
        let (current, primaries) = (self.current.as_ref()?, self.shared.at(&self.entries));
        let newer = primaries.into_iter().find(|it| it.has_replaced(current) && !self.is_replaced(&it.identity))?;
        self.history = newer.history;
        Some(newer.identity)
    }

    pub fn identity(&self) -> Option<&Identity> {
        self.current.as_ref()
    }

    /// The server in use or, until the first choice, the one that another cluster has used.
    pub fn expected(&self) -> Option<&Identity> {
        self.current.as_ref().or(self.inherited.first().map(|it| &it.identity))
    }

    /// The index and the address at which the server in use was reached.
    pub fn place(&self) -> Option<(usize, ServerAddress)> {
        self.current.as_ref().map(Identity::place)
    }

    /// Whether this is the server in use, with no restart since.
    pub fn is_current(&self, found: &Identity) -> bool {
        self.current.as_ref().is_some_and(|current| current.is_same_server(found))
    }

    /// Whether it was promoted after the server in use, so that no other need be waited for.
    pub fn is_promoted(&self, found: &Identity) -> bool {
        self.compare(found) == Some(Ordering::Greater)
    }

    /// Whether the server in use was promoted after it.
    pub fn is_replaced(&self, found: &Identity) -> bool {
        self.compare(found) == Some(Ordering::Less)
    }

    pub fn note_standby(&mut self, standby: &Identity) {
        // The login may have ended before the server's promotion, and been reported after it.
        if !self.is_current(standby) {
            self.history.note_standby(standby, self.current.as_ref());
            self.shared.note_standby(&self.entries, standby);
            self.inherit();
        }
    }

    /// A server is never taken if another, found or in use, has a higher timeline of its system: writes there would be
    /// lost. Among the rest, it prefers the system in use, then the server in use, then the first listed.
    pub fn best<'a>(&self, found: impl Iterator<Item = &'a Identity> + Clone) -> Option<usize> {
        let is_deposed = |it: &Identity| {
            self.is_replaced(it) || found.clone().any(|other| it.compare(other) == Some(Ordering::Less))
        };
        let rank = |it: &Identity| {
            let is_in_place = self.place() == Some(it.place());
            let is_same_system = self.current.is_some() && self.compare(it).is_some();
            (
                self.is_promoted(it),
                it.timeline.is_some(),
                is_same_system,
                self.is_current(it),
                is_in_place,
                Reverse(it.place()),
            )
        };
        let eligible = found.clone().enumerate().filter(|(_, it)| !is_deposed(it));
        eligible.max_by_key(|(_, it)| rank(it)).map(|(position, _)| position)
    }

    /// Takes a search that found no usable server, and says whether `older`, which answered in place of the server in
    /// use, is that server restored from a backup. A former primary that has not even restarted is none.
    pub fn is_restored(&mut self, older: Option<&Identity>, now: Instant) -> bool {
        let is_candidate = |it: &&Identity| {
            self.expected().is_some_and(|expected| expected.index == it.index)
                && it.started.is_some()
                && !self.inherited.first().map_or(&self.history, |it| &it.history).was_in_use(it)
        };
        let Some(older) = older.filter(is_candidate) else {
            self.older = None;
            return false;
        };
        self.older.take_if(|(known, _)| !known.is_same_server(older));
        self.older.get_or_insert_with(|| (older.clone(), now)).1 + RESTORED_AFTER <= now
    }

    pub fn adopt(&mut self, found: &Identity) -> Change {
        self.older = None;
        if found.started.is_none() && self.current.as_ref().is_some_and(|current| !found.is_other_history(current)) {
            return Change::None;
        }
        let is_related = |it: &Primary| it.identity.address == found.address || it.compare(found).is_some();
        if let Some(Primary { identity, history }) = std::mem::take(&mut self.inherited).into_iter().find(is_related) {
            self.history = history;
            self.history.note_primary(found, Some(&identity));
        }
        let before = self.current.replace(found.clone());
        self.history.note_primary(found, before.as_ref());
        self.shared.record(&self.entries, Primary { identity: found.clone(), history: self.history.clone() });
        match before.filter(|before| !before.is_same_server(found)) {
            None => Change::None,
            Some(before) if before.address == found.address && !before.is_other_history(found) => Change::Restarted,
            Some(before) => Change::Moved { from: before.address },
        }
    }

    fn compare(&self, found: &Identity) -> Option<Ordering> {
        match &self.current {
            Some(current) => self.history.compare(found, current),
            None => self.inherited.iter().filter_map(|primary| primary.compare(found)).min(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn server(index: usize, started: u8, system: u8, timeline: u32) -> Identity {
        let address = ServerAddress::Tcp(std::net::SocketAddr::from(([127, 0, 0, 1], 5432 + index as u16)));
        Identity {
            index,
            address,
            started: Some([started].into()),
            timeline: Some(Timeline { system: [system].into(), id: timeline }),
        }
    }

    #[test]
    fn an_old_primary_that_restarts_is_never_chosen_again() {
        let mut choice = Choice::default();
        let (old, promoted, restarted) = (server(0, 1, 1, 1), server(1, 2, 1, 2), server(0, 3, 1, 1));
        choice.adopt(&old);
        assert_eq!(choice.best([&restarted, &promoted].into_iter()), Some(1));
        assert_eq!(choice.adopt(&promoted), Change::Moved { from: old.address });
        assert_eq!(choice.best([&restarted].into_iter()), None);
        assert_eq!(choice.best([&server(0, 4, 2, 1)].into_iter()), Some(0), "a rebuilt cluster starts afresh");
    }

    #[test]
    fn an_older_timeline_is_a_restored_backup_only_if_it_has_restarted_and_stays_in_the_primarys_place() {
        let (deposed, promoted, restored) = (server(0, 1, 1, 1), server(0, 2, 1, 2), server(0, 3, 1, 1));
        let (mut choice, start) = (Choice::default(), Instant::now());
        choice.adopt(&deposed);
        assert_eq!(choice.adopt(&promoted), Change::Moved { from: deposed.address });
        let mut is_restored = |older, seconds| choice.is_restored(older, start + Duration::from_secs(seconds));
        let elsewhere = server(1, 4, 1, 1);
        for never in [&deposed, &elsewhere] {
            assert!(!is_restored(Some(never), 0) && !is_restored(Some(never), 100));
        }
        assert!(!is_restored(Some(&restored), 100) && !is_restored(None, 110) && !is_restored(Some(&restored), 120));
        assert!(!is_restored(Some(&restored), 139) && is_restored(Some(&restored), 140));
    }

    #[test]
    fn without_timelines_a_standby_that_becomes_writable_replaces_the_primary() {
        let [old, standby, other] = [0, 1, 2].map(|n| Identity { timeline: None, ..server(n, n as u8, 1, 1) });
        let mut choice = Choice::default();
        choice.adopt(&old);
        choice.note_standby(&standby);
        assert_eq!(choice.best([&old, &other].into_iter()), Some(0));
        assert_eq!(choice.best([&old, &standby].into_iter()), Some(1));
        choice.adopt(&standby);
        assert!(!choice.is_promoted(&standby));
        assert_eq!(choice.best([&old].into_iter()), None);
    }

    #[test]
    fn without_timelines_a_replaced_primary_that_restarts_waits_until_either_server_is_seen_as_a_standby() {
        let hidden = |index, started| Identity { timeline: None, ..server(index, started, 1, 1) };
        for index_of_standby in [0, 1] {
            let mut choice = Choice::default();
            choice.adopt(&hidden(0, 1));
            choice.note_standby(&hidden(1, 2));
            choice.adopt(&hidden(1, 2));
            assert_eq!(choice.best([&hidden(0, 3)].into_iter()), None);
            choice.note_standby(&hidden(index_of_standby, 4));
            assert_eq!(choice.best([&hidden(0, 5)].into_iter()), Some(0));
        }
    }

    #[test]
    fn without_timelines_a_standby_that_restarts_as_it_is_promoted_replaces_the_primary() {
        let hidden = |index, started| Identity { timeline: None, ..server(index, started, 1, 1) };
        let mut choice = Choice::default();
        choice.adopt(&hidden(0, 1));
        choice.note_standby(&hidden(1, 2));
        assert_eq!(choice.best([&hidden(0, 1), &hidden(1, 3)].into_iter()), Some(1));
    }

    fn entries(ports: &[u16]) -> Vec<Address> {
        ports.iter().map(|port| Address { host: "db".into(), port: *port }).collect()
    }

    #[test]
    fn a_promotion_is_known_to_every_cluster_that_lists_the_promoted_server() {
        for has_timelines in [true, false] {
            let shown = |it: Identity| Identity { timeline: it.timeline.filter(|_| has_timelines), ..it };
            let (old, promoted, shared) = (shown(server(0, 1, 1, 1)), shown(server(1, 2, 1, 2)), Histories::default());
            let choice = |ports| Choice::of_primary(&entries(ports), shared.clone());
            let (mut active, mut idle) = (choice(&[0, 1]), choice(&[0, 2, 1]));
            idle.adopt(&old);
            active.adopt(&old);
            active.note_standby(&promoted);
            active.adopt(&promoted);

            for (ports, best) in [(&[0][..], Some(0)), (&[0, 1, 2], None)] {
                let mut fresh = choice(ports);
                assert_eq!((fresh.catch_up(), fresh.best([&old].into_iter())), (None, best));
                best.inspect(|_| _ = fresh.adopt(&old));
            }
            assert_eq!(active.catch_up(), None);
            let newer = idle.catch_up().unwrap();
            assert_eq!((newer.index, idle.adopt(&newer)), (2, Change::Moved { from: old.address }));
            assert_eq!(idle.best([&old].into_iter()), None);
        }
    }

    #[test]
    fn a_new_cluster_takes_an_older_timeline_only_after_a_restore_or_once_an_operator_has_gone_back_to_it() {
        let (old, promoted, shared) = (server(0, 1, 1, 1), server(1, 2, 1, 2), Histories::default());
        let after_promotion = || {
            let mut first = Choice::of_primary(&entries(&[0, 1]), shared.clone());
            first.adopt(&old);
            first.adopt(&promoted);
            let mut fresh = Choice::of_primary(&entries(&[0, 1]), shared.clone());
            assert_eq!((fresh.catch_up(), fresh.best([&old].into_iter())), (None, None));
            fresh
        };
        let (mut choice, restored, start) = (after_promotion(), server(1, 3, 1, 1), Instant::now());
        assert_eq!([start, start + RESTORED_AFTER].map(|now| choice.is_restored(Some(&restored), now)), [false, true]);

        let mut choice = after_promotion();
        for best in [None, Some(0)] {
            choice.note_standby(&server(1, 3, 1, 1));
            assert_eq!((choice.catch_up(), choice.best([&old].into_iter())), (None, best));
            Choice::of_primary(&entries(&[0]), shared.clone()).adopt(&old);
        }
    }

    #[test]
    fn a_promotion_is_known_to_a_cluster_that_lists_the_promoted_server_under_another_name() {
        let (old, promoted, shared) = (server(0, 1, 1, 1), server(1, 2, 1, 2), Histories::default());
        Choice::of_primary(&entries(&[0, 1]), shared.clone()).adopt(&promoted);
        let mut renamed = Choice::of_primary(&entries(&[10, 11]), shared);
        for (server, best) in [(&old, Some(0)), (&promoted, None)] {
            renamed.resolved(server.index, &[server.address]);
            assert_eq!(renamed.best([&old].into_iter()), best);
        }
    }

    #[test]
    fn a_cluster_that_has_missed_a_restore_does_not_lead_the_others_back() {
        let shared = Histories::default();
        let [mut active, mut idle] = [(); 2].map(|()| Choice::of_primary(&entries(&[0, 1]), shared.clone()));
        idle.adopt(&server(0, 1, 1, 2));
        active.adopt(&server(0, 2, 1, 1));
        idle.note_standby(&server(1, 3, 1, 1));
        assert_eq!(active.catch_up(), None);
    }

    #[test]
    fn another_clusters_primary_is_not_preferred_to_the_first_listed() {
        let (first, second, shared) = (server(0, 1, 1, 1), server(1, 2, 2, 1), Histories::default());
        Choice::of_primary(&entries(&[7, 1]), shared.clone()).adopt(&second);
        let mut choice = Choice::of_primary(&entries(&[0, 1]), shared);
        choice.catch_up();
        assert_eq!(choice.best([&second, &first].into_iter()), Some(1));
    }

    #[test]
    fn the_timeline_of_another_system_counts_for_nothing() {
        let (first, unrelated, promoted) = (server(0, 1, 1, 1), server(1, 2, 2, 9), server(2, 3, 1, 2));
        let mut choice = Choice::default();
        assert_eq!(choice.best([&first, &unrelated].into_iter()), Some(0));
        choice.adopt(&first);
        assert_eq!(choice.best([&first, &unrelated, &promoted].into_iter()), Some(2));
    }

    #[test]
    fn among_equals_the_server_in_use_wins_and_then_the_first_listed() {
        let mut choice = Choice::default();
        let (first, second) = (server(0, 1, 1, 1), server(1, 2, 1, 1));
        assert_eq!(choice.best([&second, &first].into_iter()), Some(1));
        choice.adopt(&second);
        assert_eq!(choice.best([&second, &first].into_iter()), Some(0));
    }
}
