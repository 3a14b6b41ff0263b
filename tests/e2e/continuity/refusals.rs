//! A transaction that may not be replayed gets the true signal, with the reason in its detail and in the metrics.

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use super::fixture::{COMMIT, Fixture, INSERT, RECOVERIES, SYNC};
use crate::harness::frontend::*;
use crate::harness::{Database, Postgres, Reply};

/// Asserts that `reply` ends a transaction for `reason`, the `count`th to end so, and that the client can go on.
async fn assert_lost(fixture: &mut Fixture, reply: &Reply, reason: &str, count: usize) {
    reply.assert_signal("40001", "transaction", "transaction_lost");
    fixture.assert_reason(reply, "lost", reason, count).await;
    fixture.client.run("ROLLBACK").await;
    fixture.client.assert_usable().await;
}

/// Asserts that the open transaction has been lost for `reason`, and that its commit writes nothing.
async fn assert_commit_fails(fixture: &mut Fixture, reason: &str, count: usize) {
    fixture.riprap.wait_for_metric(RECOVERIES, &[("outcome", "lost")], count as f64).await;
    let reply = fixture.client.query("COMMIT").await;
    assert_lost(fixture, &reply, reason, count).await;
    assert_eq!(fixture.rows().await, "");
}

/// Cuts the connection of a block with each of these lists of statements.
async fn assert_not_replayed(fixture: &mut Fixture, reason: &str, blocks: &[&[&str]]) {
    for (index, statements) in blocks.iter().enumerate() {
        fixture.begin(statements).await;
        fixture.relay.cut();
        assert_commit_fails(fixture, reason, index + 1).await;
    }
}

async fn assert_unknown(fixture: &Fixture, reply: &Reply, reason: &str, count: usize) {
    reply.assert_signal("08R07", "unknown", "outcome_unknown");
    fixture.assert_reason(reply, "unknown", reason, count).await;
}

/// Cuts the connection, and runs `sql` directly before riprap can open another.
async fn change_during_a_cut(fixture: &mut Fixture, sql: &str) {
    fixture.relay.hold_new_connections();
    fixture.relay.cut();
    fixture.direct.run(sql).await;
    fixture.relay.heal();
}

#[tokio::test]
async fn a_differing_reply_gives_40001() {
    let mut fixture = Fixture::on(Database::shared().await, "INSERT INTO keyed VALUES (1)", "").await;
    let cases = [
        ("SELECT n FROM keyed", "UPDATE keyed SET n = 2"),
        ("SELECT n FROM keyed", "INSERT INTO keyed VALUES (3)"),
        ("SELECT n FROM keyed", "DELETE FROM keyed WHERE n = 3"),
        ("UPDATE keyed SET n = 9", "DELETE FROM keyed"),
        ("INSERT INTO keyed VALUES (1)", "INSERT INTO keyed VALUES (1)"),
        ("SELECT n FROM keyed", "ALTER TABLE keyed ALTER n TYPE bigint"),
    ];
    for (index, (sql, change)) in cases.into_iter().enumerate() {
        fixture.begin(&[INSERT, sql]).await;
        change_during_a_cut(&mut fixture, change).await;
        assert_commit_fails(&mut fixture, "diverged", index + 1).await;
    }
}

#[tokio::test]
async fn a_lost_commit_is_not_sent_again_after_a_differing_reply() {
    let mut fixture = Fixture::new("").await;
    // It has more replies than riprap holds back.
    let large = "INSERT INTO t SELECT generate_series(1, 3000) RETURNING random(), repeat('x', 99)";
    let block = [statement("BEGIN"), statement("SELECT put(1), random()"), flush()].concat();
    let cases = [
        (query("BEGIN; SELECT put(1), random()"), 'Z', query("COMMIT"), COMMIT),
        (block, 'D', [statement("COMMIT"), sync()].concat(), SYNC),
        ([statement("SELECT put(1), random()"), flush()].concat(), 'D', sync(), SYNC),
    ];
    for (index, (work, last, commit, marker)) in cases.into_iter().enumerate() {
        fixture.client.send([work]).await;
        fixture.client.until(last).await;
        fixture.relay.lose_request(marker);
        let reply = fixture.client.request([commit]).await;
        assert_lost(&mut fixture, &reply, "diverged", index + 1).await;
    }
    fixture.relay.lose_request(COMMIT);
    let reply = fixture.client.query(large).await;
    assert_lost(&mut fixture, &reply, "diverged", 4).await;
    assert_eq!(fixture.rows().await, "");
}

