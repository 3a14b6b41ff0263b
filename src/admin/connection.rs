//! One admin client's connection: where it is from, and how long it may stay open.

use std::net::IpAddr;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use axum::http::StatusCode;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

/// For a client to send its request and read the answer.
const EXCHANGE_TIMEOUT: Duration = Duration::from_secs(5);

pub type Refusal = (StatusCode, &'static str);

pub struct Connection {
    ends: [IpAddr; 2],
    close: CancellationToken,
    extension: OnceLock<(OwnedSemaphorePermit, Duration)>,
}

impl Connection {
    pub fn new(client: IpAddr, own: IpAddr) -> Arc<Self> {
        Arc::new(Self { ends: [client, own], close: CancellationToken::new(), extension: OnceLock::new() })
    }

    /// The client's address, and the one to which it connected.
    pub fn ends(&self) -> [IpAddr; 2] {
        self.ends
    }

    pub fn close(&self) {
        self.close.cancel();
    }

    pub async fn closed(&self) {
        self.close.cancelled().await;
    }

    /// Takes one of `permits`, and with it `extra` time.
    pub fn extend(&self, permits: &Arc<Semaphore>, extra: Duration) -> Result<(), Refusal> {
        let busy = (StatusCode::TOO_MANY_REQUESTS, "too many such requests are open; end one, or try again\n");
        let permit = permits.clone().try_acquire_owned().map_err(|_| busy)?;
        self.extension.get_or_init(|| (permit, extra));
        Ok(())
    }

    pub fn is_extended(&self) -> bool {
        self.extension.get().is_some()
    }

    pub async fn timed_out(&self) {
        sleep(EXCHANGE_TIMEOUT).await;
        if let Some((_, extra)) = self.extension.get() {
            sleep(*extra).await;
        }
    }
}
