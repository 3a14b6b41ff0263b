//! The flags that say where settings come from, which `run` and `check` share.

use std::env;
use std::path::PathBuf;
use std::sync::Arc;

use super::failure::Failure;
use crate::config::{Flag, Inputs, Settings};
use crate::forward::Forwarder;
use crate::health::Health;
use crate::{amqp, postgres};

#[derive(clap::Args)]
#[command(after_help = "A flag beats the environment, which beats the file. \
                        RIPRAP_POSTGRES__LOCK_TIMEOUT=5s sets postgres.lock_timeout.")]
pub struct Sources {
    /// A TOML file of settings
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// The Postgres server, or a cluster's servers with commas between
    #[arg(long, value_name = "HOST:PORT")]
    postgres: Option<String>,
    /// The AMQP broker, or a cluster's nodes with commas between
    #[arg(long, value_name = "HOST:PORT")]
    amqp: Option<String>,
}

impl Sources {
    pub fn load(&self) -> Result<Settings, Failure> {
        let flag = |name, key, value: &Option<String>| value.clone().map(|value| Flag { name, key, value });
        let flags = [
            flag("--postgres", &["postgres", "servers"], &self.postgres),
            flag("--amqp", &["amqp", "servers"], &self.amqp),
        ];
        let inputs = Inputs {
            file: self.config.clone(),
            environment: env::vars_os().collect(),
            flags: flags.into_iter().flatten().collect(),
        };
        let settings = Settings::load(&inputs).map_err(Failure::settings)?;
        if settings.postgres.is_none()
            && settings.amqp.is_none()
            && settings.forward.is_empty()
            && settings.admin.is_none()
            && unserved(&settings).next().is_none()
        {
            return Err(Failure::settings(
                "there is nothing to serve; pass --postgres HOST:PORT or --amqp HOST:PORT, or --config FILE with a [postgres] or [amqp] section",
            ));
        }
        Ok(settings)
    }
}

/// They share one `Health`, which is how a consumer's failure is put down to a Postgres outage.
pub struct Gateways {
    pub postgres: Option<postgres::Gateway>,
    pub amqp: Option<amqp::Gateway>,
    pub forwarders: Vec<Forwarder>,
    pub health: Arc<Health>,
}

impl Gateways {
    /// Reads the certificates and the users file.
    pub fn new(settings: &Settings) -> Result<Self, Failure> {
        let health = Health::of(&settings.dependencies).map_err(Failure::settings)?;
        let forwarders = (settings.forward.iter()).map(|it| Forwarder::new(it, settings, health.clone()));
        let postgres = (settings.postgres.as_ref()).map(|it| postgres::Gateway::new(it, health.clone()));
        let amqp = (settings.amqp.as_ref()).map(|it| amqp::Gateway::new(it, health.clone()));
        Ok(Self {
            postgres: postgres.transpose().map_err(Failure::settings)?,
            amqp: amqp.transpose().map_err(Failure::settings)?,
            forwarders: forwarders.collect::<Result<_, _>>().map_err(Failure::settings)?,
            health,
        })
    }
}

/// A warning, if a section is set that this version only validates.
pub fn unserved(settings: &Settings) -> impl Iterator<Item = String> {
    let warning = "[[recovery]] is set, but this version of riprap does not serve it";
    (!settings.recovery.is_empty()).then(|| warning.to_owned()).into_iter()
}
