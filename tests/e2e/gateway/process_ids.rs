//! A process id stands for one client, whether it came from the login or from `pg_backend_pid()`.

use tokio::task::JoinSet;

use crate::harness::frontend::*;
use crate::harness::{BACKEND, Database, Login, Port, Postgres, Reply, Riprap, Wire};

const SLEEP: &str = "SELECT pg_sleep(600)";

fn cancel(target: &Wire) -> String {
    format!("SELECT pg_cancel_backend({})", target.pid())
}

fn end(target: &Wire) -> String {
    format!("SELECT pg_terminate_backend({})", target.pid())
}

async fn sleep(db: &Database, client: &mut Wire) {
    client.start(SLEEP).await;
    db.wait_for_sleeper().await;
}

async fn assert_terminated(client: &mut Wire) {
    let reply = client.until_closed().await;
    assert_eq!(reply.assert_fatal("57P01").error().message(), "terminating connection due to administrator command");
}

/// Another user of `db`, with these role options.
async fn user(db: &Database, riprap: &Riprap, name: &str, options: &str) -> Login {
    let name = format!("{}_{name}", db.user);
    db.admin().await.run(format!("CREATE ROLE {name} LOGIN PASSWORD '{}' {options}", db.password)).await;
    db.via(riprap).user(&name)
}

fn bind_binary(statement: &str, value: &[u8]) -> Vec<u8> {
    let length = u32::try_from(value.len()).unwrap().to_be_bytes();
    frame(b'B', [b"\0", statement.as_bytes(), &[0, 0, 1, 0, 1, 0, 1], &length, value, &[0, 0]].concat())
}

/// Requests that call `function` with `id`, each in another way.
fn calls(function: &str, id: u32) -> Vec<Vec<u8>> {
    let bound = |name, argument: &str, bind: Vec<u8>| {
        let parse = parse(name, format!("SELECT {function}({argument})"));
        [close_statement(name), parse, bind, describe_portal(""), execute(""), sync()].concat()
    };
    let text = |name| bind("", name, &[&id.to_string()]);
    vec![
        query(format!("SELECT {function}({id})")),
        query(format!("select PG_CATALOG.{}( '{id}' ) AS done;", function.to_uppercase())),
        query(format!("SELECT * FROM \"{function}\"(CAST({id} AS bigint)::int)")),
        query(format!(
            "BEGIN; SET LOCAL client_min_messages = error; SELECT {function}({id}); SHOW client_min_messages; END"
        )),
        bound("", &id.to_string(), bind("", "", &[])),
        bound("s", &format!("{id}::int4"), bind("", "s", &[])),
        bound("", "$1", text("")),
        bound("s", "$1::text::int", text("s")),
        bound("s", "$1", bind_binary("s", &id.to_be_bytes())),
        bound("", "$1::int8::int4", bind_binary("", &u64::from(id).to_be_bytes())),
    ]
}

#[tokio::test]
async fn every_way_to_call_gives_caller_and_target_what_they_get_direct() {
    let db = Database::shared().await;
    let riprap = Riprap::start(&db, "").await;
    let mut outcomes: Vec<Vec<Reply>> = Vec::new();
    for login in [db.direct(), db.via(&riprap)] {
        let (mut caller, mut replies) = (login.wire().await, Vec::new());
        for way in 0..calls("", 0).len() {
            let mut target = login.wire().await;
            let [cancel, end] =
                ["pg_cancel_backend", "pg_terminate_backend"].map(|it| calls(it, target.pid()).remove(way));
            sleep(&db, &mut target).await;
            replies.push(caller.request([&cancel]).await);
            replies.push(target.reply().await.assert_error("57014").clone());
            replies.push(caller.request([&cancel]).await);
            target.assert_usable().await;
            if way % 2 == 0 {
                sleep(&db, &mut target).await;
            }
            replies.push(caller.request([&end]).await);
            assert_terminated(&mut target).await;
        }
        outcomes.push(replies);
    }
    outcomes[0].iter().zip(&outcomes[1]).for_each(|(direct, proxied)| assert_eq!(direct, proxied));
}