#[tokio::test]
async fn a_replay_whose_begin_is_not_reached_commits_nothing() {
    let mut fixture = Fixture::new("").await;
    fixture.client.run("INSERT INTO keyed VALUES (1); BEGIN").await;
    fixture.client.run(INSERT).await;
    change_during_a_cut(&mut fixture, "INSERT INTO keyed VALUES (1)").await;
    assert_commit_fails(&mut fixture, "diverged", 1).await;
}

#[tokio::test]
async fn the_lost_commit_of_an_aborted_block_is_not_called_a_commit() {
    let mut fixture = Fixture::new("").await;
    fixture.begin(&["SELECT 1"]).await;
    fixture.client.query("SELECT 1 / 0").await.assert_status('E');
    fixture.relay.lose_answer_to(COMMIT);
    fixture.client.send([query("COMMIT"), query("SELECT 1")]).await;
    fixture.client.reply().await.assert_signal("40001", "transaction", "transaction_lost");
}

#[tokio::test]
async fn a_transaction_that_its_client_cancelled_is_not_replayed() {
    let mut fixture = Fixture::new("").await;
    fixture.begin(&[INSERT, "SAVEPOINT a"]).await;
    fixture.client.start("SELECT pg_sleep(600)").await;
    fixture.db.wait_for_sleeper().await;
    fixture.client.cancel().await;
    fixture.client.reply().await.assert_error("57014");
    fixture.client.run("ROLLBACK TO a").await;
    fixture.relay.cut();
    assert_commit_fails(&mut fixture, "cancelled", 1).await;
}

#[tokio::test]
async fn a_cancel_ends_the_wait_for_a_replay() {
    let mut fixture = Fixture::new("outage_timeout = '10m'").await;
    fixture.begin(&[INSERT]).await;
    fixture.relay.hold_new_connections();
    fixture.relay.lose_request("put(2)");
    fixture.client.start("SELECT put(2)").await;
    fixture.relay.wait_for_fault().await;
    fixture.riprap.wait_for_log(&["connection_failed"]).await;
    fixture.client.cancel().await;
    let reply = fixture.client.reply().await;
    fixture.relay.heal();
    assert_lost(&mut fixture, &reply, "cancelled", 1).await;
}

#[tokio::test]
async fn a_transaction_that_an_administrator_terminated_is_not_replayed() {
    let mut fixture = Fixture::new("").await;
    fixture.begin(&[INSERT]).await;
    fixture.direct.run(format!("SELECT pg_terminate_backend({})", fixture.client.backend().await)).await;
    assert_commit_fails(&mut fixture, "terminated", 1).await;

    fixture.client.start("INSERT INTO t SELECT 1 FROM pg_sleep(600)").await;
    fixture.db.wait_for_sleeper().await;
    let sleeper = "FROM pg_stat_activity WHERE wait_event = 'PgSleep' AND usename = current_user";
    fixture.direct.run(format!("SELECT pg_terminate_backend(pid) {sleeper}")).await;
    let reply = fixture.client.reply().await;
    assert_lost(&mut fixture, &reply, "terminated", 2).await;
}

#[tokio::test]
async fn a_transaction_that_the_idle_timeout_ended_is_not_replayed() {
    let mut fixture = Fixture::new("").await;
    fixture.client.run(format!("BEGIN; {INSERT}; SET LOCAL idle_in_transaction_session_timeout = '500ms'")).await;
    assert_commit_fails(&mut fixture, "timed_out", 1).await;
}

