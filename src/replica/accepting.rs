//! Tells the listeners when to stop accepting, and tracks the connections that have not logged in yet.

use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::listeners::{Listeners, Service};
use crate::net::Incoming;

pub(super) struct Accepting {
    taken_over: CancellationToken,
    /// Cancelled by a takeover too. At a shutdown the admin listener goes on, to answer `/readyz`.
    gateways_closed: CancellationToken,
    /// The gateways' accept loops, and the connections that have not logged in yet.
    pending_logins: TaskTracker,
}

impl Default for Accepting {
    fn default() -> Self {
        let (taken_over, pending_logins) = (CancellationToken::new(), TaskTracker::new());
        pending_logins.close();
        Self { gateways_closed: taken_over.child_token(), taken_over, pending_logins }
    }
}

impl Accepting {
    pub fn incoming(&self, listeners: &Listeners, service: Service) -> Incoming {
        let stop = if service == Service::Admin { &self.taken_over } else { &self.gateways_closed };
        Incoming::new(listeners.of(service), stop.clone(), self.pending_logins.clone())
    }

    /// Stops every listener, because a successor accepts from now on.
    pub fn hand_over(&self) {
        self.taken_over.cancel();
    }

    pub fn close_gateways(&self) {
        self.gateways_closed.cancel();
    }

    pub async fn until_taken_over(&self) {
        self.taken_over.cancelled().await;
    }

    pub async fn until_gateways_closed(&self) {
        self.gateways_closed.cancelled().await;
    }

    /// Waits until every connection that has been accepted has logged in or left.
    pub async fn until_no_pending_logins(&self) {
        self.pending_logins.wait().await;
    }
}