#[tokio::test]
async fn one_prepared_statement_reaches_whichever_id_is_bound() {
    let db = Database::shared().await;
    let riprap = Riprap::start(&db, "").await;
    let (mut caller, mut target, mut direct) =
        (db.via(&riprap).wire().await, db.via(&riprap).wire().await, db.direct().wire().await);
    caller.request([parse("s", "SELECT pg_cancel_backend($1), $1"), sync()]).await.ok();
    caller.run("BEGIN").await;
    for target in [&mut target, &mut direct] {
        sleep(&db, target).await;
        let id = target.pid().to_string();
        assert_eq!(caller.request([bind("", "s", &[&id]), execute(""), sync()]).await.rows(), [["t", &id]]);
        target.reply().await.assert_error("57014");
    }
    let unknown = (target.pid() ^ 1).to_string();
    let reply = caller.request([bind("", "s", &[&unknown]), execute(""), sync()]).await;
    assert_eq!((reply.tags().as_str(), reply.rows()[0][0].as_str()), ("2NDCZ", "f"));
}

#[tokio::test]
async fn a_call_that_the_server_does_not_evaluate_does_nothing() {
    let db = Database::shared().await;
    let riprap = Riprap::start(&db, "").await;
    let (mut caller, mut target) = (db.via(&riprap).wire().await, db.via(&riprap).wire().await);
    let end = end(&target);
    caller.run(format!("{end} WHERE false")).await;
    caller.query(format!("SELECT 1 / 0; {end}")).await.assert_error("22012");
    // The second argument, a timeout, came in Postgres 14.
    caller.query(end.replace(')', ", -1)")).await.assert_error(if db.version < 14 { "42883" } else { "22003" });
    caller.request([parse("", &end), bind("", "", &[]), sync()]).await.ok();
    let reply = caller.query(format!("{end}, missing")).await;
    assert_eq!(reply.error().get('P'), (end.len() + 3).to_string());
    target.assert_usable().await;
}

#[tokio::test]
async fn a_target_is_reached_wherever_it_is_though_the_pool_is_full() {
    let db = Database::shared().await;
    db.run("CREATE TABLE t (n int)").await;
    let riprap = Riprap::start(&db, "max_connections = 1\nconnect_timeout = '5m'").await;
    let [mut caller, mut holder, mut waiter, mut deferred] = db.via(&riprap).wires(4).await.try_into().ok().unwrap();
    holder.run("BEGIN; INSERT INTO t VALUES (1)").await;
    deferred.run("BEGIN").await;
    // The extra connection is closed after each call, so the waiter never gets it.
    waiter.start("INSERT INTO t VALUES (2)").await;
    riprap.wait_for_waiters(1).await;
    assert_eq!(caller.value(cancel(&waiter)).await, "t");
    waiter.reply().await.assert_error("57014");
    waiter.start("INSERT INTO t VALUES (3)").await;
    riprap.wait_for_waiters(1).await;
    for target in [&mut deferred, &mut waiter] {
        assert_eq!(caller.value(end(target)).await, "t");
        assert_terminated(target).await;
    }

    let backend = holder.backend().await;
    if db.version >= 14 {
        assert_eq!(caller.value(format!("SELECT pg_terminate_backend({}, 60000)", holder.pid())).await, "t");
    } else {
        assert_eq!(caller.value(end(&holder)).await, "t");
        db.wait_for_backends(0, &format!("pid = {backend}")).await;
    }
    assert_eq!(db.value(&format!("SELECT count(*) FROM pg_stat_activity WHERE pid = {backend}")).await, "0");
    assert_terminated(&mut holder).await;
    assert_eq!(caller.value("SELECT count(*) FROM t").await, "0");
    db.wait_for_backends(1, "true").await;
}

#[tokio::test]
async fn callers_take_a_full_pool_past_its_cap_by_one_connection_at_most() {
    let db = Database::shared().await;
    let riprap = Riprap::start(&db, "max_connections = 1\nconnect_timeout = '1s'").await;
    let [mut holder, mut first, mut second] = db.via(&riprap).wires(3).await.try_into().ok().unwrap();
    holder.hold_connection().await;
    first.run(format!("BEGIN; {}", cancel(&holder))).await;
    second.query(cancel(&holder)).await.assert_error("53300");
    assert_eq!(db.backends().await, 2);
    first.run("COMMIT").await;
    db.wait_for_backends(1, "true").await;
}

