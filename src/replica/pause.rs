//! Holding new work while a server is restarted, for a limited time.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::future::join_all;

use super::Replica;
use crate::config::Timeout;
use crate::health::EventKind;
use crate::net::until;
use crate::recovery::Sweeper;

#[derive(Debug, thiserror::Error)]
#[error(
    "the pause ended before the servers were quiet, and riprap is serving again; \
     end the transactions that are still open, or pause for longer"
)]
pub struct StillBusy;

impl Replica {
    /// Pauses for `span` from now, and returns when the servers are quiet. Dropping this ends no pause.
    pub async fn pause(&self, span: Duration) -> Result<(), StillBusy> {
        let span = Timeout::from(span);
        self.paused_until.send_modify(|end| {
            *end = Some(Instant::now() + span.get().unwrap_or_default());
            self.hold(true, format!("paused for at most {span}"));
        });
        let mut end = self.paused_until.subscribe();
        tokio::select! {
            biased;
            _ = end.wait_for(Option::is_none) => Err(StillBusy),
            () = self.quiet() => Ok(()),
        }
    }

    pub fn resume(&self) {
        self.end_pause(|_| true, "resumed");
    }

    pub(super) async fn end_pauses(self: Arc<Self>) -> Infallible {
        metrics::gauge!("riprap_paused").increment(0);
        let mut ends = self.paused_until.subscribe();
        loop {
            let end = *ends.borrow_and_update();
            if until(end, ends.changed()).await.is_none() {
                self.end_pause(|end| end <= Instant::now(), "resumed, because the pause ran out");
            }
        }
    }

    fn end_pause(&self, is_due: impl FnOnce(Instant) -> bool, message: &str) {
        self.paused_until.send_if_modified(|end| {
            let has_ended = end.take_if(|end| is_due(*end)).is_some();
            if has_ended {
                self.hold(false, message.to_owned());
            }
            has_ended
        });
    }

    /// Called with `paused_until` locked, so that every part hears of pauses in the same order.
    fn hold(&self, is_paused: bool, message: String) {
        self.health.set_paused(is_paused, Instant::now());
        self.postgres.iter().for_each(|gateway| gateway.set_paused(is_paused));
        metrics::gauge!("riprap_paused").set(u8::from(is_paused));
        self.health.raise(EventKind::Maintenance, "riprap", message);
    }

    async fn quiet(&self) {
        join_all(self.sweepers.workers().iter().map(Sweeper::settled)).await;
        if let Some(gateway) = &self.postgres {
            gateway.quiet().await;
        }
    }
}
