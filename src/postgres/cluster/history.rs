//! What riprap has seen of the promotions that led to a primary.
//!
//! Routes with different targets have clusters of their own, and a reload that edits `servers` starts a new cluster. So
//! the clusters share what they have seen, or one could use a server that another knows to have been replaced.

use std::cmp::Ordering;
use std::collections::VecDeque;
use std::sync::Arc;

use parking_lot::Mutex;

use super::choice::Identity;
use crate::config::Address;
use crate::net::ServerAddress;

/// How many servers a [`Recent`] remembers.
const MAX_RECENT: usize = 16;
/// How many primaries [`Histories`] remembers.
const MAX_PRIMARIES: usize = 1024;

#[derive(Clone, Default)]
pub struct History {
    /// The servers that were in use before.
    former: Recent,
    /// The servers that have answered as standbys. Where the servers deny their timelines, these show a promotion.
    standbys: Recent,
    /// The primaries that such a standby has replaced.
    replaced: Recent,
    /// Those at whose address even a restarted server is refused, until one may have been rebuilt.
    barred: Recent,
}

impl History {
    /// Whether `found` was promoted after `primary` or before it, if that is known.
    pub fn compare(&self, found: &Identity, primary: &Identity) -> Option<Ordering> {
        if found.timeline.is_some() && primary.timeline.is_some() {
            found.compare(primary)
        } else if self.standbys.contains(found) {
            Some(Ordering::Greater)
        } else if self.replaced.contains(found) || self.barred.is_at(found) {
            Some(Ordering::Less)
        } else {
            // A standby may have restarted on its way to being promoted.
            let is_elsewhere = found.address != primary.address && !found.is_same_server(primary);
            (is_elsewhere && self.standbys.is_at(found)).then_some(Ordering::Greater)
        }
    }

    /// Whether it was in use before, and has not restarted since.
    pub fn was_in_use(&self, server: &Identity) -> bool {
        self.former.contains(server)
    }

    pub fn note_standby(&mut self, standby: &Identity, primary: Option<&Identity>) {
        self.standbys.add(standby);
        self.barred.remove_at(standby);
        // If the primary has become a standby, any other server may have taken over from it.
        if primary.is_some_and(|primary| primary.address == standby.address) {
            self.barred = Recent::default();
        }
    }

    /// `found` is now the primary, in place of the one `before`.
    pub fn note_primary(&mut self, found: &Identity, before: Option<&Identity>) {
        if before.is_none_or(|before| !before.is_same_server(found)) {
            if let Some(before) = before {
                self.former.add(before);
                if self.compare(found, before) == Some(Ordering::Greater) {
                    self.replaced.add(before);
                    self.barred.add(before);
                }
            }
            // Not at every search, since behind a balancer all standbys answer at the primary's address.
            self.standbys.remove_at(found);
        }
        self.standbys.remove(found);
        self.replaced.remove(found);
        self.barred.remove_at(found);
    }
}

/// The servers that were added last.
#[derive(Clone, Default)]
struct Recent(VecDeque<Identity>);

impl Recent {
    /// A server that has restarted is another.
    fn contains(&self, server: &Identity) -> bool {
        server.started.is_some() && self.0.iter().any(|known| known.started == server.started)
    }

    fn is_at(&self, server: &Identity) -> bool {
        self.0.iter().any(|known| known.address == server.address)
    }

    fn remove(&mut self, server: &Identity) {
        self.0.retain(|known| known.started != server.started);
    }

    fn remove_at(&mut self, server: &Identity) {
        self.0.retain(|known| known.address != server.address);
    }

    fn add(&mut self, server: &Identity) {
        self.remove(server);
        self.0.truncate(MAX_RECENT - 1);
        self.0.push_front(server.clone());
    }
}

/// A cluster's primary, with its history.
#[derive(Clone)]
pub struct Primary {
    pub identity: Identity,
    pub history: History,
}

impl Primary {
    pub fn compare(&self, found: &Identity) -> Option<Ordering> {
        self.history.compare(found, &self.identity)
    }

    pub fn has_replaced(&self, server: &Identity) -> bool {
        self.compare(server) == Some(Ordering::Less)
    }
}

/// A cluster's `servers`, and what each last resolved to. One server can be listed under several names.
#[derive(Default)]
pub struct Entries(Vec<(Address, Vec<ServerAddress>)>);

impl Entries {
    pub fn new(servers: &[Address]) -> Self {
        Self(servers.iter().map(|server| (server.clone(), Vec::new())).collect())
    }

    pub fn resolved(&mut self, index: usize, addresses: &[ServerAddress]) {
        self.0.get_mut(index).into_iter().for_each(|(_, known)| addresses.clone_into(known));
    }

    fn index_of(&self, (entry, primary): &Record) -> Option<usize> {
        let by_address = || self.0.iter().position(|(_, addresses)| addresses.contains(&primary.identity.address));
        self.0.iter().position(|(server, _)| server == entry).or_else(by_address)
    }
}

/// A primary, and the entry of `servers` at which it was found.
type Record = (Address, Primary);

/// The latest primary at each entry of `servers`, as any cluster has seen it. A cluster learns only of the primaries at
/// its own entries: a copy of a database that is listed elsewhere may have a higher timeline, and yet replace nothing.
#[derive(Clone, Default)]
pub struct Histories(Arc<Mutex<VecDeque<Record>>>);

impl Histories {
    /// The primaries at these `entries`, each with its index among them.
    pub fn at(&self, entries: &Entries) -> Vec<Primary> {
        let reindex = |record @ (_, primary): &Record| {
            let identity = Identity { index: entries.index_of(record)?, ..primary.identity.clone() };
            Some(Primary { identity, history: primary.history.clone() })
        };
        self.0.lock().iter().filter_map(reindex).collect()
    }

    /// A primary that is now in recovery may still have the latest commits. So it is forgotten only if an operator has
    /// meanwhile gone back to a server that it replaced, with a cluster that lists that server alone.
    pub fn note_standby(&self, entries: &Entries, standby: &Identity) {
        let mut all = self.0.lock();
        let listed = all.iter().filter(|record| entries.index_of(record).is_some());
        let in_use = Vec::from_iter(listed.map(|(_, primary)| primary.identity.clone()));
        all.retain(|(_, primary)| {
            primary.identity.address != standby.address || !in_use.iter().any(|server| primary.has_replaced(server))
        });
        for (_, primary) in all.iter_mut().filter(|record| entries.index_of(record).is_some()) {
            primary.history.note_standby(standby, Some(&primary.identity));
        }
    }

    /// The cluster of these `entries` has just found `primary`.
    pub fn record(&self, entries: &Entries, primary: Primary) {
        let Some((own, _)) = entries.0.get(primary.identity.index) else { return };
        let mut all = self.0.lock();
        all.retain(|record @ (entry, other)| {
            let has_replaced = |index| index != primary.identity.index && other.has_replaced(&primary.identity);
            entry != own && entries.index_of(record).is_none_or(has_replaced)
        });
        all.truncate(MAX_PRIMARIES - 1);
        all.push_front((own.clone(), primary));
    }
}
