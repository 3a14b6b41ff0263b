//! Taking new settings. All that can fail is prepared first, so a bad file changes nothing.

use std::sync::Arc;

use serde::Serialize;
use tracing::{info, warn};

use super::Replica;
use super::crew::Hire;
use crate::config::{self, Deployment, Inputs, Settings};
use crate::forward::{self, Forwarder};
use crate::health::{Dependencies, EndpointError, EventKind, Health};
use crate::net::tls::TlsError;
use crate::recovery::Sweeper;
use crate::{amqp, postgres};

#[derive(Debug, thiserror::Error)]
pub enum SetupError {
    #[error(transparent)]
    Settings(#[from] config::Error),
    #[error(
        "there is nothing to serve; pass --postgres HOST:PORT or --amqp HOST:PORT, \
         or --config FILE with a [postgres] or [amqp] section"
    )]
    NothingToServe,
    #[error(transparent)]
    Postgres(#[from] postgres::SetupError),
    #[error(transparent)]
    Amqp(#[from] TlsError),
    #[error(transparent)]
    Dependency(#[from] EndpointError),
    #[error(transparent)]
    Forward(#[from] forward::SetupError),
}

/// The keys whose values, or whose files' contents, differ from before.
#[derive(Debug, Serialize)]
pub struct Reloaded {
    pub changed: Vec<String>,
    /// These keep their old values.
    pub needs_restart: Vec<String>,
}

/// The parts that are made afresh from each set of settings.
pub(super) struct Prepared {
    settings: Settings,
    pub postgres: Option<postgres::Prepared>,
    pub amqp: Option<amqp::Prepared>,
    dependencies: Dependencies,
    forwarders: Vec<Hire<Forwarder>>,
    sweepers: Vec<Hire<Sweeper>>,
}

/// Reads the settings of a replica.
pub fn load(inputs: &Inputs) -> Result<Settings, SetupError> {
    match Settings::load(inputs)? {
        Settings { postgres: None, amqp: None, admin: None, forward, recovery, .. }
            if forward.is_empty() && recovery.is_empty() =>
        {
            Err(SetupError::NothingToServe)
        }
        settings => Ok(settings),
    }
}

impl Prepared {
    pub fn new(settings: Settings, health: &Arc<Health>) -> Result<Self, SetupError> {
        let forwarder = |(index, forward): (usize, &config::Forward)| {
            let mut sections = vec![format!("forward[{index}]"), "amqp".into()];
            sections.extend(forward.dependency.iter().map(|name| format!("dependencies.{}", name.escape_debug())));
            let worker = Forwarder::new(forward, &settings, health.clone());
            worker.map(|worker| Hire { worker, fingerprint: settings.fingerprint(&sections) })
        };
        let sweeper = |(index, recovery)| {
            let section = settings.fingerprint(&[format!("recovery[{index}]")]);
            let worker = Sweeper::new(recovery, &settings, health.clone());
            worker.map(|worker| Hire { fingerprint: section ^ worker.fingerprint(), worker })
        };
        Ok(Self {
            postgres: settings.postgres.as_ref().map(postgres::Prepared::new).transpose()?,
            amqp: settings.amqp.as_ref().map(amqp::Prepared::new).transpose()?,
            dependencies: Dependencies::new(&settings.dependencies)?,
            forwarders: settings.forward.iter().enumerate().map(forwarder).collect::<Result<_, _>>()?,
            sweepers: settings.recovery.iter().enumerate().map(sweeper).collect::<Result<_, _>>()?,
            settings,
        })
    }
}

impl Replica {
    /// Reads the settings and the files that they name again, which blocks.
    pub fn reload(&self) -> Result<Reloaded, SetupError> {
        let outcome = self.try_reload(&self.inputs.lock());
        match &outcome {
            Ok(Reloaded { changed, needs_restart }) => {
                info!(changed = changed.join(", "), "reloaded");
                if !needs_restart.is_empty() {
                    warn!(keys = needs_restart.join(", "), "these keys need a restart, and keep their old values");
                }
                self.settings().advice(Deployment::default()).into_iter().for_each(|advice| warn!("{advice}"));
            }
            Err(error) => {
                self.health.raise(EventKind::Error, "riprap", format!("the reload changed nothing: {error}"));
            }
        }
        count(if outcome.is_ok() { "ok" } else { "failed" }, 1);
        outcome
    }

    fn try_reload(&self, inputs: &Inputs) -> Result<Reloaded, SetupError> {
        let (before, mut settings) = (self.settings(), load(inputs)?);
        let needs_restart = settings.keep_fixed(&before);
        let changed = settings.changes_from(&before);
        self.apply(Prepared::new(settings, &self.health)?);
        Ok(Reloaded { changed, needs_restart })
    }

    pub(super) fn apply(&self, Prepared { settings, postgres, amqp, dependencies, forwarders, sweepers }: Prepared) {
        self.health.watch(dependencies);
        self.health.peers().configure(settings.admin.as_ref());
        if let Some((gateway, prepared)) = self.postgres.as_ref().zip(postgres) {
            gateway.apply(prepared);
        }
        if let Some((gateway, prepared)) = self.amqp.as_ref().zip(amqp) {
            gateway.apply(prepared);
        }
        self.forwarders.replace(forwarders, settings.runtime.shutdown_timeout.get());
        self.sweepers.replace(sweepers, settings.runtime.shutdown_timeout.get());
        *self.settings.lock() = Arc::new(settings);
    }

    /// An alert on a counter's increase misses the first one unless the series starts at 0.
    pub(super) fn announce_reloads(&self) {
        ["ok", "failed"].into_iter().for_each(|result| count(result, 0));
    }
}

fn count(result: &'static str, reloads: u64) {
    metrics::counter!("riprap_reloads_total", "result" => result).increment(reloads);
}