#[tokio::test]
async fn only_the_transaction_that_crashed_the_server_is_not_replayed() {
    let server = Postgres::new().await;
    let mut fixture = Fixture::on(server.database().await, "", "").await;
    let mut bystander = fixture.db.via(&fixture.riprap).wire().await;
    bystander.run("BEGIN; INSERT INTO t VALUES (2)").await;
    fixture.begin(&[INSERT]).await;
    let backend = fixture.client.backend().await;
    fixture.client.start("SELECT pg_sleep(600)").await;
    fixture.db.wait_for_sleeper().await;
    kill(Pid::from_raw(backend.parse().unwrap()), Signal::SIGKILL).unwrap();

    let reply = fixture.client.reply().await;
    assert_lost(&mut fixture, &reply, "crashes", 1).await;
    bystander.run("COMMIT").await;
    assert_eq!(bystander.value("SELECT array_agg(n) FROM t").await, "{2}");
}

#[tokio::test]
async fn a_pinned_clients_transaction_is_not_replayed() {
    let mut fixture = Fixture::new("").await;
    fixture.client.run("CREATE TEMPORARY TABLE scratch ()").await;
    fixture.begin(&[INSERT]).await;
    fixture.relay.lose_request("put(2)");
    fixture.client.start("SELECT put(2)").await;
    let reply = fixture.client.until_closed().await;
    fixture.assert_reason(reply.assert_fatal("08006"), "lost", "pinned", 1).await;
    assert_eq!(fixture.rows().await, "");
}

#[tokio::test]
async fn a_transaction_that_may_have_pinned_its_client_is_not_replayed() {
    let blocks: [&[_]; 2] =
        [&[INSERT, "CREATE TEMPORARY TABLE scratch ()"], &["DECLARE c CURSOR WITH HOLD FOR SELECT 1", INSERT]];
    assert_not_replayed(&mut Fixture::new("").await, "pinned", &blocks).await;
}

#[tokio::test]
async fn a_client_whose_listen_went_with_a_lost_commit_is_closed() {
    let mut fixture = Fixture::new("").await;
    fixture.begin(&["LISTEN news", INSERT]).await;
    fixture.relay.lose_answer_to(COMMIT);
    fixture.client.start("COMMIT").await;
    let reply = fixture.client.until_closed().await;
    assert_eq!((reply.commands(), reply.error().severity()), (vec!["COMMIT".into()], "FATAL"), "{reply:?}");
    assert_eq!(fixture.rows().await, "1");
}

#[tokio::test]
async fn a_transaction_with_a_lock_is_not_replayed() {
    let schema = "CREATE FUNCTION guard() RETURNS void LANGUAGE sql AS 'SELECT pg_advisory_xact_lock(1)'";
    let mut fixture = Fixture::on(Database::shared().await, schema, "").await;
    let blocks: [&[_]; 4] = [
        &["SELECT pg_advisory_xact_lock(1)", INSERT],
        &[INSERT, "SELECT pg_try_advisory_xact_lock_shared(1, 2)"],
        &["SELECT guard()", INSERT],
        &["LOCK TABLE keyed", INSERT],
    ];
    assert_not_replayed(&mut fixture, "lock", &blocks).await;
}

#[tokio::test]
async fn a_transaction_that_holds_a_snapshot_is_not_replayed() {
    let mut fixture = Fixture::new("").await;
    let starts = [
        &["BEGIN ISOLATION LEVEL REPEATABLE READ"][..],
        &["START TRANSACTION ISOLATION LEVEL SERIALIZABLE; SELECT 1"],
        &["BEGIN", "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ"],
        &["BEGIN", "SET transaction_isolation = 'serializable'"],
        &["SET SESSION CHARACTERISTICS AS TRANSACTION ISOLATION LEVEL REPEATABLE READ", "BEGIN"],
    ];
    for (index, start) in starts.into_iter().enumerate() {
        for sql in start.iter().chain([&INSERT]) {
            fixture.client.run(sql).await;
        }
        fixture.relay.cut();
        assert_commit_fails(&mut fixture, "snapshot", index + 1).await;
    }
}

