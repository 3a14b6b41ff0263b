//! How long a silent server and a stalled client are waited for.

use super::rig::{CONNECT_TIMEOUT, IDLE_TIMEOUT, QUERY_TIMEOUT};
use super::*;
use crate::postgres::session::Closing;

const SLACK: u64 = 5;

#[test]
fn silence_is_a_loss_after_the_query_timeout_of_each_statement() {
    let mut rig = Rig::new();
    rig.ask(query("INSERT INTO t VALUES (1001); SELECT pg_sleep(1002)"));
    assert_eq!(rig.wait(seconds(2 * QUERY_TIMEOUT + SLACK - 1)), "");
    assert_eq!(rig.wait(seconds(1)), "08R07/unknown ZI");
    assert!(matches!(rig.closings[..], [Closing::Silent]) && !rig.is_cancelling);
}

#[test]
fn more_requests_do_not_put_off_the_silence_of_the_first() {
    let mut rig = Rig::new();
    rig.ask(query("BEGIN; SELECT 1001"));
    rig.ask(query("SELECT pg_sleep(1002)"));
    rig.wait(seconds(10));
    rig.ask(query("SELECT 1003"));
    assert_eq!(rig.patience(), Some(seconds(QUERY_TIMEOUT + SLACK - 10)));
}

#[test]
fn quiet_between_statements_is_not_silence() {
    let mut rig = Rig::new();
    rig.ask(query("BEGIN") + query("SELECT 1001"));
    assert_eq!(rig.patience(), None);
    rig.wait(seconds(QUERY_TIMEOUT + 20));
    rig.up = 0;
    rig.ask(query("SELECT pg_sleep(1002)"));
    assert_eq!(rig.patience(), Some(seconds(QUERY_TIMEOUT + SLACK)));
}

#[test]
fn a_client_with_its_own_statement_timeout_is_exempt_from_silence() {
    let (set, sleep) = ("SET statement_timeout = 0", "SELECT pg_sleep(1001)");
    for script in [query(set) + query(sleep), query(&format!("{set}; {sleep}"))] {
        let mut rig = Rig::new();
        rig.ask(script);
        assert_eq!((rig.ran(), rig.patience()), (vec![1001], None));
        rig.server().wake();
        rig.settle();
        let mut next = rig.neighbour();
        next.ask(query("SELECT pg_sleep(2001)"));
        assert_eq!(next.patience(), Some(seconds(QUERY_TIMEOUT + SLACK)));
    }
}

#[test]
fn a_connection_that_is_silent_while_it_is_set_up_is_replaced() {
    let mut rig = Rig::new();
    rig.neighbour().ask(query("SET app.tenant = 2001"));
    rig.down = 0;
    assert_eq!(rig.ask(query("INSERT INTO t VALUES (1001)")), "");
    assert_eq!(rig.wait(seconds(CONNECT_TIMEOUT)), "C ZI");
    assert_eq!(rig.committed(), [1001]);
}

#[test]
fn a_request_without_its_sync_is_rolled_back_after_the_idle_timeout() {
    let mut rig = Rig::new();
    assert_eq!(rig.ask(run("INSERT INTO t VALUES (1001)") + flush()), "1 2 C");
    assert_eq!(rig.wait(seconds(IDLE_TIMEOUT - 1)), "");
    assert_eq!(rig.wait(seconds(1)), "40001/transaction");
    assert!(matches!(rig.closings[..], [Closing::Stalled]));
    assert_eq!(rig.ask(run("INSERT INTO t VALUES (1002)") + sync()), "ZI");
    assert!(rig.committed().is_empty());
}

#[test]
fn a_copy_may_last_as_long_as_data_comes() {
    let mut rig = Rig::new();
    assert_eq!(rig.ask(query("COPY t FROM STDIN")), "G");
    for row in ["1001", "1002", "1003"] {
        assert_eq!(rig.wait(seconds(IDLE_TIMEOUT - 1)) + &rig.ask(copy_data(row)), "");
    }
    assert_eq!(rig.wait(seconds(IDLE_TIMEOUT)), "40001/transaction ZI");
    assert_eq!(rig.ask(copy_done() + query("SELECT 1004")), "T D C ZI");
    assert!(rig.committed().is_empty());
}

#[test]
fn a_client_sets_its_own_idle_timeout() {
    for (value, patience) in [("0", None), ("500", Some(seconds(1) / 2))] {
        let mut rig = Rig::new();
        rig.ask(query(&format!("SET idle_in_transaction_session_timeout = {value}")));
        rig.ask(run("SELECT 1001") + flush());
        assert_eq!(rig.patience(), patience);
    }
}

#[test]
fn half_a_message_holds_no_connection_and_ends_the_session_in_time() {
    let mut rig = Rig::new();
    rig.ask(raw(&query("SELECT 1001").bytes[..9]));
    assert!(rig.server.is_none());
    assert_eq!(rig.wait(seconds(IDLE_TIMEOUT)), "08P01");
    assert!(rig.session.is_over());
}

#[test]
fn half_a_large_message_loses_its_connection_in_time() {
    let mut rig = Rig::new();
    let request = parse("", "INSERT INTO t VALUES ($1)") + bind_with("", &padded("1001", LARGE));
    let (start, rest) = request.bytes.split_at(LARGE - 100);
    rig.ask(raw(start));
    assert_eq!(rig.wait(seconds(IDLE_TIMEOUT)), "40001/transaction");
    assert_eq!(rig.ask(raw(rest) + execute("") + sync()), "ZI");
}

#[test]
fn a_client_that_does_not_read_loses_its_transaction() {
    let mut rig = Rig::new();
    rig.is_reading = false;
    rig.ask(query("BEGIN; SELECT 1001"));
    rig.wait(seconds(IDLE_TIMEOUT));
    assert!(matches!(rig.closings[..], [Closing::Stalled]));
    rig.is_reading = true;
    assert_eq!(rig.ask(query("COMMIT")), "C T D C ZT 40001/transaction ZI");
}

#[test]
fn a_client_that_does_not_read_cannot_keep_taking_connections() {
    let mut rig = Rig::new();
    rig.ask(query("SET app.tenant = 1001"));
    rig.pool.borrow_mut().idle.clear();
    rig.is_reading = false;
    rig.ask(query("") + query("SELECT 1002"));
    rig.wait(seconds(IDLE_TIMEOUT));
    assert!(rig.server.is_none());
}

#[test]
fn half_a_notification_is_silence() {
    let mut rig = Rig::new();
    rig.send(&query("SELECT 1001").bytes);
    rig.grant();
    rig.carry_up(usize::MAX);
    rig.server().wire.push(b"A\0\0\0\x20");
    assert_eq!(rig.hear(), "T D C ZI");
    rig.wait(seconds(CONNECT_TIMEOUT));
    assert!(matches!(rig.closings[..], [Closing::Silent]));
}

#[test]
fn a_query_sent_with_a_goodbye_gets_a_second() {
    let left = |sql| {
        let mut rig = Rig::new();
        rig.send(&(query(sql) + terminate()).bytes);
        rig.tell(crate::postgres::session::Session::client_left);
        rig.settle();
        rig.wait(seconds(1));
        assert!(rig.session.is_over());
        rig
    };
    let quick = left("INSERT INTO t VALUES (1001)");
    assert!(quick.committed() == [1001] && quick.closings.is_empty());
    assert!(matches!(left("SELECT pg_sleep(1001)").closings[..], [Closing::Abandoned]));
}
