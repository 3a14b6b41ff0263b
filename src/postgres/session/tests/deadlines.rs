//! How long a silent server and a stalled client are waited for.

use super::harness::{CONNECT_TIMEOUT, IDLE_TIMEOUT, QUERY_TIMEOUT};
use super::*;
use crate::postgres::session::{CloseReason, RunState};

const SLACK: u64 = 5;

#[test]
fn silence_is_a_loss_after_the_query_timeout_of_each_statement() {
    let mut harness = Harness::new();
    harness.ask(query("INSERT INTO t VALUES (1001); SELECT pg_sleep(1002)"));
    assert_eq!(harness.wait(seconds(2 * QUERY_TIMEOUT + SLACK - 1)), "");
    assert_eq!(harness.wait(seconds(1)), "08R07/unknown ZI");
    assert!(matches!(harness.closes[..], [CloseReason::Silent]) && !harness.is_cancelling);
}

#[test]
fn more_requests_do_not_put_off_the_silence_of_the_first() {
    let mut harness = Harness::new();
    harness.ask(query("BEGIN; SELECT 1001"));
    harness.ask(query("SELECT pg_sleep(1002)"));
    harness.wait(seconds(10));
    harness.ask(query("SELECT 1003"));
    assert_eq!(harness.time_left(), Some(seconds(QUERY_TIMEOUT + SLACK - 10)));
}

#[test]
fn a_held_request_does_not_put_off_the_silence_inside_a_reply() {
    let mut harness = Harness::new();
    harness.ask(query("SELECT pg_advisory_lock(1001)"));
    harness.server().send_garbage(b"A\0\0");
    harness.hear();
    harness.tell(|session, now| session.set_run_state(RunState::Draining, now));
    assert_eq!(harness.ask(query("SELECT 1002")), "");
    assert_eq!(harness.wait(seconds(10)), "");
    assert_eq!(harness.time_left(), Some(seconds(CONNECT_TIMEOUT - 10)));
}

#[test]
fn quiet_between_statements_is_not_silence() {
    let mut harness = Harness::new();
    harness.ask(query("BEGIN") + query("SELECT 1001"));
    assert_eq!(harness.time_left(), None);
    harness.wait(seconds(QUERY_TIMEOUT + 20));
    harness.up = 0;
    harness.ask(query("SELECT pg_sleep(1002)"));
    assert_eq!(harness.time_left(), Some(seconds(QUERY_TIMEOUT + SLACK)));
}

#[test]
fn a_statement_timeout_of_zero_is_no_deadline() {
    let (set, sleep) = ("SET statement_timeout = 0", "SELECT pg_sleep(1001)");
    for script in [query(set) + query(sleep), query(&format!("{set}; {sleep}"))] {
        let mut harness = Harness::new();
        harness.ask(script);
        assert_eq!((harness.ran(), harness.time_left()), (vec![1001], None));
        harness.server().wake();
        harness.settle();
        let mut next = harness.neighbour();
        next.ask(query("SELECT pg_sleep(2001)"));
        assert_eq!(next.time_left(), Some(seconds(QUERY_TIMEOUT + SLACK)));
    }
}

#[test]
fn a_timeout_that_is_set_in_the_transaction_is_the_deadline() {
    let (begin, sleep) = (|| query("BEGIN"), "SELECT pg_sleep(1001)");
    for (value, limit) in [("2s", 2), ("5min", 300)] {
        let set = format!("SET statement_timeout = {value}");
        for (script, statements) in [
            (begin() + query(&set) + query(sleep), 1),
            (begin() + run(&set) + sync() + run(sleep) + sync(), 1),
            (run(&set) + run(sleep) + sync(), 2),
            (query(&format!("{set}; {sleep}")), 2),
        ] {
            let mut harness = Harness::new();
            harness.ask(script);
            assert_eq!((harness.ran(), harness.time_left()), (vec![1001], Some(seconds(statements * limit + SLACK))));
        }
    }
}

#[test]
fn an_aborted_transaction_is_asked_for_its_timeout_only_once() {
    let mut harness = Harness::new();
    harness.ask(query("BEGIN; SET statement_timeout = 2s; SELECT 1001 FROM missing"));
    assert_eq!(harness.ask(query("DEALLOCATE ALL; SELECT 1002")), "25P02 ZE");
}

#[test]
fn a_commit_gets_the_query_timeout_however_short_the_clients_own_is() {
    let mut harness = Harness::new();
    harness.ask(query("BEGIN") + query("SET statement_timeout = 2s") + query("INSERT INTO t VALUES (1001)"));
    harness.down = 0;
    harness.ask(query("COMMIT"));
    assert_eq!(harness.time_left(), Some(seconds(QUERY_TIMEOUT + SLACK)));
}

