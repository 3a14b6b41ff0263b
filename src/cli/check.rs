//! `riprap check`: does all that `run` does short of serving, and shows the result. Only `--url` opens a socket.

use std::env;
use std::io::{self, Write};
use std::num::NonZeroUsize;

use super::failure::Failure;
use super::runtime::block_on;
use super::sources::Sources;
use super::terminal::note;
use crate::config::{Deployment, Effective, Settings, Target};
use crate::recovery::{Database, Fault};
use crate::replica::{self, Replica};

/// Sources line up after the settings that are no longer than this.
const SOURCE_COLUMN: usize = 52;

/// `reserved_connections` came with Postgres 16.
const SERVER_CONNECTIONS: &str = "SELECT current_setting('max_connections')::int4 \
                                  - current_setting('superuser_reserved_connections')::int4 \
                                  - coalesce(current_setting('reserved_connections', true)::int4, 0)";

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    sources: Sources,
    /// How long clients wait for a statement, to compare with riprap's longest wait
    #[arg(long, value_name = "DURATION")]
    client_timeout: Option<humantime::Duration>,
    /// How many copies of riprap can run at once, surge pods included
    #[arg(long, value_name = "N")]
    replicas: Option<NonZeroUsize>,
    /// A postgres:// URL at which to read the server's max_connections. PGPASSWORD can give its password
    #[arg(long, value_name = "URL")]
    url: Option<String>,
}

pub fn check(args: &Args) -> Result<(), Failure> {
    let inputs = args.sources.inputs();
    let settings = replica::load(&inputs).map_err(Failure::settings)?;
    for warning in Replica::new(inputs, settings.clone()).map_err(Failure::settings)?.warnings() {
        note(&format!("warning: {warning}\n"));
    }
    let (client_timeout, replicas) = (args.client_timeout.map(Into::into), args.replicas.map(Into::into));
    let mut deployment = Deployment { client_timeout, replicas, server_connections: None };
    let database = args.url.as_ref().map(|url| Database::new(url, &settings)).transpose();
    let database = database.map_err(|fix| Failure::settings(format!("--url: {fix}")))?;
    block_on(1, async {
        if let Some(database) = database {
            let count = server_connections(&database.or_password(env::var("PGPASSWORD").ok())).await;
            deployment.server_connections = Some(count.map_err(|fault| Failure::runtime("ask --url", fault))?);
        }
        Failure::of_printing(print(&mut io::stdout().lock(), &settings, deployment))
    })
}

async fn server_connections(database: &Database) -> Result<usize, Fault> {
    let session = database.connect(Target::Any).await?;
    let row = session.bounded(session.client().query_typed_one(SERVER_CONNECTIONS, &[])).await?;
    session.close().await;
    Ok(row.try_get::<_, i32>(0)?.try_into().unwrap_or(0))
}

fn print(out: &mut impl Write, settings: &Settings, deployment: Deployment) -> io::Result<()> {
    for Effective { key, value, source, .. } in &settings.effective {
        writeln!(out, "{:SOURCE_COLUMN$} # {source}", format!("{key} = {value}"))?;
    }
    writeln!(out)?;
    if let Some(amqp) = &settings.amqp {
        for schedule in amqp.schedules() {
            writeln!(out, "schedule: {schedule}")?;
        }
        writeln!(out)?;
    }
    if let Some(count) = deployment.server_connections {
        writeln!(out, "server: max_connections less its reserve leaves {count} connections\n")?;
    }
    for advice in settings.advice(deployment) {
        writeln!(out, "advice: {advice}")?;
    }
    writeln!(out, "The settings are valid.")
}