#[tokio::test]
async fn the_callers_current_role_must_have_the_right() {
    let db = Database::shared().await;
    let riprap = Riprap::start(&db, "").await;
    let stranger = user(&db, &riprap, "stranger", "").await;
    let signaller = user(&db, &riprap, "signaller", "IN ROLE pg_signal_backend").await;
    let member = user(&db, &riprap, "member", &format!("NOINHERIT IN ROLE {}", db.user)).await;
    let root = user(&db, &riprap, "root", "SUPERUSER").await;
    let (as_owner, as_stranger) = (format!("SET ROLE {};", db.user), format!("SET ROLE {};", stranger.user));
    let owner = db.via(&riprap);
    for (caller, first, target, may) in [
        (&stranger, "", &owner, false),
        (&signaller, "", &owner, true),
        (&signaller, "", &root, false),
        (&member, "", &owner, false),
        (&member, &as_owner, &owner, true),
        (&root, "", &owner, true),
        (&root, &as_stranger, &root, false),
    ] {
        for is_attached in [false, true] {
            let (mut caller, mut target) = (caller.wire().await, target.wire().await);
            if is_attached {
                target.hold_connection().await;
            }
            let replies = [
                caller.query(format!("{first}{}", cancel(&target))).await,
                caller.extended(cancel(&target)).await,
                caller.query(format!("{first}{}", end(&target))).await,
            ];
            // A failed statement takes its `SET ROLE` along.
            for reply in replies.iter().step_by(if may || first.is_empty() { 1 } else { 2 }) {
                assert_eq!(reply.code().as_deref(), (!may).then_some("42501"), "{first} {reply:?}");
            }
            if may {
                assert_terminated(&mut target).await
            } else {
                _ = target.run("SELECT 1").await
            }
            caller.assert_usable().await;
        }
    }

    let (mut caller, mut target) = (signaller.wire().await, owner.wire().await);
    caller.run("BEGIN").await;
    caller.extended(end(&target)).await.ok();
    assert_terminated(&mut target).await;

    db.admin().await.run("REVOKE EXECUTE ON FUNCTION pg_terminate_backend FROM PUBLIC").await;
    let (mut caller, mut target) = (owner.wire().await, owner.wire().await);
    caller.query(end(&target)).await.assert_error("42501");
    target.assert_usable().await;
}

#[tokio::test]
async fn a_caller_without_the_right_cannot_forge_the_warning_that_riprap_acts_on() {
    let db = Database::shared().await;
    let riprap = Riprap::start(&db, "").await;
    let (mut caller, mut target) =
        (user(&db, &riprap, "stranger", "").await.wire().await, db.via(&riprap).wire().await);
    let forgery = r"SELECT pg_cancel_backend(substring(current_query() FROM 'THEN (\d+) END')::int)";
    let reply = caller.run(format!("{} WHERE false; {forgery}", end(&target))).await;
    assert_eq!((reply.tags().as_str(), reply.value().as_str()), ("TCTDCZ", "f"), "riprap took the warning for its own");
    target.assert_usable().await;
}

#[tokio::test]
async fn a_client_can_signal_itself_and_a_replication_client() {
    let db = Database::shared().await;
    db.alter_role("REPLICATION").await;
    let riprap = Riprap::start(&db, "").await;
    let (mut client, mut replica) =
        (db.via(&riprap).wire().await, db.via(&riprap).param("replication", "database").wire().await);
    client.run(end(&replica)).await;
    assert_terminated(&mut replica).await;
    client.query(format!("{}, pg_sleep(600)", cancel(&client))).await.assert_error("57014");
    client.start(format!("{}, pg_sleep(600)", end(&client))).await;
    assert_terminated(&mut client).await;
}

#[tokio::test]
async fn a_client_of_another_replica_is_reached_unless_it_uses_another_server() {
    let db = Database::shared().await;
    let ports = [Port::reserve(), Port::reserve(), Port::reserve()];
    let server = Postgres::new().await;
    let foreign = server.database().await;
    let start = async |db, own| Riprap::start(db, &Riprap::among(own, &ports)).await;
    let (one, other, third) =
        (start(&db, &ports[0]).await, start(&db, &ports[1]).await, start(&foreign, &ports[2]).await);
    let (mut caller, mut busy, mut idle) =
        (db.via(&one).wire().await, db.via(&other).wire().await, db.via(&other).wire().await);

    let mut outsider = user(&foreign, &third, "root", "SUPERUSER").await.wire().await;
    assert_eq!(outsider.value(end(&idle)).await, "f");
    idle.assert_usable().await;

    sleep(&db, &mut busy).await;
    assert_eq!(caller.value(cancel(&busy)).await, "t");
    busy.reply().await.assert_error("57014");
    sleep(&db, &mut busy).await;
    for target in [&mut busy, &mut idle] {
        assert_eq!(caller.value(end(target)).await, "t");
        assert_terminated(target).await;
    }
}

