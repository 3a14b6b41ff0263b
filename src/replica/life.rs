//! Serving, and stopping gracefully.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::net::TcpListener;
use tokio::task::{JoinError, JoinSet};
use tracing::{info, warn};

use super::Replica;
use crate::amqp;
use crate::net::until;

/// How long clients that are cut off get to hear why.
const LAST_WORDS: Duration = Duration::from_millis(100);

/// One for each gateway that the settings have.
pub struct Listeners {
    pub postgres: Option<TcpListener>,
    pub amqp: Option<TcpListener>,
}

impl Replica {
    /// Serves until [`Self::stop`], and then until the work in hand is done. Fails if a part panics.
    pub fn serve(self: Arc<Self>, listeners: Listeners) -> impl Future<Output = Result<(), JoinError>> {
        self.announce_reloads();
        let mut lasting = JoinSet::<Infallible>::new();
        lasting.spawn(self.health.clone().keep_probing());
        lasting.spawn(self.clone().end_pauses());
        let mut finishing = JoinSet::new();
        if let Some((gateway, listener)) = self.postgres.clone().zip(listeners.postgres) {
            finishing.spawn(gateway.serve(listener));
        }
        if let Some((gateway, listener)) = self.amqp.clone().zip(listeners.amqp) {
            finishing.spawn(gateway.serve(listener));
        }
        finishing.spawn(self.forwarders.serve());
        finishing.spawn(self.sweepers.serve());
        async move {
            tokio::select! {
                Some(Err(panic)) = lasting.join_next() => Err(panic),
                outcome = self.see_out(finishing) => outcome,
            }
        }
    }

    /// Begins the shutdown.
    pub fn stop(&self) {
        self.is_stopping.send_replace(true);
    }

    /// Whether load balancers should send clients here.
    pub fn is_ready(&self) -> bool {
        !*self.is_stopping.borrow()
    }

    async fn see_out(&self, mut finishing: JoinSet<()>) -> Result<(), JoinError> {
        let delay = async {
            let _ = self.is_stopping.subscribe().wait_for(|is_stopping| *is_stopping).await;
            tokio::time::sleep(self.settings().runtime.shutdown_delay.get().unwrap_or_default()).await;
        };
        tokio::select! {
            Some(Err(panic)) = finishing.join_next() => return Err(panic),
            () = delay => {}
        }

        let timeout = self.settings().runtime.shutdown_timeout;
        info!(%timeout, "letting the work in hand finish");
        self.amqp.iter().for_each(amqp::Gateway::finish);
        self.forwarders.disband();
        self.sweepers.disband();
        if let Some(gateway) = self.postgres.clone() {
            finishing.spawn(gateway.drain());
        }
        let finish = async {
            while finishing.join_next().await.transpose()?.is_some() {}
            Ok(())
        };
        let outcome = until(timeout.get().map(|timeout| Instant::now() + timeout), finish).await;
        if outcome.is_none() {
            warn!(%timeout, "shutdown_timeout has passed, so the work still in hand is cut off");
            self.amqp.iter().for_each(amqp::Gateway::leave);
            tokio::time::sleep(LAST_WORDS).await;
        }
        if let Some(gateway) = &self.postgres {
            gateway.close().await;
        }
        outcome.unwrap_or(Ok(()))
    }
}
