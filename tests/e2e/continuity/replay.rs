//! A client that loses its server gets the replies, and leaves the state, that it would with no loss.

use super::fixture::{COMMIT, Fixture, INSERT, SYNC, TABLES};
use super::script::{Script, finish, in_both_protocols, play};
use crate::harness::frontend::*;
use crate::harness::{Database, Postgres, Relay, Riprap};

/// Every Postgres message holds a zero byte.
const ANY_REQUEST: &str = "\0";

type Fault = fn(&Relay);

/// Plays `script` once for each fault, which comes before the step with its number.
async fn assert_unnoticed(fixture: &mut Fixture, script: &Script, faults: &[(usize, Fault)]) {
    let expected = finish(script.steps(), &mut fixture.direct).await;
    let before = fixture.recoveries("replayed").await + fixture.recoveries("committed").await;
    for (index, (step, fault)) in faults.iter().enumerate() {
        let (first, rest) = script.steps().split_at(*step);
        let mut replies = play(first, &mut fixture.client).await;
        fault(&fixture.relay);
        replies.extend(play(rest, &mut fixture.client).await);
        fixture.relay.wait_for_fault().await;
        replies.extend(finish(&[], &mut fixture.client).await);
        assert_eq!(replies, expected, "with fault {index}, before step {step}");
    }
    assert!(fixture.recoveries("replayed").await + fixture.recoveries("committed").await > before, "no loss was met");
}

/// Loses the answer to each step in turn. Before the last step it also cuts the connection, and loses the request.
async fn assert_rides_out_cuts(scripts: impl IntoIterator<Item = Script>) {
    let mut fixture = Fixture::new("").await;
    for script in scripts {
        let last = script.steps().len() - 1;
        let lose_answer: Fault = |relay| relay.lose_answer_to(ANY_REQUEST);
        let mut faults: Vec<_> = (0..=last).map(|step| (step, lose_answer)).collect();
        faults.push((last, |relay| relay.lose_request(ANY_REQUEST)));
        faults.push((last, Relay::cut));
        assert_unnoticed(&mut fixture, &script, &faults).await;
    }
}

/// Loses the commit of the last step, and then only its answer.
async fn assert_rides_out_lost_commits(fixture: &mut Fixture, script: Script) {
    let last = script.steps().len() - 1;
    let faults: [(_, Fault); 2] =
        [(last, |relay| relay.lose_request(COMMIT)), (last, |relay| relay.lose_answer_to(COMMIT))];
    assert_unnoticed(fixture, &script, &faults).await;
}

fn blocks() -> [Script; 2] {
    in_both_protocols(&["BEGIN", INSERT, "UPDATE t SET n = n + 1 RETURNING n", "SELECT n FROM t", "COMMIT"])
}

fn savepoints() -> [Script; 2] {
    let (first, again) = ("INSERT INTO keyed VALUES (1)", "INSERT INTO keyed SELECT put(1)");
    in_both_protocols(&["BEGIN", first, "SAVEPOINT a", again, "SELECT 1", "ROLLBACK TO a", INSERT, "COMMIT"])
}

fn copy_in_a_block() -> Script {
    Script::simple(&["BEGIN"])
        .exchange(&[query("COPY t (n) FROM STDIN")], "G")
        .exchange(&[copy_data("1\n2")], "")
        .request(&[copy_data("3\n"), copy_done()])
        .queries(&["COPY t TO STDOUT", "COMMIT"])
}

fn failed_copy() -> Script {
    Script::simple(&["BEGIN; SAVEPOINT a"])
        .exchange(&[query("COPY t (n) FROM STDIN")], "G")
        .request(&[copy_data("1\nnot a number\n")])
        .request(&[copy_done(), query("ROLLBACK TO a")])
        .queries(&[INSERT, "COMMIT"])
}

fn cursor() -> Script {
    let declare = "DECLARE c CURSOR FOR SELECT generate_series(1, 9)";
    Script::simple(&["BEGIN", declare, "FETCH 2 FROM c", INSERT, "FETCH 2 FROM c", "COMMIT"])
}

fn suspended_portal() -> Script {
    Script::simple(&["BEGIN"])
        .request(&[parse("", "SELECT put(generate_series(1, 5))"), bind("", "", &[]), fetch("", 2), sync()])
        .exchange(&[fetch("", 2), flush()], "s")
        .request(&[execute(""), sync()])
        .queries(&["COMMIT"])
}

