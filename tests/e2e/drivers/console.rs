//! Drivers, psql and an exporter on the SQL console.
//!
//! Each program gets an error and goes on, and ends the first client of `SHOW CLIENTS`. It prints the `total_sent` of
//! `SHOW STATS`, that client's `application_name`, and whether its `held_seconds` is a number from 0 up.

use std::process::Command;

use nix::sys::signal::Signal;
use tokio::net::TcpStream;

use super::command;
use super::driver::installed;
use crate::console::{Fixture, named};
use crate::harness::{Folder, Login, Port, Process, pg_program, run, wait_until};

async fn assert_ends_the_holder(program: impl FnOnce(&Login) -> Command) {
    let fixture = Fixture::new("").await;
    let _idle = fixture.client("idle").await;
    let mut holder = fixture.client("guilty").await;
    holder.run("SELECT repeat('x', 1234567)").await;
    holder.hold_connection().await;
    let sent = named(&fixture.console().await.run("SHOW STATS").await).remove(0).remove("total_sent").unwrap();
    assert!(sent.starts_with("1234"), "{sent}");
    let printed = run(&mut program(&fixture.login())).await;
    assert_eq!(printed.trim().to_lowercase(), format!("{sent} guilty true"));
    holder.until_closed().await.assert_fatal("57P01");
}

async fn python(interpreter: &str, driver: &str) {
    assert_ends_the_holder(|login| {
        let mut python = command(installed(interpreter), login);
        python.arg(installed("python/console.py")).arg(driver);
        python
    })
    .await;
}

#[tokio::test]
async fn psycopg_2() {
    python("/usr/bin/python3", "psycopg2").await;
}

#[tokio::test]
async fn psycopg_3_in_text_and_in_binary() {
    tokio::join!(python(".venv/bin/python", "psycopg"), python(".venv/bin/python", "psycopg_binary"));
}

#[tokio::test]
async fn asyncpg() {
    python(".venv/bin/python", "asyncpg").await;
}

#[tokio::test]
async fn node_postgres() {
    assert_ends_the_holder(|login| {
        let mut node = command("node", login);
        node.arg(installed("node/console.js"));
        node
    })
    .await;
}

#[tokio::test]
async fn jdbc() {
    assert_ends_the_holder(|login| {
        let mut java = command("java", login);
        java.args(["-XX:TieredStopAtLevel=1", "-cp", "/usr/share/java/postgresql.jar"]);
        java.arg(installed("java/Console.java"));
        java
    })
    .await;
}

#[tokio::test]
async fn pgx_and_lib_pq() {
    let folder = Folder::new();
    let program = folder.path().join("console");
    // Debian keeps the sources of its Go libraries here.
    let environment = [("GO111MODULE", "off"), ("GOPATH", "/usr/share/gocode"), ("CGO_ENABLED", "0")];
    run(Command::new("go").envs(environment).args(["build", "-o"]).args([&program, &installed("go/console/main.go")]))
        .await;
    for driver in ["pgx", "postgres"] {
        assert_ends_the_holder(|login| {
            let mut go = command(&program, login);
            go.arg(driver);
            go
        })
        .await;
    }
}

#[tokio::test]
async fn psql_goes_from_a_full_pool_to_its_holder() {
    let fixture = Fixture::new("max_connections = 1\nconnect_timeout = '10m'").await;
    let (mut holder, mut late) = (fixture.client("guilty").await, fixture.client("late").await);
    holder.hold_connection().await;
    late.start("SELECT 1").await;
    fixture.riprap.wait_for_waiters(1).await;
    let psql = async |sql: &str| run(command(pg_program("psql"), &fixture.login()).args(["-XAt", "-c", sql])).await;
    assert!(psql("show help").await.contains("SHOW HOLDERS|"));
    let holders = psql("show holders;").await;
    assert!(holders.lines().count() == 1 && holders.contains("|idle_in_transaction|"), "{holders}");
    assert_eq!(psql(&format!("kill_client {};", holders.split('|').next().unwrap())).await.trim(), "KILL_CLIENT");
    assert_eq!(late.reply().await.value(), "1");
}

#[tokio::test]
async fn debians_pgbouncer_exporter_works_unchanged() {
    let (fixture, folder, port) = (Fixture::new("max_connections = 7").await, Folder::new(), Port::reserve());
    let mut client = fixture.client("app").await;
    client.run("SELECT 1").await;
    let (address, login) = (port.address(), fixture.login());
    let mut exporter = command(installed("/usr/bin/prometheus-pgbouncer-exporter"), &login);
    exporter.args(["--host", "127.0.0.1", "--port", &address.port().to_string(), "--pgbouncer-host", "127.0.0.1"]);
    exporter.args(["--pgbouncer-port", &login.address.port().to_string()]);
    let mut exporter = Process::spawn(&mut exporter, &folder.path().join("log"), Signal::SIGKILL);
    wait_until("the exporter to listen", async || {
        assert_eq!(exporter.status(), None, "{:?}", std::fs::read_to_string(folder.path().join("log")));
        TcpStream::connect(address).await.is_ok()
    })
    .await;
    let scrape = format!(
        "import urllib.request as r; print(r.build_opener(r.ProxyHandler({{}})).open('http://{address}/metrics').read().decode())"
    );
    let metrics = run(Command::new("python3").args(["-c", &scrape])).await;
    let (database, user) = (&fixture.db.name, &fixture.db.user);
    for line in [
        format!("pgbouncer_requests_total{{database=\"{database}\"}} 1.0"),
        format!("pgbouncer_active_clients{{database=\"{database}\",user=\"{user}\"}} 1.0"),
        format!("pgbouncer_pool_size{{database=\"{database}\"}} 7.0"),
        "pgbouncer_used_servers 1.0".into(),
    ] {
        assert!(metrics.contains(&line), "{line} is not in {metrics}");
    }
}
