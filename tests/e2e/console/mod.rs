//! The SQL console. Its tests with real drivers are in `drivers/console.rs`.

mod acts;
mod logins;
mod protocol;
mod show;

use std::collections::BTreeMap;

use crate::harness::{Database, Login, Reply, Riprap, Wire};

pub const TOKEN: &str = "the-admin-token";

pub struct Fixture {
    pub db: Database,
    pub riprap: Riprap,
}

impl Fixture {
    pub async fn new(settings: &str) -> Self {
        let db = Database::shared().await;
        Self { riprap: Riprap::start(&db, &with_token(settings)).await, db }
    }

    pub fn login(&self) -> Login {
        login(&self.riprap)
    }

    pub async fn console(&self) -> Wire {
        self.login().wire().await
    }

    pub async fn client(&self, application: &str) -> Wire {
        self.db.via(&self.riprap).param("application_name", application).wire().await
    }
}

fn with_token(settings: &str) -> String {
    format!("{settings}\n[admin]\ntoken = '{TOKEN}'")
}

fn login(riprap: &Riprap) -> Login {
    Login::new(riprap.address, "anybody", TOKEN, "pgbouncer")
}

fn columns(reply: &Reply) -> Vec<String> {
    let mut rest = &reply.one('T').body[2..];
    std::iter::from_fn(|| {
        let (name, after) = rest.split_at(rest.iter().position(|byte| *byte == 0)?);
        rest = &after[19..];
        Some(String::from_utf8(name.into()).unwrap())
    })
    .collect()
}

/// Each row, by column.
pub fn named(reply: &Reply) -> Vec<BTreeMap<String, String>> {
    reply.rows().into_iter().map(|row| columns(reply).into_iter().zip(row).collect()).collect()
}

/// Some `columns` of each row of `SHOW what`, joined by spaces.
async fn show(console: &mut Wire, what: &str, columns: &str) -> Vec<String> {
    let rows = named(&console.run(format!("SHOW {what}")).await);
    rows.iter().map(|row| Vec::from_iter(columns.split(' ').map(|column| &*row[column])).join(" ")).collect()
}