fn named_statements() -> Script {
    let run = |name, value| [bind("", name, &[value]), execute(""), sync()];
    Script::default()
        .request(&[parse("a", "INSERT INTO t VALUES ($1)"), parse("b", "INSERT INTO keyed VALUES ($1)"), sync()])
        .queries(&["BEGIN"])
        .request(&run("a", "1"))
        .request(&[close_statement("a"), parse("a", "INSERT INTO t VALUES (-$1::int)"), sync()])
        .request(&run("a", "2"))
        .request(&run("b", "3"))
        .queries(&["DEALLOCATE b", "COMMIT"])
        .request(&[&[parse("b", "INSERT INTO once VALUES ($1)")][..], &run("b", "4")].concat())
        .request(&run("a", "5"))
}

fn local_settings() -> Script {
    let insert = "INSERT INTO t VALUES (1, current_setting('app.tenant')) RETURNING note";
    Script::simple(&["BEGIN", "SET LOCAL app.tenant = 'local'", insert, insert, "COMMIT"])
}

fn large_values() -> Script {
    let note = "x".repeat(300_000);
    Script::simple(&["BEGIN"])
        .request(&[parse("", "INSERT INTO t VALUES (1, $1)"), bind("", "", &[&note]), execute(""), sync()])
        .queries(&["SELECT repeat(note, 5) FROM t", "SELECT generate_series(1, 3000)", "COMMIT"])
}

fn pipeline() -> Script {
    let (second, third) = (statement("INSERT INTO t VALUES (2)"), statement("SELECT sum(n) FROM t"));
    Script::simple(&["BEGIN"])
        .exchange(&[statement(INSERT), sync(), second.clone(), third, sync(), query(INSERT)], "ZZZ")
        .exchange(&[second, sync(), statement("COMMIT"), sync()], "ZZ")
}

#[tokio::test]
async fn a_block_rides_out_cuts() {
    assert_rides_out_cuts(blocks()).await;
}

#[tokio::test]
async fn a_lone_write_rides_out_cuts() {
    let batch = Script::default().request(&[statement(INSERT), statement("SELECT put(2)"), sync()]);
    let flushed = Script::default().exchange(&[statement(INSERT), flush()], "C").request(&[statement(INSERT), sync()]);
    let several = Script::simple(&["INSERT INTO t VALUES (1); SELECT n FROM t; SELECT put(2)"]);
    let returning = in_both_protocols(&["INSERT INTO t VALUES (1) RETURNING n"]);
    assert_rides_out_cuts(returning.into_iter().chain([batch, flushed, several])).await;
}

#[tokio::test]
async fn a_lone_write_whose_commit_is_lost_runs_once() {
    let mut fixture = Fixture::new("").await;
    for sql in [INSERT, "SELECT put(1)", "INSERT INTO t SELECT generate_series(1, 3000) RETURNING n, repeat('x', 99)"] {
        assert_rides_out_lost_commits(&mut fixture, Script::simple(&[sql])).await;
    }
    let faults: [(_, Fault); 2] = [(0, |relay| relay.lose_request(SYNC)), (0, |relay| relay.lose_answer_to(SYNC))];
    assert_unnoticed(&mut fixture, &Script::extended(&["INSERT INTO t VALUES (1) RETURNING n"]), &faults).await;
}

#[tokio::test]
async fn a_commit_that_failed_gives_its_own_error() {
    let mut fixture = Fixture::new("").await;
    let twice = "INSERT INTO once VALUES (put(1)), (1)";
    for script in [Script::simple(&[twice]), Script::simple(&["BEGIN", twice, "COMMIT"])] {
        assert_rides_out_lost_commits(&mut fixture, script).await;
    }
}

#[tokio::test]
async fn a_commit_that_arrives_late_is_not_doubled() {
    let mut fixture = Fixture::new("").await;
    fixture.begin(&[INSERT]).await;
    let in_block = "SELECT pid FROM pg_stat_activity WHERE usename = current_user AND backend_xid IS NOT NULL";
    let old_backend = fixture.direct.value(in_block).await;
    fixture.relay.delay_request(COMMIT);
    assert_eq!(fixture.client.run("COMMIT").await.commands(), ["COMMIT"]);
    fixture.relay.deliver_delayed();
    fixture.db.wait_for_backends(0, &format!("pid = {old_backend}")).await;
    assert_eq!((fixture.rows().await.as_str(), fixture.recoveries("replayed").await), ("1", 1.0));
}

#[tokio::test]
async fn savepoints_and_their_errors_ride_out_cuts() {
    assert_rides_out_cuts(savepoints()).await;
}

