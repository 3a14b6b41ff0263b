//! A cancel in each state that a session can be in.

use super::*;
use crate::config::Mode;
use crate::postgres::session::{Closing, Session};

#[test]
fn a_cancel_of_nothing_does_nothing() {
    for before in [Script::default(), query("BEGIN"), query("BEGIN; SELECT 1001")] {
        let mut rig = Rig::new();
        rig.ask(before);
        rig.tell(Session::cancel);
        assert!(!rig.is_cancelling);
        assert!(rig.ask(query("SELECT 1002")).starts_with("T D C"));
    }
}

#[test]
fn a_cancel_in_the_queue_is_answered_at_once() {
    let write = "INSERT INTO t VALUES (1001)";
    for (script, answer) in [
        (query(write), "57014 ZI"),
        (run(write) + sync(), "57014 ZI"),
        (query("BEGIN") + query(write), "C ZT 57014 ZE"),
    ] {
        let mut rig = Rig::new();
        rig.send(&script.bytes);
        rig.tell(Session::cancel);
        assert!(rig.waiting.is_none());
        assert_eq!(rig.hear(), answer);
        assert!(rig.ran().is_empty());
    }
}

#[test]
fn a_cancel_during_set_up_stops_the_statement_and_spares_the_errand() {
    for is_lost in [false, true] {
        let mut rig = Rig::new();
        rig.neighbour().ask(query("SET app.tenant = 2001"));
        rig.send(&query("INSERT INTO t VALUES (1001)").bytes);
        rig.grant();
        rig.tell(Session::cancel);
        assert!(!rig.is_cancelling);
        if is_lost {
            rig.cut();
        }
        assert_eq!(rig.hear(), "57014 ZI");
        assert_eq!(rig.ran(), [2001]);
        assert_eq!(rig.pool.borrow().idle.len(), usize::from(!is_lost));
    }
}

#[test]
fn a_cancel_during_an_audit_is_not_sent() {
    let mut rig = Rig::new();
    rig.send(&query("SET app.tenant = 1001").bytes);
    assert!(rig.grant() && rig.carry_up(usize::MAX) && rig.carry_down(usize::MAX));
    rig.tell(Session::cancel);
    assert!(!rig.is_cancelling);
    assert_eq!(rig.hear(), "C ZI");
}

fn cancelling() -> Rig {
    let mut rig = Rig::new();
    rig.ask(query("SELECT pg_sleep(1001)"));
    rig.tell(Session::cancel);
    assert!(rig.is_cancelling);
    rig
}

#[test]
fn a_cancelled_statement_gets_the_servers_error_with_no_signal() {
    let mut rig = cancelling();
    rig.end_cancel(true);
    assert_eq!(rig.hear(), "T 57014 ZI");
    assert_eq!(rig.pool.borrow().idle.len(), 1);
}

#[test]
fn a_slow_cancel_hits_neither_the_next_client_nor_the_next_statement() {
    let mut rig = cancelling();
    rig.server().wake();
    assert_eq!(rig.hear(), "T C ZI");
    assert_eq!(rig.ask(query("SELECT 1002")), "");
    assert!(rig.pool.borrow().idle.is_empty());
    rig.end_cancel(true);
    assert_eq!(rig.hear(), "T D C ZI");
}

#[test]
fn a_cancel_that_may_yet_arrive_costs_the_connection() {
    let mut rig = cancelling();
    rig.end_cancel(false);
    rig.server().wake();
    assert_eq!(rig.hear(), "T C ZI");
    assert!(matches!(rig.closings[..], [Closing::Unfit]));
}

#[test]
fn a_client_that_leaves_behind_its_cancel_costs_the_connection() {
    let mut rig = cancelling();
    rig.server().wake();
    rig.settle();
    rig.tell(Session::client_left);
    assert!(matches!(rig.closings[..], [Closing::Abandoned]) && rig.session.is_over());
}

#[test]
fn a_cancelled_read_does_not_run_again_after_a_loss() {
    let mut rig = cancelling();
    rig.cut();
    assert_eq!(rig.hear(), "08R07/unknown ZI");
    assert_eq!(rig.ran(), [1001]);
}

#[test]
fn a_translated_timeout_is_not_taken_for_the_cancel_of_an_earlier_transaction() {
    let mut rig = Rig::in_mode(Mode::Session);
    rig.ask(query("SELECT pg_sleep(1001)"));
    rig.tell(Session::cancel);
    rig.end_cancel(true);
    assert_eq!(rig.hear(), "T 57014 ZI");
    rig.ask(query("SELECT pg_sleep(1002)"));
    rig.server().interrupt("storniere Anfrage");
    assert_eq!(rig.hear(), "T 57014/transaction ZI");
}
