//! The classifier, over pipelines, transactions and causes.

use super::*;
use crate::net::Buffer;
use crate::postgres::session::tests::{LONG_RESET, summary};
use crate::postgres::signal::Codes;
use crate::postgres::sql::{Dialect, PinOn, scan};
use crate::postgres::wire::Frame;
use crate::postgres::wire::frontend::Message;

/// A request from its SQL. A leading `open` has no Sync yet, `failed` has had an error, `partly`
/// some other reply, and `done` all but its ReadyForQuery. `second` is a second attempt.
fn request(text: &str) -> Request {
    let (mark, sql) = text.split_once(": ").unwrap_or(("", text));
    let mut request = Request { is_repeatable: true, ..Request::default() };
    request.add_statements(&scan(sql.as_bytes(), Dialect::default(), &PinOn::default()));
    let message = if mark == "open" { Message::Flush } else { Message::Sync };
    request.add_message(message, Frame { tag: 0, raw: &[], rest: 0 });
    request.has_replies = matches!(mark, "failed" | "partly" | "done");
    request.has_failed = mark == "failed";
    request.final_status = (mark == "done").then_some(Status::Idle);
    request.attempt = if mark == "second" { Attempt::Second } else { Attempt::First };
    request
}

fn transaction(name: &str) -> Transaction {
    let mut transaction = Transaction::default();
    match name {
        "none" => {}
        "deferred" => transaction.defer(),
        "open" => transaction.update(Status::InBlock),
        "aborted" => transaction.update(Status::Failed),
        _ => transaction.fail(Signal::pool_timeout().into(), true),
    }
    transaction
}

fn cause(name: &str) -> Cause {
    let error = |code| Notice::fatal(code, "");
    match name {
        "cut" => Cause::Disconnected,
        "silent" => Cause::Silent,
        "terminated" => Cause::Fatal(error(SqlState::ADMIN_SHUTDOWN)),
        "idle" => Cause::Fatal(error(SqlState::IDLE_IN_TRANSACTION_TIMEOUT)),
        "stalled" => Cause::ClientStalled,
        "query" => Cause::QueryFailed(error(SqlState::LIMIT_EXCEEDED)),
        _ => Cause::Shutdown,
    }
}

fn snapshot(state: &str, requests: &[&str]) -> Snapshot {
    let (now, settings) = (Instant::now(), Pins::of(&[Pin::UnknownSetting]));
    let checkout = |opened_after| Some(CheckoutRequest { since: now, opened_after, client: 0, settings: 0 });
    let plain = Snapshot {
        requests: requests.iter().copied().map(request).collect(),
        may_repeat_reads: true,
        ..Snapshot::default()
    };
    match state {
        "" => plain,
        "set" => Snapshot { unsynced: settings, ..plain },
        "told" => Snapshot { state: settings, ..plain },
        "listens" => Snapshot { unsynced: Pins::of(&[Pin::Listen]), ..plain },
        "temp" => Snapshot { state: Pins::of(&[Pin::TemporaryObject]), is_pinned: true, ..plain },
        "prepare" => Snapshot { state: Pins::of(&[Pin::SqlPrepare]), is_pinned: true, ..plain },
        "copying" => Snapshot { is_copying: true, ..plain },
        "cancelled" => Snapshot { may_repeat_reads: false, ..plain },
        "half a row" => Snapshot { is_inside_reply: true, ..plain },
        "set-up" => Snapshot { checkout: checkout(None), ..plain },
        "second set-up" => Snapshot { checkout: checkout(Some(now)), ..plain },
        "given up" => Snapshot { checkout: checkout(Some(now)), has_unreported_doubt: true, ..plain },
        "checking" => {
            let check = Some(ReadCheck::default());
            let recovery = Some(Recovery::new(Goal::RepeatRead, Cause::Disconnected, check, Box::default(), now));
            Snapshot { checkout: checkout(Some(now)), recovery, ..plain }
        }
        _ => panic!("{state}"),
    }
}

/// The plan in a line: the replies, what a `COMMIT` would get next if not its usual answer, and what follows.
fn describe(mut plan: Plan, requests: usize) -> String {
    let word = |error: Fault| {
        let mut out = Buffer::default();
        match error {
            Fault::Transient(signal) => signal.render(&Codes::default()).write(&mut out),
            Fault::Plain(notice) => notice.write(&mut out),
        }
        summary(&out)[..5].to_owned()
    };
    let repeated = requests - plan.answers.len();
    let answer = |it: Answer| it.error.map(word).into_iter().chain([format!("Z{}", it.status as u8 as char)]);
    let mut words: Vec<_> = plan.answers.into_iter().flat_map(answer).collect();
    match plan.next {
        Next::Continue | Next::Repeat { .. } => {
            words.extend(plan.transaction.end().map(|error| format!("commit={}", word(error))));
            words.extend((repeated > 0).then(|| format!("repeat={repeated}")));
        }
        Next::Checkout(request) => words.push(if request.opened_after.is_some() { "dial" } else { "wait" }.into()),
        Next::Terminate => words.push("terminate".into()),
        Next::Close(None) => words.push("close".into()),
        Next::Close(Some(signal)) => words.push(format!("fatal={}", word(signal.into()))),
        Next::CloseAtNextRequest(_, signal) => words.push(format!("next={}", word(signal.into()))),
        Next::CheckAndClose => words.push("check".into()),
    }
    words.join(" ")
}

