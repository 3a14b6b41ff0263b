//! One entry of `admin.peers`, and the addresses that it stands for now.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::timeout;

use super::NoAnswer;
use crate::config::Address;
use crate::net;

/// Replicas come and go, so a look-up serves only this long.
const FRESH: Duration = Duration::from_secs(1);
const MAX_ADDRESSES: usize = 256;

type Found = Result<Vec<SocketAddr>, NoAnswer>;

pub(super) struct Name {
    pub address: Address,
    /// A name may give each replica twice. They listen as this one does, so that family counts.
    listens_on_ipv4: bool,
    latest: Mutex<Option<Lookup>>,
}

struct Lookup {
    started: Instant,
    found: watch::Receiver<Option<Found>>,
}

impl Name {
    pub fn new(address: Address, listen: SocketAddr) -> Self {
        Self { address, listens_on_ipv4: listen.is_ipv4(), latest: Mutex::default() }
    }

    pub async fn resolve(&self, patience: Duration) -> Found {
        let mut found = self.lookup();
        let found = timeout(patience, found.wait_for(Option::is_some)).await.ok().and_then(|it| it.ok()?.clone());
        found.unwrap_or_else(|| Err(NoAnswer::Unreachable("its name was not resolved in time".into())))
    }

    /// A look-up cannot be cancelled and holds a thread, so all askers share one.
    fn lookup(&self) -> watch::Receiver<Option<Found>> {
        let mut latest = self.latest.lock();
        if let Some(Lookup { started, found }) = &*latest
            && (started.elapsed() < FRESH || found.borrow().is_none())
        {
            return found.clone();
        }
        let (tell, found) = watch::channel(None);
        let (address, is_ipv4) = (self.address.clone(), self.listens_on_ipv4);
        tokio::spawn(async move {
            let found = net::resolve(address).await.map_err(|error| NoAnswer::Unreachable(error.to_string()));
            tell.send_replace(Some(found.map(|addresses| one_family(addresses, is_ipv4))));
        });
        latest.insert(Lookup { started: Instant::now(), found }).found.clone()
    }
}

fn one_family(mut addresses: Vec<SocketAddr>, is_ipv4: bool) -> Vec<SocketAddr> {
    if addresses.iter().any(|address| address.is_ipv4() == is_ipv4) {
        addresses.retain(|address| address.is_ipv4() == is_ipv4);
    }
    addresses.truncate(MAX_ADDRESSES);
    addresses
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_with_both_families_gives_each_replica_once() {
        let [a, b, six] = ["10.0.0.1:1", "10.0.0.2:1", "[fd00::1]:1"].map(|it| it.parse().unwrap());
        assert_eq!(one_family(vec![six, a, b], true), [a, b]);
        assert_eq!(one_family(vec![six, a, b], false), [six]);
        assert_eq!(one_family(vec![a, b], false), [a, b]);
    }
}
