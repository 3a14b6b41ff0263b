//! One running riprap: its gateways, workers and health, and what an operator can do to them.
//!
//! | Module | Job |
//! |---|---|
//! | `life` | Serving, and stopping gracefully |
//! | `pause` | Holding new work while a server is restarted |
//! | `reload` | Taking new settings, all or none |
//! | `crew` | Keeping the workers that the settings name at work |
//! | `status` | What all of it is doing |

mod crew;
mod life;
mod pause;
mod reload;
mod status;

use std::sync::Arc;
use std::time::Instant;

use crew::Crew;
pub use life::Listeners;
use parking_lot::Mutex;
pub use pause::StillBusy;
use reload::Prepared;
pub use reload::{Reloaded, SetupError, load};
pub use status::Status;
use tokio::sync::watch;

use crate::config::{Inputs, Settings};
use crate::forward::Forwarder;
use crate::health::Health;
use crate::postgres::wire::backend::CancelKey;
use crate::recovery::Sweeper;
use crate::{amqp, postgres};

pub struct Replica {
    /// Locked for the whole of a reload.
    inputs: Mutex<Inputs>,
    settings: Mutex<Arc<Settings>>,
    /// All the parts share it, which is how a consumer's failure is put down to a Postgres outage.
    health: Arc<Health>,
    postgres: Option<postgres::Gateway>,
    amqp: Option<amqp::Gateway>,
    forwarders: Crew<Forwarder>,
    sweepers: Crew<Sweeper>,
    started: Instant,
    paused_until: watch::Sender<Option<Instant>>,
    is_stopping: watch::Sender<bool>,
}

impl Replica {
    /// Reads the files that the settings name, and opens no socket. `inputs` are where those came from.
    pub fn new(inputs: Inputs, settings: Settings) -> Result<Arc<Self>, SetupError> {
        let health = Health::new();
        let mut prepared = Prepared::new(settings, &health)?;
        let postgres = prepared.postgres.take().map(|it| postgres::Gateway::new(it, health.clone()));
        let amqp = prepared.amqp.take().map(|it| amqp::Gateway::new(it, health.clone()));
        let replica = Self {
            inputs: Mutex::new(inputs),
            settings: Mutex::default(),
            health,
            postgres,
            amqp,
            forwarders: Crew::default(),
            sweepers: Crew::default(),
            started: Instant::now(),
            paused_until: watch::Sender::default(),
            is_stopping: watch::Sender::default(),
        };
        replica.apply(prepared);
        Ok(Arc::new(replica))
    }

    /// Those in force. A key that needs a restart has the value that it had at the start.
    pub fn settings(&self) -> Arc<Settings> {
        self.settings.lock().clone()
    }

    pub fn health(&self) -> &Arc<Health> {
        &self.health
    }

    /// Carries out a peer's cancel, and says whether its client is here. It is never passed on again.
    pub async fn cancel(&self, pid: i32, secret: i32) -> bool {
        match &self.postgres {
            Some(gateway) => gateway.cancel(CancelKey { pid, secret }).await,
            None => false,
        }
    }
}
