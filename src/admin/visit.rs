//! One client's connection: where it is from, and how long it may stay.

use std::net::IpAddr;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use axum::http::StatusCode;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::sleep;

/// For a client to send its request and read the answer.
const EXCHANGE_TIMEOUT: Duration = Duration::from_secs(5);

pub type Refusal = (StatusCode, &'static str);

pub struct Visit {
    pub address: IpAddr,
    stay: OnceLock<Stay>,
}

struct Stay {
    _seat: OwnedSemaphorePermit,
    extra: Duration,
}

/// Room for the requests that rightly take long. Each sort has its own, so that none can shut out another.
pub struct Seats {
    pub streams: Arc<Semaphore>,
    pub pauses: Arc<Semaphore>,
    pub commands: Arc<Semaphore>,
}

impl Default for Seats {
    fn default() -> Self {
        let [streams, pauses, commands] = [128, 32, 32].map(|count| Arc::new(Semaphore::new(count)));
        Self { streams, pauses, commands }
    }
}

impl Visit {
    pub fn new(address: IpAddr) -> Arc<Self> {
        Arc::new(Self { address, stay: OnceLock::new() })
    }

    /// Takes one of `seats`, and with it `extra` time.
    pub fn stay(&self, seats: &Arc<Semaphore>, extra: Duration) -> Result<(), Refusal> {
        let busy = (StatusCode::TOO_MANY_REQUESTS, "too many such requests are open; end one, or try again\n");
        let seat = seats.clone().try_acquire_owned().map_err(|_| busy)?;
        self.stay.get_or_init(|| Stay { _seat: seat, extra });
        Ok(())
    }

    pub fn has_seat(&self) -> bool {
        self.stay.get().is_some()
    }

    pub async fn overstayed(&self) {
        sleep(EXCHANGE_TIMEOUT).await;
        if let Some(stay) = self.stay.get() {
            sleep(stay.extra).await;
        }
    }
}