#[tokio::test]
async fn copy_rides_out_cuts() {
    let (start, rows) = ("COPY t (n) FROM STDIN", [copy_data("1\n2\n"), copy_done()]);
    let simple = Script::default().exchange(&[query(start)], "G").request(&rows);
    let extended = Script::default().exchange(&[statement(start), sync()], "G").request(&[rows.concat(), sync()]);
    assert_rides_out_cuts([copy_in_a_block(), simple, extended]).await;
}

#[tokio::test]
async fn a_copy_that_failed_under_a_savepoint_rides_out_cuts() {
    assert_rides_out_cuts([failed_copy()]).await;
}

#[tokio::test]
async fn cursors_and_suspended_portals_keep_their_place() {
    assert_rides_out_cuts([cursor(), suspended_portal()]).await;
}

#[tokio::test]
async fn each_bind_is_replayed_with_the_statement_that_it_had() {
    assert_rides_out_cuts([named_statements()]).await;
}

#[tokio::test]
async fn local_settings_ride_out_cuts() {
    assert_rides_out_cuts([local_settings()]).await;
}

#[tokio::test]
async fn large_rows_and_parameters_are_replayed() {
    let mut fixture = Fixture::new("").await;
    assert_rides_out_lost_commits(&mut fixture, large_values()).await;
    assert_unnoticed(&mut fixture, &large_values(), &[(1, |relay| relay.lose_answer_to("xxxx"))]).await;
}

#[tokio::test]
async fn pipelines_ride_out_cuts() {
    let whole = ["BEGIN", INSERT, "SELECT put(2)", "COMMIT"].map(statement).concat();
    assert_rides_out_cuts([pipeline(), Script::default().request(&[whole, sync()])]).await;
}

#[tokio::test]
async fn a_client_keeps_the_tenant_that_its_lost_commit_set() {
    let mut fixture = Fixture::new("").await;
    let (old, new) = ("SET app.tenant = 'old'", "SET app.tenant = 'new'");
    let insert = "INSERT INTO t VALUES (1, current_setting('app.tenant'))";
    for script in [
        Script::simple(&[old, "BEGIN", insert, new, insert, "COMMIT"]),
        Script::extended(&[old, "BEGIN", insert, new, "COMMIT"]),
        Script::simple(&[old, "BEGIN", "SELECT set_config('app.tenant', 'new', false)", insert, "COMMIT"]),
        Script::simple(&[old, &format!("{insert}; {new}")]),
        Script::simple(&[old, "SET work_mem = '7MB'", "BEGIN", insert, "RESET work_mem", "COMMIT"]),
    ] {
        assert_rides_out_lost_commits(&mut fixture, script).await;
    }
}

#[tokio::test]
async fn a_client_does_not_keep_a_tenant_that_it_rolled_back() {
    let mut fixture = Fixture::new("").await;
    let (old, new) = ("SET app.tenant = 'old'", "SET app.tenant = 'new'");
    for script in in_both_protocols(&[old, "BEGIN", INSERT, "SAVEPOINT a", new, INSERT, "ROLLBACK TO a", "COMMIT"]) {
        assert_rides_out_lost_commits(&mut fixture, script).await;
    }
}

#[tokio::test]
async fn a_client_keeps_the_tenant_of_a_block_that_wrote_nothing() {
    let mut fixture = Fixture::new("").await;
    for script in
        in_both_protocols(&["SET app.tenant = 'old'", "BEGIN", "SET app.tenant = 'new'", "SELECT 1", "COMMIT"])
    {
        assert_rides_out_lost_commits(&mut fixture, script).await;
    }
}

#[tokio::test]
async fn a_write_that_looks_like_a_read_is_not_lost_with_its_commit() {
    let schema = "
        CREATE VIEW puts AS SELECT put(1);
        CREATE OPERATOR ### (FUNCTION = put, RIGHTARG = int);
        CREATE DOMAIN logged AS int CHECK (put(VALUE) > 0);
        CREATE FUNCTION run(sql text) RETURNS void LANGUAGE plpgsql AS 'BEGIN EXECUTE sql; END';";
    let mut fixture = Fixture::on(Database::shared().await, schema, "").await;
    for statements in [
        &["SELECT * FROM puts"][..],
        &["SELECT ### 1"],
        &["SELECT 1::logged"],
        &["DECLARE c CURSOR FOR SELECT put(1)", "FETCH c"],
        &["DECLARE c CURSOR FOR SELECT put(1)", "MOVE c"],
        &["EXPLAIN (ANALYZE, COSTS OFF, TIMING OFF, SUMMARY OFF, BUFFERS OFF) SELECT put(1)"],
        &["COPY (SELECT put(1)) TO STDOUT"],
        &["SELECT query_to_xml('SELECT put(1)', true, true, '')"],
        &["SELECT run('INS' || 'ERT INTO t VALUES (1)')"],
    ] {
        fixture.begin(statements).await;
        fixture.relay.lose_request(COMMIT);
        let reply = fixture.client.query("COMMIT").await;
        assert_eq!(
            (reply.commands(), fixture.rows().await),
            (vec!["COMMIT".into()], "1".into()),
            "{statements:?} {reply:?}"
        );
        fixture.direct.run("DELETE FROM t").await;
    }
}

