//! The metrics by pool.

use crate::harness::frontend::{bind, execute, parse, sync};
use crate::harness::{Database, Riprap, wait_until};

async fn expect(riprap: &Riprap, db: &Database, name: &str, value: u32) {
    let labels = [("database", &*db.name), ("user", &*db.user)];
    riprap.wait_for_metric(&format!("riprap_postgres_pool_{name}"), &labels, value.into()).await;
}

#[tokio::test]
async fn a_full_pool_is_told_from_the_others_and_the_pools_add_up_to_the_totals() {
    let (full, quiet) = (Database::shared().await, Database::shared().await);
    let riprap = Riprap::start(&full, "max_connections = 1\nconnect_timeout = '10m'").await;
    let (mut holder, mut late) = (full.via(&riprap).wire().await, full.via(&riprap).wire().await);
    let mut other = quiet.via(&riprap).wire().await;
    other.assert_usable().await;
    holder.run("CREATE TEMP TABLE pin (n int)").await;
    late.start("SELECT 1").await;
    for (name, in_full, in_quiet) in
        [("waiters", 1, 0), ("clients", 2, 1), ("pinned_clients", 1, 0), ("max_connections", 1, 1)]
    {
        expect(&riprap, &full, name, in_full).await;
        expect(&riprap, &quiet, name, in_quiet).await;
    }
    let longest_wait = async || riprap.metrics().await.sum("riprap_postgres_pool_longest_wait_seconds", &[]);
    wait_until("the wait to show", async || longest_wait().await > 0.0).await;

    riprap.reload("max_connections = 1\nconnect_timeout = '50ms'").await;
    late.reply().await.assert_error("53300");
    expect(&riprap, &full, "timeouts_total", 1).await;
    expect(&riprap, &quiet, "timeouts_total", 0).await;
    wait_until("the pools to add up", async || {
        let metrics = riprap.metrics().await;
        let sum = |prefix, name| metrics.sum(&format!("riprap_postgres_{prefix}{name}"), &[]);
        ["clients", "pinned_clients", "server_connections", "wait_seconds_count"]
            .iter()
            .all(|name| sum("pool_", name) == sum("", name))
    })
    .await;
    drop((holder, late));
    expect(&riprap, &full, "clients", 0).await;
}

#[tokio::test]
async fn one_scrape_counts_the_same_connections_in_the_pools_and_in_the_totals() {
    let db = Database::shared().await;
    let riprap = Riprap::start(&db, "").await;
    let mut clients = db.via(&riprap).wires(4).await;
    for (client, open) in clients.iter_mut().zip(1..) {
        client.run("BEGIN; SELECT 1").await;
        let metrics = riprap.metrics().await;
        let active = |name| metrics.sum(&format!("riprap_postgres_{name}"), &[("state", "active")]);
        assert_eq!([active("server_connections"), active("pool_server_connections")], [f64::from(open); 2]);
    }
}

#[tokio::test]
async fn queries_and_transactions_are_counted_whether_or_not_the_client_keeps_its_connection() {
    for mode in ["auto", "session"] {
        let db = Database::shared().await;
        let riprap = Riprap::start(&db, &format!("mode = '{mode}'")).await;
        let mut client = db.via(&riprap).wire().await;
        for sql in ["SELECT repeat('x', 100000)", "BEGIN", "SELECT pg_sleep(0.05)", "SELECT 2", "COMMIT"] {
            client.run(sql).await;
        }
        client.request([parse("one", "SELECT 1"), bind("", "one", &[]), execute(""), sync()]).await.ok();
        expect(&riprap, &db, "transactions_total", 3).await;
        expect(&riprap, &db, "queries_total", 6).await;
        let metrics = riprap.metrics().await;
        let total = |name| metrics.sum(&format!("riprap_postgres_pool_{name}_total"), &[]);
        assert!(
            0.05 <= total("query_seconds") && total("query_seconds") <= total("transaction_seconds"),
            "{metrics:?}"
        );
        assert!((100_000.0..101_000.0).contains(&total("sent_bytes")), "{metrics:?}");
        assert!((100.0..200.0).contains(&total("received_bytes")), "{metrics:?}");
    }
}

#[tokio::test]
async fn odd_names_stay_distinct_labels_and_a_pool_that_is_gone_loses_its_series() {
    let db = Database::shared().await;
    let riprap = Riprap::start(&db, "[postgres.auth]\nlogin_cache = '1ms'").await;
    let mut admin = db.admin().await;
    let login = |user: &str| db.via(&riprap).user(&format!("{}{user}", db.user)).password("odd");
    let label = |escaped: &str| format!("user=\"{}{escaped}\"", db.user);
    let names = [("\\", r"\\"), (r"\\", r"\\\\"), ("\"}\nforged 1", r#"\"}\nforged 1"#)];
    for (user, escaped) in names {
        admin.run(format!("CREATE ROLE \"{}\" LOGIN PASSWORD 'odd'", login(user).user.replace('"', "\"\""))).await;
        login(user).password("wrong").refusal().await.assert_fatal("28P01");
        assert!(!riprap.metrics().await.0.contains(&label(escaped)));
        login(user).wire().await;
        wait_until(escaped, async || riprap.metrics().await.0.contains(&label(escaped))).await;
    }
    admin.run(format!("DROP ROLE \"{}\"", login(names[0].0).user)).await;
    wait_until("the login to be refused", async || login(names[0].0).attempt().await.is_err()).await;
    wait_until("its series to go", async || !riprap.metrics().await.0.contains(&label(names[0].1))).await;
    assert!(riprap.metrics().await.0.contains(&label(names[1].1)));
}
