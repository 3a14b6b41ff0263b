//! Takes the listeners over from a predecessor, and hands them to a successor.

use std::convert::Infallible;
use std::future::pending;
use std::sync::Arc;

use tracing::{info, warn};

use super::Replica;
use super::listeners::Listeners;
use crate::net::Listener;
use crate::net::takeover::{CancelListener, Predecessor, TakeoverListener};
use crate::postgres::wire::backend::CancelKey;

const PAUSED: &str = "it is paused, and the new riprap would not be; resume it first";

/// Holds the listeners until the gateways close.
pub(super) fn run(replica: Arc<Replica>, mut open: Listeners) -> impl Future<Output = Infallible> {
    let (predecessor, listeners) = (open.take_predecessor(), open.all());
    if let Some((gateway, predecessor)) = replica.postgres().zip(predecessor.as_ref()) {
        gateway.predecessors().set(predecessor.cancel_sockets());
    }
    // Before the log says that riprap listens, so that a successor can be started at once.
    let successors = predecessor.is_none().then(|| TakeoverListener::bind(&listeners));
    open.log();
    async move {
        let serving = async {
            let taken = match predecessor {
                Some(predecessor) => Some(take_over(predecessor, &listeners).await),
                None => None,
            };
            hand_over(&replica, successors.or(taken)?, &listeners).await
        };
        let cancels = tokio::select! {
            biased;
            cancels = serving => cancels,
            () = replica.accepting.until_gateways_closed() => None,
        };
        drop(listeners);
        let Some((cancels, gateway)) = cancels.zip(replica.postgres().cloned()) else { return pending().await };
        let cancel = move |pid, secret| {
            let gateway = gateway.clone();
            async move { gateway.cancel_own(CancelKey { pid, secret }).await }
        };
        cancels.serve(cancel).await
    }
}

async fn take_over(predecessor: Predecessor, listeners: &[Arc<Listener>]) -> TakeoverListener {
    let pid = predecessor.pid();
    for unused in predecessor.retire().await {
        unused.own_file(true);
        if !listeners.iter().any(|listener| listener.id() == unused.id()) {
            warn!(address = %unused, "closed a listener of the old riprap that the settings no longer name");
        }
    }
    listeners.iter().for_each(|listener| listener.own_file(true));
    let successors = TakeoverListener::bind(listeners);
    info!(pid, "took over the listeners");
    successors
}

/// Returns when a successor has taken over, with the socket on which it sends cancels.
async fn hand_over(
    replica: &Replica,
    successors: TakeoverListener,
    listeners: &[Arc<Listener>],
) -> Option<CancelListener> {
    loop {
        let mut successor = successors.accept().await;
        if replica.health.has_pause() {
            successor.refuse(PAUSED).await;
            continue;
        }
        let (pid, cancels) = (successor.pid(), CancelListener::bind().ok());
        let own = cancels.iter().map(|it| it.name().to_owned());
        let cancel_sockets = own.chain(replica.postgres().into_iter().flat_map(|it| it.predecessors().names()));
        // If a shutdown ends this wait, the files must stay for the successor.
        listeners.iter().for_each(|listener| listener.own_file(false));
        match successor.offer(listeners, Vec::from_iter(cancel_sockets)).await {
            Ok(()) => {
                replica.accepting.hand_over();
                drop(successors);
                info!(pid, "handed the listeners to a new riprap");
                return cancels;
            }
            Err(error) => warn!(pid, %error, "a takeover failed, and this riprap goes on serving"),
        }
        listeners.iter().for_each(|listener| listener.own_file(true));
    }
}