#[tokio::test]
async fn a_transaction_that_holds_its_roles_default_snapshot_is_not_replayed() {
    let db = Database::shared().await;
    db.alter_role("SET default_transaction_isolation = 'serializable'").await;
    assert_not_replayed(&mut Fixture::on(db, "", "").await, "snapshot", &[&[INSERT]]).await;
}

#[tokio::test]
async fn effects_outside_the_transaction_happen_once() {
    let db = Database::shared().await;
    let Database { name, user, password, address, .. } = &db;
    let (host, port) = (address.ip(), address.port());
    let rights = format!(
        "CREATE EXTENSION dblink; CREATE EXTENSION postgres_fdw;
         GRANT USAGE ON FOREIGN DATA WRAPPER postgres_fdw TO {user}; GRANT pg_execute_server_program TO {user}"
    );
    db.admin().await.run(rights).await;
    let audit = format!(
        "dblink_exec('host={host} port={port} dbname={name} user={user} password={password}', 'INSERT INTO audit VALUES (1)')"
    );
    let schema = format!(
        "CREATE TABLE audit (n int);
         CREATE FUNCTION audit() RETURNS trigger LANGUAGE plpgsql AS $$BEGIN PERFORM {audit}; RETURN NULL; END$$;
         CREATE TRIGGER audit AFTER INSERT ON keyed EXECUTE FUNCTION audit();
         CREATE SERVER own FOREIGN DATA WRAPPER postgres_fdw OPTIONS (host '{host}', port '{port}', dbname '{name}');
         CREATE USER MAPPING FOR CURRENT_USER SERVER own OPTIONS (user '{user}', password '{password}');
         CREATE FOREIGN TABLE far (n int) SERVER own OPTIONS (table_name 'once')"
    );
    let mut fixture = Fixture::on(db, &schema, "").await;
    let blocks: [&[_]; 4] = [
        &[INSERT, &format!("SELECT {audit}")],
        &[INSERT, "INSERT INTO keyed VALUES (1)"],
        &[INSERT, "INSERT INTO far VALUES (1)"],
        &[INSERT, "COPY (SELECT WHERE false) TO PROGRAM 'true'"],
    ];
    assert_not_replayed(&mut fixture, "external_effects", &blocks).await;
    assert_eq!(fixture.direct.value("SELECT count(*) FROM audit").await, "2");

    fixture.begin(&[INSERT, "INSERT INTO far VALUES (1)"]).await;
    fixture.relay.lose_request(COMMIT);
    let reply = fixture.client.query("COMMIT").await;
    assert_unknown(&fixture, &reply, "external_effects", 1).await;
}

#[tokio::test]
async fn a_transaction_that_began_after_a_commit_in_the_same_message_is_not_replayed() {
    let mut fixture = Fixture::new("").await;
    let first = "INSERT INTO once SELECT count(*) FROM once";
    let blocks: [&[_]; 2] = [&[first, "COMMIT; BEGIN", INSERT], &[first, "COMMIT AND CHAIN", INSERT]];
    assert_not_replayed(&mut fixture, "pipelined", &blocks).await;
    assert_eq!(fixture.direct.value("SELECT count(*) FROM once").await, "2");
}

#[tokio::test]
async fn a_transaction_is_not_replayed_once_an_acknowledged_commit_is_gone() {
    let mut server = Postgres::new().await;
    let mut fixture = Fixture::on(server.database().await, "", "").await;
    server.stop_wal_writer().await;
    fixture.client.run("SET synchronous_commit = off").await;
    fixture.client.run("INSERT INTO keyed VALUES (1)").await;
    fixture.begin(&[INSERT]).await;
    server.crash().await;
    server.start().await;
    fixture.direct = fixture.db.direct().wire().await;
    assert_eq!(fixture.direct.value("SELECT count(*) FROM keyed").await, "0");
    assert_commit_fails(&mut fixture, "commits_gone", 1).await;
}

