//! The promises of the security model that no topic's tests hold.

use std::fs;

use nix::sys::signal::Signal;

use crate::admin::http::ask;
use crate::cli::riprap;
use crate::harness::amqp::{Kind, Queue, Settlement};
use crate::harness::{BACKEND, Database, Folder, Port, Process, Relay, Riprap, wait_until};

#[tokio::test]
async fn two_users_of_one_database_never_share_a_backend() {
    let (db, other) = (Database::shared().await, Database::shared().await);
    // With room for only one connection, sharing it would be the easy way.
    let riprap = Riprap::start(&db, "max_total_connections = 1").await;
    let (own, others) = (db.via(&riprap), other.via(&riprap).database(&db.name));
    let (mut first, mut second) = (own.wire().await, others.wire().await);
    let who = format!("SELECT usename FROM pg_stat_activity WHERE pid = {BACKEND}");
    for _ in 0..2 {
        assert_eq!(first.value(&who).await, db.user);
        assert_eq!(second.value(&who).await, other.user);
    }
    others.password(&db.password).refusal().await.assert_fatal("28P01");
}

#[tokio::test]
async fn no_password_appears_in_the_fullest_log_the_status_or_an_error() {
    const WRONG: &str = "mistyped-hunter2";
    let (db, queue, folder) = (Database::shared().await, Queue::new(Kind::Classic).await, Folder::new());
    let (to_postgres, ports) = (Relay::to(&db).await, [(); 3].map(|()| Port::reserve()));
    let [postgres, amqp, admin] = ports.each_ref().map(Port::address);
    let settings = format!(
        "postgres = {{ listen = '{postgres}', servers = ['{}'], outage_timeout = '100ms' }}
         amqp = {{ listen = '{amqp}', servers = ['{}'] }}
         admin = {{ listen = '{admin}' }}",
        to_postgres.address,
        queue.broker()
    );
    let mut command = riprap(&["run", "--config"]);
    command.arg(folder.write("proxy.toml", settings)).env("RUST_LOG", "trace");
    let log = folder.write("log", "");
    let _riprap = Process::spawn(&mut command, &log, Signal::SIGKILL);
    let log = || fs::read_to_string(&log).unwrap();
    wait_until("riprap to listen", async || log().matches("listening service=").count() == 3).await;

    // Good and bad logins, a message that riprap logs in again to park, and an outage.
    let (mut client, mut consumer) = (db.at(postgres).wire().await, queue.login.at(amqp).client().await);
    let mut mistyped = queue.login.at(amqp);
    mistyped.password = WRONG.into();
    let mut shown = format!("{:?}", (db.at(postgres).password(WRONG).refusal().await, mistyped.refusal().await));
    queue.put(["bad"]).await;
    consumer.consume(&queue.name).await;
    consumer.take(Settlement::Reject).await;
    wait_until("the message to be parked", async || log().contains("message_parked")).await;
    shown += &format!("{:?}", queue.parked().take::<1>().await);
    to_postgres.go_down();
    shown += &format!("{:?}", client.query("SELECT 1").await.error().0);
    for request in ["GET /status", "GET /clients", "GET /metrics"] {
        shown += &ask(admin, request, &[]).await.body;
    }
    shown += &log();

    assert!(shown.contains("DEBUG") && shown.contains(&db.user), "{shown}");
    for password in [&db.password, &queue.login.password, WRONG] {
        assert!(!shown.contains(password), "{password} is in: {shown}");
    }
}