#[test]
fn a_connection_that_is_silent_while_it_is_set_up_is_replaced() {
    let mut harness = Harness::new();
    harness.neighbour().ask(query("SET app.tenant = 2001"));
    harness.down = 0;
    assert_eq!(harness.ask(query("INSERT INTO t VALUES (1001)")), "");
    assert_eq!(harness.wait(seconds(CONNECT_TIMEOUT)), "C ZI");
    assert_eq!(harness.committed(), [1001]);
}

#[test]
fn a_request_without_its_sync_is_rolled_back_after_the_idle_timeout() {
    let mut harness = Harness::new();
    assert_eq!(harness.ask(run("INSERT INTO t VALUES (1001)") + flush()), "1 2 C");
    assert_eq!(harness.wait(seconds(IDLE_TIMEOUT - 1)), "");
    assert_eq!(harness.wait(seconds(1)), "40001/transaction");
    assert!(matches!(harness.closes[..], [CloseReason::Stalled]));
    assert_eq!(harness.ask(run("INSERT INTO t VALUES (1002)") + sync()), "ZI");
    assert!(harness.committed().is_empty());
}

#[test]
fn a_copy_may_last_as_long_as_data_comes() {
    let mut harness = Harness::new();
    assert_eq!(harness.ask(query("COPY t FROM STDIN")), "G");
    for row in ["1001", "1002", "1003"] {
        assert_eq!(harness.wait(seconds(IDLE_TIMEOUT - 1)) + &harness.ask(copy_data(row)), "");
    }
    assert_eq!(harness.wait(seconds(IDLE_TIMEOUT)), "40001/transaction ZI");
    assert_eq!(harness.ask(copy_done() + query("SELECT 1004")), "T D C ZI");
    assert!(harness.committed().is_empty());
}

#[test]
fn a_client_sets_its_own_idle_timeout() {
    for (value, time_left) in [("0", None), ("500", Some(seconds(1) / 2))] {
        let mut harness = Harness::new();
        harness.ask(query(&format!("SET idle_in_transaction_session_timeout = {value}")));
        harness.ask(run("SELECT 1001") + flush());
        assert_eq!(harness.time_left(), time_left);
    }
}

#[test]
fn half_a_message_holds_no_connection_and_ends_the_session_in_time() {
    let mut harness = Harness::new();
    harness.ask(raw(&query("SELECT 1001").bytes[..9]));
    assert!(harness.server.is_none());
    assert_eq!(harness.wait(seconds(IDLE_TIMEOUT)), "08P01");
    assert!(harness.session.is_over());
}

#[test]
fn half_a_large_message_loses_its_connection_in_time() {
    let mut harness = Harness::new();
    let request = parse("", "INSERT INTO t VALUES ($1)") + bind_with("", &padded("1001", LARGE));
    let (start, rest) = request.bytes.split_at(LARGE - 100);
    harness.ask(raw(start));
    assert_eq!(harness.wait(seconds(IDLE_TIMEOUT)), "40001/transaction");
    assert_eq!(harness.ask(raw(rest) + execute("") + sync()), "ZI");
}

#[test]
fn a_client_that_does_not_read_loses_its_transaction() {
    let mut harness = Harness::new();
    harness.is_reading = false;
    harness.ask(query("BEGIN; SELECT 1001"));
    harness.wait(seconds(IDLE_TIMEOUT));
    assert!(matches!(harness.closes[..], [CloseReason::Stalled]));
    harness.is_reading = true;
    assert_eq!(harness.ask(query("COMMIT")), "C T D C ZT 40001/transaction ZI");
}

#[test]
fn a_client_that_does_not_read_cannot_keep_taking_connections() {
    let mut harness = Harness::new();
    harness.ask(query("SET app.tenant = 1001"));
    harness.pool.borrow_mut().idle.clear();
    harness.is_reading = false;
    harness.ask(query("") + query("SELECT 1002"));
    harness.wait(seconds(IDLE_TIMEOUT));
    assert!(harness.server.is_none());
}

#[test]
fn half_a_notification_is_silence() {
    let mut harness = Harness::new();
    harness.send(&query("SELECT 1001").bytes);
    harness.grant();
    harness.carry_up(usize::MAX);
    harness.server().wire.push(b"A\0\0\0\x20");
    assert_eq!(harness.hear(), "T D C ZI");
    harness.wait(seconds(CONNECT_TIMEOUT));
    assert!(matches!(harness.closes[..], [CloseReason::Silent]));
}

#[test]
fn a_query_sent_with_a_terminate_gets_a_second() {
    let left = |sql| {
        let mut harness = Harness::new();
        harness.send(&(query(sql) + terminate()).bytes);
        harness.tell(crate::postgres::session::Session::client_left);
        harness.settle();
        harness.wait(seconds(1));
        assert!(harness.session.is_over());
        harness
    };
    let quick = left("INSERT INTO t VALUES (1001)");
    assert!(quick.committed() == [1001] && quick.closes.is_empty());
    assert!(matches!(left("SELECT pg_sleep(1001)").closes[..], [CloseReason::Abandoned]));
}