#[tokio::test]
async fn a_lost_commit_that_only_notified_is_unknown_after_a_crash() {
    let mut server = Postgres::new().await;
    let mut fixture = Fixture::on(server.database().await, "", "").await;
    fixture.begin(&["NOTIFY news"]).await;
    fixture.relay.go_silent_at(COMMIT);
    fixture.client.start("COMMIT").await;
    fixture.relay.wait_for_fault().await;
    server.crash().await;
    server.start().await;
    fixture.relay.cut();
    fixture.relay.heal();
    let reply = fixture.client.reply().await;
    assert_unknown(&fixture, &reply, "notified", 1).await;
}

#[tokio::test]
async fn a_transaction_that_outgrew_its_journal_is_looked_up_but_not_replayed() {
    let mut fixture = Fixture::new("max_journal = '8KiB'").await;
    let large = format!("INSERT INTO t VALUES (1, '{}')", "x".repeat(5000));
    assert_not_replayed(&mut fixture, "too_large", &[&[&large, &large]]).await;

    fixture.begin(&[&large, &large]).await;
    fixture.relay.lose_answer_to(COMMIT);
    fixture.client.run("COMMIT").await;
    fixture.begin(&[&large]).await;
    fixture.relay.lose_request(COMMIT);
    fixture.client.run("COMMIT").await;
    assert_eq!(fixture.rows().await, "1 1 1");
}

#[tokio::test]
async fn a_transaction_is_replayed_six_times() {
    let mut fixture = Fixture::new("").await;
    fixture.begin(&[INSERT]).await;
    for _ in 0..6 {
        fixture.relay.lose_request("count(*) FROM t\0");
        assert_eq!(fixture.client.value("SELECT count(*) FROM t").await, "1");
    }
    fixture.relay.cut();
    assert_commit_fails(&mut fixture, "attempts", 1).await;
}

#[tokio::test]
async fn with_no_server_in_time_a_transaction_is_lost_and_a_commit_unknown() {
    let mut fixture = Fixture::new("outage_timeout = '2s'").await;
    let mut committer = fixture.db.via(&fixture.riprap).wire().await;
    fixture.begin(&[INSERT]).await;
    committer.run("BEGIN; INSERT INTO keyed VALUES (1)").await;
    fixture.relay.go_silent_at(COMMIT);
    committer.start("COMMIT").await;
    fixture.relay.wait_for_fault().await;
    fixture.relay.go_down();

    assert_unknown(&fixture, &committer.reply().await, "no_server", 1).await;
    let reply = fixture.client.query("COMMIT").await;
    fixture.assert_reason(reply.assert_error("40001"), "lost", "no_server", 1).await;
}

#[tokio::test]
async fn a_commit_with_no_transaction_id_is_unknown() {
    let mut fixture = Fixture::new("").await;
    let requests = [format!("BEGIN; {INSERT}; COMMIT"), format!("DO $$BEGIN {INSERT}; END$$")];
    for (index, sql) in requests.into_iter().enumerate() {
        fixture.relay.lose_answer_to(INSERT);
        let reply = fixture.client.query(sql).await;
        assert_unknown(&fixture, &reply, "no_transaction_id", index + 1).await;
    }
    fixture.direct.wait_for("SELECT count(*) FROM t", "2").await;
}

#[tokio::test]
async fn a_server_that_tells_too_little_still_takes_writes() {
    let db = Database::shared().await;
    db.admin().await.run("REVOKE EXECUTE ON FUNCTION pg_current_wal_insert_lsn FROM PUBLIC").await;
    let mut fixture = Fixture::on(db, "", "").await;
    assert_not_replayed(&mut fixture, "unsupported", &[&[INSERT]]).await;
    fixture.client.run(INSERT).await;
}