#[test]
fn each_loss_has_its_plan() {
    const WRITE: &str = "INSERT INTO t VALUES (1)";
    const READ: &str = "SELECT * FROM t";
    const SET_AND_COMMIT: &str = "done: BEGIN; SET work_mem = 1; INSERT INTO t VALUES (1); COMMIT";
    let done_reset = format!("done: {LONG_RESET}");
    #[rustfmt::skip]
    let rows: &[(&str, &str, &str, &[&str], &str)] = &[
        // Cause, transaction, connection, requests in flight, plan.
        ("cut", "none", "", &[], ""),
        ("cut", "open", "", &[], "commit=40001"),
        ("cut", "aborted", "", &[], "commit=40001"),
        ("cut", "failed", "", &[], "commit=53300"),
        ("cut", "none", "", &[WRITE], "08R07 ZI"),
        ("cut", "none", "", &["open: INSERT INTO t VALUES (1)"], "40001 ZI"),
        ("cut", "none", "", &["open: CALL p()"], "08R07 ZI"),
        ("cut", "none", "copying", &["COPY t FROM STDIN"], "40001 ZI"),
        ("cut", "none", "", &["BEGIN; INSERT INTO t VALUES (1)"], "40001 ZE commit=40001"),
        ("cut", "open", "", &[WRITE, WRITE], "40001 ZE 25P02 ZE commit=40001"),
        ("cut", "open", "", &[WRITE, "COMMIT"], "08R07 ZE 08R07 ZI"),
        ("cut", "open", "", &["COMMIT AND CHAIN"], "08R07 ZE commit=08R07"),
        ("cut", "open", "", &["failed: INSERT INTO t VALUES (1)"], "ZE commit=40001"),
        ("cut", "aborted", "", &["COMMIT"], "40001 ZI"),
        ("idle", "open", "", &["COMMIT"], "40001 ZI"),
        ("terminated", "open", "", &["COMMIT"], "08R07 ZI"),
        ("silent", "open", "", &["COMMIT"], "08R07 ZI"),
        // What is repeated.
        ("cut", "none", "", &[READ], "repeat=1"),
        ("cut", "none", "", &[WRITE, READ, "SET work_mem = 1"], "08R07 ZI repeat=2"),
        ("cut", "none", "", &[READ, READ], "08R07 ZI repeat=1"),
        ("cut", "none", "", &["partly: SELECT * FROM t"], "08R07 ZI"),
        ("cut", "none", "", &["second: SET work_mem = 1"], "40001 ZI"),
        ("cut", "none", "cancelled", &[READ], "08R07 ZI"),
        ("stalled", "none", "", &["SET work_mem = 1"], "40001 ZI"),
        ("cut", "open", "", &[READ], "40001 ZE commit=40001"),
        ("cut", "open", "", &["ROLLBACK"], "commit=40001 repeat=1"),
        ("cut", "none", "", &[LONG_RESET], "repeat=1"),
        // Only the internal queries after a request are lost.
        ("cut", "none", "", &["done: INSERT INTO t VALUES (1)"], "ZI"),
        ("cut", "none", "set", &["done: SET work_mem = 1"], "repeat=1"),
        ("query", "none", "set", &["done: SET work_mem = 1"], "repeat=1"),
        ("cut", "none", "set", &[SET_AND_COMMIT], "ZI next=08006"),
        ("query", "none", "set", &[SET_AND_COMMIT], "ZI next=08006"),
        ("idle", "none", "set", &[SET_AND_COMMIT], "ZI next=08006"),
        ("shutdown", "none", "set", &[SET_AND_COMMIT], "ZI fatal=57P01"),
        ("cut", "none", "listens", &["done: LISTEN c"], "fatal=08R07"),
        // State that only the connection had.
        ("cut", "none", "temp", &[], "fatal=08006"),
        ("cut", "open", "told", &[], "next=08006"),
        ("cut", "open", "temp", &[WRITE], "fatal=08006"),
        ("cut", "open", "temp", &["COMMIT"], "fatal=08R07"),
        ("cut", "none", "temp", &[WRITE], "fatal=08R07"),
        ("cut", "none", "temp", &[READ, READ], "check"),
        ("cut", "none", "temp", &[READ, WRITE], "fatal=08R07"),
        ("cut", "none", "temp", &[LONG_RESET], "repeat=1"),
        ("cut", "none", "temp", &["RESET ALL"], "fatal=08006"),
        ("cut", "none", "set", &[&done_reset], "repeat=1"),
        ("cut", "none", "prepare", &[LONG_RESET], "fatal=08006"),
        ("cut", "none", "prepare", &["DISCARD ALL"], "repeat=1"),
        ("cut", "none", "half a row", &[READ], "close"),
        // Nothing of the client's was sent.
        ("cut", "deferred", "set-up", &[], "wait"),
        ("query", "none", "set-up", &[], "dial"),
        ("query", "none", "second set-up", &[], "fatal=08006"),
        ("query", "none", "checking", &[], "fatal=08R07"),
        // Shutdown.
        ("shutdown", "open", "", &[], "fatal=57P01"),
        ("shutdown", "open", "", &[WRITE], "fatal=57P01"),
        ("shutdown", "open", "", &["COMMIT"], "fatal=08R07"),
        ("shutdown", "none", "", &[WRITE], "fatal=08R07"),
        ("shutdown", "none", "set-up", &[], "fatal=57P01"),
        ("shutdown", "none", "given up", &[], "fatal=08R07"),
        ("shutdown", "none", "checking", &[], "fatal=08R07"),
    ];
    for row @ &(why, before, state, requests, expected) in rows {
        let plan = classify(&cause(why), &transaction(before), &snapshot(state, requests), Instant::now());
        assert_eq!(describe(plan, requests.len()), expected, "{row:?}");
    }
}
