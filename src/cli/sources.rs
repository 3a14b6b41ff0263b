//! The flags that say where settings come from, which `run` and `check` share.

use std::env;
use std::path::PathBuf;

use super::failure::Failure;
use crate::config::{Flag, Inputs, Settings};
use crate::health::Health;
use crate::postgres::Gateway;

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
    /// The AMQP broker (validated, but not served by this version)
    #[arg(long, value_name = "HOST:PORT")]
    amqp: Option<String>,
}

impl Sources {
    pub fn load(&self) -> Result<Settings, Failure> {
        let flag = |name, key, value: &Option<String>| {
            value.clone().map(|value| Flag { name, key, value })
        };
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
            && settings.admin.is_none()
            && unserved(&settings).next().is_none()
        {
            return Err(Failure::settings(
                "there is nothing to serve; pass --postgres HOST:PORT, or --config FILE with a [postgres] section",
            ));
        }
        Ok(settings)
    }
}

/// Reads the certificates and the users file, if there is a Postgres gateway to use them.
pub fn gateway(settings: &Settings) -> Result<Option<Gateway>, Failure> {
    let gateway = |postgres| Gateway::new(postgres, Health::new()).map_err(Failure::settings);
    settings.postgres.as_ref().map(gateway).transpose()
}

/// A warning for each section that is set and that this version only validates.
pub fn unserved(settings: &Settings) -> impl Iterator<Item = String> {
    [
        ("[amqp]", settings.amqp.is_some()),
        ("[dependencies]", !settings.dependencies.is_empty()),
        ("[[forward]]", !settings.forward.is_empty()),
        ("[[recovery]]", !settings.recovery.is_empty()),
    ]
    .into_iter()
    .filter(|&(_, is_set)| is_set)
    .map(|(section, _)| format!("{section} is set, but this version of riprap does not serve it"))
}