/// The settings that turn `switch` off for `db`: everywhere, and on its route alone.
fn turning_off(switch: &str, db: &Database) -> [String; 2] {
    [format!("{switch} = false"), format!("routes = [{{ database = '{}', {switch} = false }}]", db.name)]
}

#[tokio::test]
async fn with_replay_off_a_commit_is_still_looked_up() {
    for place in 0..2 {
        let db = Database::shared().await;
        let settings = &turning_off("replay_transactions", &db)[place];
        let mut fixture = Fixture::on(db, "", settings).await;
        assert_not_replayed(&mut fixture, "disabled", &[&[INSERT]]).await;
        fixture.relay.lose_request(COMMIT);
        let reply = fixture.client.query(INSERT).await;
        assert_lost(&mut fixture, &reply, "disabled", 2).await;
        fixture.relay.lose_answer_to(COMMIT);
        fixture.client.run(INSERT).await;
        assert_eq!((fixture.rows().await.as_str(), fixture.recoveries("committed").await), ("1", 1.0));
    }
}

#[tokio::test]
async fn with_look_ups_off_a_transaction_is_still_replayed() {
    for place in 0..2 {
        let db = Database::shared().await;
        let settings = &turning_off("resolve_commits", &db)[place];
        let mut fixture = Fixture::on(db, "", settings).await;
        fixture.begin(&[INSERT]).await;
        fixture.relay.lose_answer_to("put(2)");
        fixture.client.run("SELECT put(2)").await;
        fixture.relay.lose_answer_to(COMMIT);
        let reply = fixture.client.query("COMMIT").await;
        assert_unknown(&fixture, &reply, "disabled", 1).await;
        assert_eq!(fixture.rows().await, "1 2");
    }
}

#[tokio::test]
async fn a_route_can_turn_both_on_and_enlarge_the_journal() {
    let db = Database::shared().await;
    let settings = format!(
        "resolve_commits = false\nreplay_transactions = false\nmax_journal = '8KiB'
         routes = [{{ database = '{}', resolve_commits = true, replay_transactions = true, max_journal = '64KiB' }}]",
        db.name
    );
    let mut fixture = Fixture::on(db, "", &settings).await;
    fixture.relay.lose_request(COMMIT);
    fixture.client.run(format!("INSERT INTO t VALUES (1, '{}')", "x".repeat(20_000))).await;
    assert_eq!((fixture.rows().await.as_str(), fixture.recoveries("replayed").await), ("1", 1.0));
}

#[tokio::test]
async fn a_transaction_that_uses_an_unlogged_table_is_replayed_after_a_cut_but_not_after_a_crash() {
    let mut server = Postgres::new().await;
    let mut fixture = Fixture::on(server.database().await, "CREATE UNLOGGED TABLE cache (n int)", "").await;
    fixture.begin(&["INSERT INTO cache VALUES (1)"]).await;
    fixture.relay.cut();
    fixture.client.run("COMMIT").await;
    fixture.begin(&["INSERT INTO cache VALUES (2)"]).await;
    server.crash().await;
    server.start().await;
    let reply = fixture.client.query("SELECT 1").await;
    assert_lost(&mut fixture, &reply, "commits_gone", 1).await;
}

#[tokio::test]
async fn a_query_that_follows_an_execute_without_a_sync_is_never_doubled() {
    let mut fixture = Fixture::new("").await;
    let status = fixture.client.request([statement(INSERT), query("SELECT 1")]).await.ok().status();
    fixture.relay.lose_answer_to("VALUES (2)");
    let code = fixture.client.query("INSERT INTO t VALUES (2)").await.code();
    // Postgres 18 leaves the first insert's transaction open.
    let (expected, rows) = if status == 'T' { (Some("08R07"), "") } else { (None, "1 2") };
    assert_eq!((code.as_deref(), &*fixture.rows().await), (expected, rows));
}