#[tokio::test]
async fn a_notification_whose_commit_is_lost_is_heard_once() {
    let schema = "
        CREATE FUNCTION tell() RETURNS void LANGUAGE plpgsql AS 'BEGIN NOTIFY news, ''told''; END';
        CREATE FUNCTION on_update() RETURNS trigger LANGUAGE plpgsql
            AS 'BEGIN PERFORM pg_notify(''news'', ''told''); RETURN NULL; END';
        CREATE TRIGGER tell AFTER UPDATE ON keyed EXECUTE FUNCTION on_update();";
    let mut fixture = Fixture::on(Database::shared().await, schema, "").await;
    fixture.direct.run("LISTEN news").await;
    for sql in ["NOTIFY news, 'told'", "SELECT pg_notify('news', 'told')", "SELECT tell()", "UPDATE keyed SET n = 0"] {
        for fault in [Relay::lose_request, Relay::lose_answer_to] {
            fixture.begin(&[sql]).await;
            fault(&fixture.relay, COMMIT);
            fixture.client.run("COMMIT").await;
            // Notifications come in the order of their commits.
            let heard = fixture.direct.run("NOTIFY news, 'last'").await;
            assert_eq!(heard.all('A').count(), 2, "{sql} gave {heard:?}");
        }
    }
}

#[tokio::test]
async fn transactions_of_every_kind_ride_out_a_kill() {
    let mut server = Postgres::new().await;
    let db = server.database().await;
    let others =
        [copy_in_a_block(), failed_copy(), cursor(), suspended_portal(), local_settings(), large_values(), pipeline()];
    let scripts: Vec<_> = blocks().into_iter().chain(savepoints()).chain(others).collect();
    let (mut direct, mut expected) = (db.direct().wire().await, Vec::new());
    for (schema, script) in scripts.iter().enumerate() {
        direct.run(format!("CREATE SCHEMA s{schema}; SET search_path = s{schema}; {TABLES}")).await;
        let mut direct = db.direct().param("search_path", &format!("s{schema}")).wire().await;
        expected.push(finish(script.steps(), &mut direct).await);
    }
    direct.run("CREATE TABLE public.lone (n int)").await;
    let riprap = Riprap::start(&db, "lock_timeout = 0").await;
    let mut paused = Vec::new();
    for (schema, script) in scripts.iter().enumerate() {
        let mut client = db.via(&riprap).param("search_path", &format!("s{schema}")).wire().await;
        let (first, last) = script.steps().split_at(script.steps().len() - 1);
        paused.push((play(first, &mut client).await, last, client));
    }
    let (_lock, mut lone) = (db.lock("lone").await, db.via(&riprap).wires(2).await);
    lone[0].start("INSERT INTO lone VALUES (1)").await;
    lone[1].send([statement("INSERT INTO lone VALUES (2)"), sync()]).await;
    db.wait_for_backends(2, "wait_event_type = 'Lock'").await;

    server.crash().await;
    server.start().await;
    for ((mut replies, last, mut client), expected) in paused.into_iter().zip(expected) {
        replies.extend(finish(last, &mut client).await);
        assert_eq!(replies, expected);
    }
    for client in &mut lone {
        assert_eq!(client.reply().await.ok().commands(), ["INSERT 0 1"]);
    }
    assert_eq!(db.value("SELECT array_agg(n ORDER BY n) FROM lone").await, "{1,2}");
}

#[tokio::test]
async fn a_commit_that_is_found_reports_the_end_of_local_settings() {
    let mut fixture = Fixture::new("").await;
    fixture.begin(&["SET LOCAL TimeZone = 'Asia/Dubai'", INSERT]).await;
    fixture.relay.lose_answer_to(COMMIT);
    assert_eq!(fixture.client.run("COMMIT").await.tags(), "CSZ");
    assert_eq!(fixture.recoveries("committed").await, 1.0);
}
