//! Real drivers and tools at their default settings, and the claims of `docs/drivers.md`.

mod cancels;
mod console;
mod driver;
mod npgsql;
mod pdo;
mod retry;
mod rolling;
mod rust;
mod sharing;
mod signals;
mod tools;

use std::path::Path;
use std::process::Command;

use crate::harness::{Login, Riprap};

const DOCS: &str = include_str!("../../../docs/drivers.md");

/// A command that finds `login` in libpq's variables, and none of the developer's own there.
fn command(program: impl AsRef<Path>, login: &Login) -> Command {
    let mut command = Command::new(program.as_ref());
    for (name, _) in std::env::vars_os() {
        if name.as_encoded_bytes().starts_with(b"PG") {
            command.env_remove(name);
        }
    }
    command
        .env("PGHOST", login.address.ip().to_string())
        .env("PGPORT", login.address.port().to_string())
        .env("PGUSER", &login.user)
        .env("PGPASSWORD", &login.password)
        .env("PGDATABASE", &login.database);
    command
}

async fn signals_sent(riprap: &Riprap, reason: &str) -> f64 {
    let metrics = riprap.metrics().await;
    metrics.sum("riprap_postgres_signals_total", &[("reason", reason)])
}

/// Makes a test of `$check` for each driver.
macro_rules! for_each_driver {
    ($check:ident) => {
        super::for_each_driver!($check: psycopg Psycopg, asyncpg Asyncpg, sqlalchemy SqlAlchemy,
            node_postgres NodePostgres, jdbc Jdbc, tokio_postgres TokioPostgres);
    };
    ($check:ident: $($test:ident $kind:ident),*) => {
        mod $check {
            $(#[tokio::test]
            async fn $test() {
                super::$check(super::Kind::$kind).await;
            })*
        }
    };
}
use for_each_driver;
