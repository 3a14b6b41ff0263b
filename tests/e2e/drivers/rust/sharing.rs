//! What tokio-postgres applications do that poolers tend to break.

use std::pin::pin;

use futures_util::future::try_join_all;
use tokio_postgres::binary_copy::BinaryCopyInWriter;
use tokio_postgres::error::SqlState;
use tokio_postgres::types::{Kind, Type};
use tokio_postgres::{Error, NoTls};

use crate::harness::{Login, wait_until};

pub async fn run(login: &Login) -> Result<(), Error> {
    try_join_all((1..=8).map(|n| tenant(login, n))).await?;
    cancel(login).await
}

async fn tenant(login: &Login, n: i32) -> Result<(), Error> {
    let mut db = login.driver().await;
    db.batch_execute(&format!("SET app.tenant = {n}")).await?;

    // Futures polled together are pipelined, each with its own Sync.
    let insert = db.prepare("INSERT INTO notes (body) VALUES ($1) RETURNING tenant").await?;
    for row in try_join_all((0..10).map(|_| db.query_one(&insert, &[&"note"]))).await? {
        assert_eq!(row.get::<_, i32>(0), n);
    }

    // An unknown type is looked up with statements that the driver keeps for itself.
    let mood = db.prepare("SELECT $1::mood").await?;
    assert_eq!(mood.params()[0].kind(), &Kind::Enum(vec!["calm".into()]));

    let sink = db.copy_in("COPY scratch FROM STDIN BINARY").await?;
    let mut copy = pin!(BinaryCopyInWriter::new(sink, &[Type::INT4, Type::INT4]));
    for row in 0..500 {
        copy.as_mut().write(&[&n, &row]).await?;
    }
    assert_eq!(copy.finish().await?, 500);

    // Dropping a transaction or a statement sends a request whose answer nobody awaits.
    db.transaction().await?.execute("DELETE FROM notes", &[]).await?;
    drop(insert);

    let pages = db.transaction().await?;
    let portal = pages.bind("SELECT id FROM notes", &[]).await?;
    for expected in [4, 4, 2] {
        assert_eq!(pages.query_portal(&portal, 4).await?.len(), expected);
    }
    pages.commit().await
}

async fn cancel(login: &Login) -> Result<(), Error> {
    let (sleeper, watcher) = (login.driver().await, login.driver().await);
    let asleep = "SELECT FROM pg_stat_activity WHERE wait_event = 'PgSleep' AND usename = user";
    let cancel = async {
        wait_until("the sleep", async || watcher.execute(asleep, &[]).await.unwrap() == 1).await;
        sleeper.cancel_token().cancel_query(NoTls).await
    };
    let (slept, cancelled) = tokio::join!(sleeper.execute("SELECT pg_sleep(600)", &[]), cancel);
    cancelled?;
    assert_eq!(slept.unwrap_err().code(), Some(&SqlState::QUERY_CANCELED));
    sleeper.batch_execute("SELECT 1").await
}
