//! The flags that say where settings come from, which `run` and `check` share.

use std::env;
use std::path::PathBuf;

use crate::config::{Flag, Inputs};

#[derive(clap::Args)]
#[command(after_help = "A flag beats the environment, which beats the file. \
                        RIPRAP_POSTGRES__LOCK_TIMEOUT=5s sets postgres.lock_timeout.")]
pub struct Sources {
    /// A TOML file of settings
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// The Postgres server or the folder of its Unix socket, or a cluster's servers with commas between
    #[arg(long, value_name = "HOST:PORT")]
    postgres: Option<String>,
    /// Where Postgres clients connect: addresses, and folders for Unix sockets, with commas between
    #[arg(long, value_name = "IP:PORT|FOLDER")]
    listen: Option<String>,
    /// The AMQP broker, or a cluster's nodes with commas between
    #[arg(long, value_name = "HOST:PORT")]
    amqp: Option<String>,
}

impl Sources {
    pub fn inputs(&self) -> Inputs {
        let flag = |name, key, value: &Option<String>| value.clone().map(|value| Flag { name, key, value });
        let flags = [
            flag("--postgres", &["postgres", "servers"], &self.postgres),
            flag("--listen", &["postgres", "listen"], &self.listen),
            flag("--amqp", &["amqp", "servers"], &self.amqp),
        ];
        let flags = flags.into_iter().flatten().collect();
        Inputs { file: self.config.clone(), environment: env::vars_os().collect(), flags }
    }
}