#[tokio::test]
async fn signals_for_a_client_that_keeps_changing_backends_hit_nobody_else() {
    let db = Database::shared().await;
    let riprap = Riprap::start(&db, "max_connections = 3").await;
    let (mut caller, mut target) = (db.via(&riprap).wire().await, db.via(&riprap).wire().await);
    let (cancel, end) = (cancel(&target), end(&target));
    let (cancelled, stop) = (tokio::sync::watch::Sender::new(0), tokio_util::sync::CancellationToken::new());
    let (count, mut clients) = (cancelled.subscribe(), JoinSet::new());
    for mut bystander in db.via(&riprap).wires(3).await {
        let stop = stop.clone();
        clients.spawn(async move {
            while !stop.is_cancelled() {
                bystander.run("SELECT pg_sleep(0.002)").await;
            }
        });
    }
    clients.spawn(async move {
        target.start("SELECT pg_sleep(0.002)").await;
        while let Some(message) = target.next().await {
            match message.tag {
                'Z' => target.start("SELECT pg_sleep(0.002)").await,
                'E' if message.fields().code() == "57014" => cancelled.send_modify(|count| *count += 1),
                'E' => return assert_eq!(message.fields().code(), "57P01"),
                _ => {}
            }
        }
    });
    crate::harness::within("twenty cancels", async {
        while *count.borrow() < 20 {
            let reply = caller.run(&cancel).await;
            assert_eq!((reply.tags().as_str(), reply.value().as_str()), ("TDCZ", "t"));
        }
    })
    .await;
    assert_eq!(caller.value(end).await, "t");
    stop.cancel();
    crate::harness::within("the clients to end", clients.join_all()).await;
}

#[tokio::test]
async fn a_backend_whose_id_a_client_has_read_or_stored_serves_nobody_else() {
    let db = Database::shared().await;
    db.run("CREATE TABLE workers AS SELECT 0 AS pid").await;
    for (settings, first) in [("", ""), ("", "SELECT pg_advisory_lock(1)"), ("mode = 'session'", "")] {
        let riprap = Riprap::start(&db, &format!("max_connections = 2\n{settings}")).await;
        for sql in [
            "SELECT pg_backend_pid()",
            "UPDATE workers SET pid = pg_backend_pid(); TABLE workers",
            "DROP TABLE workers; CREATE TABLE workers AS SELECT pg_backend_pid() AS pid; TABLE workers",
        ] {
            let (mut a, mut b) = (db.via(&riprap).wire().await, db.via(&riprap).wire().await);
            a.run(first).await;
            // B has a connection to go back to. It would take A's place if its own login were slow.
            b.hold_connection().await;
            let pid = a.value(sql).await;
            b.run("COMMIT").await;
            assert_eq!(a.backend().await, pid);
            assert_ne!(b.backend().await, pid);
            sleep(&db, &mut a).await;
            assert_eq!(db.value(&format!("SELECT pg_cancel_backend({pid})")).await, "t");
            a.reply().await.assert_error("57014");
            drop(a);
            db.wait_for_backends(0, &format!("pid = {pid}")).await;
        }
    }
}

#[tokio::test]
async fn a_reserved_backend_is_replaced_when_another_client_or_a_listener_needs_its_place() {
    let db = Database::shared().await;
    let riprap = Riprap::start(&db, "max_connections = 2").await;
    let [mut a, mut b, mut holder] = db.via(&riprap).wires(3).await.try_into().ok().unwrap();
    holder.hold_connection().await;
    for need in ["SELECT 1", "LISTEN news"] {
        let pid = a.value("SELECT pg_backend_pid()").await;
        b.start(need).await;
        db.wait_for_backends(0, &format!("pid = {pid}")).await;
        holder.run(if need.starts_with("LISTEN") { "COMMIT" } else { "" }).await;
        b.reply().await.ok();
    }
}

#[tokio::test]
async fn a_comparison_or_a_trigger_reserves_nothing() {
    let db = Database::shared().await;
    db.run(
        "CREATE TABLE t (n int, pid int DEFAULT pg_backend_pid());
         CREATE FUNCTION audit() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN NEW.n := pg_backend_pid(); RETURN NEW; END';
         CREATE TRIGGER audit BEFORE INSERT ON t FOR EACH ROW EXECUTE FUNCTION audit()",
    )
    .await;
    let riprap = Riprap::start(&db, "max_connections = 1").await;
    let (mut a, mut b) = (db.via(&riprap).wire().await, db.via(&riprap).wire().await);
    let backend = a.value(format!("SELECT {BACKEND}")).await;
    a.run("INSERT INTO t DEFAULT VALUES").await;
    assert_eq!(a.value("SELECT count(*) FROM t WHERE pid = pg_backend_pid() AND pg_backend_pid() <= n").await, "1");
    assert_eq!(b.backend().await, backend);
}
