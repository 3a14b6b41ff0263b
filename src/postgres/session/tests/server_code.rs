//! Surveys of the catalog, and the state that the server's own code sets.

use super::*;
use crate::config::Mode;
use crate::postgres::session::Session;

fn surveying() -> Harness {
    Harness::surveying(Mode::Auto)
}

/// The tenant that the client's next transaction has.
fn tenant(harness: &mut Harness) -> Option<u32> {
    harness.ask(query("BEGIN; SELECT 1"));
    let tenant = harness.server().engine.tenant();
    harness.ask(query("ROLLBACK"));
    tenant
}

#[test]
fn a_functions_setting_follows_its_client() {
    let mut a = surveying();
    assert_eq!(a.ask(query("SELECT set_tenant(1001)")), "T D C ZI");
    assert!(a.server.is_none());
    assert_eq!(tenant(&mut a.neighbour()), None);
    assert_eq!(tenant(&mut a), Some(1001));
}

#[test]
fn a_function_that_the_survey_has_not_seen_counts_at_once() {
    let mut a = surveying();
    a.ask(query("SELECT 1001"));
    a.database.borrow_mut().has_late_function = true;
    assert_eq!(a.ask(query("SELECT late(1002)")), "T D C ZI");
    assert_eq!(tenant(&mut a.neighbour()), None);
    assert_eq!(tenant(&mut a), Some(1002));
}

#[test]
fn a_survey_is_run_only_for_a_client_and_lasts_a_second() {
    let mut a = surveying();
    let queries = |harness: &Harness| harness.database.borrow().survey_queries;
    a.ask(query("SELECT set_tenant(1001)"));
    let first = queries(&a);
    a.wait(Duration::from_millis(500));
    a.neighbour().ask(query("SELECT 2001 FROM t"));
    assert_eq!((queries(&a), a.time_left()), (first, None));
    a.wait(seconds(1));
    a.ask(query("SELECT 1002"));
    assert_eq!(queries(&a), first + 1);
}

#[test]
fn a_survey_that_goes_silent_holds_up_the_others_for_a_second() {
    let mut a = surveying();
    let mut b = a.neighbour();
    a.down = 0;
    a.ask(query("SELECT 1001"));
    assert_eq!(b.ask(query("SELECT 2001")), "");
    assert_eq!(b.wait(seconds(1)), "T D C ZI");
}

#[test]
fn without_a_survey_clients_are_still_kept_apart() {
    let mut a = surveying();
    a.database.borrow_mut().hides_catalog = true;
    assert_eq!(a.ask(query("SELECT set_tenant(1001)")), "T D C ZI");
    assert_eq!(tenant(&mut a.neighbour()), None);
    a.ask(query("SELECT lock_job(1002)"));
    assert!(a.server.is_some());
}

#[test]
fn a_connection_that_was_used_before_the_code_changed_is_reset() {
    let mut a = surveying();
    a.ask(parse("s", "SELECT 1001") + sync());
    a.pool.borrow_mut().idle[0].1.engine.has_lock = true;
    a.database.borrow_mut().has_late_function = true;
    a.wait(seconds(1));
    assert_eq!(a.ask(rerun("s") + sync()), "2 D C ZI");
    assert!(a.closes.is_empty() && !a.pool.borrow().idle[0].1.engine.has_lock);
}

#[test]
fn a_client_queues_for_a_pin_without_holding_a_connection() {
    let mut a = surveying();
    let (mut b, mut c) = (a.neighbour(), a.neighbour());
    a.ask(query("SELECT lock_job(1001)"));
    assert_eq!([b.ask(query("SELECT lock_job(2001)")), c.ask(query(LOCK))], ["", ""]);
    assert!(b.server.is_none() && b.waiting.is_none());
    a.ask(query("SELECT pg_advisory_unlock_all()"));
    assert_eq!([c.hear(), b.hear()], ["", "T D C ZI"]);
    c.tell(Session::cancel);
    assert_eq!(c.hear(), "57014 ZI");
}

#[test]
fn an_insert_keeps_its_connection_for_a_moment_only_if_it_draws() {
    let mut a = surveying();
    a.ask(query("INSERT INTO t VALUES (1001)"));
    assert!(a.server.is_none());
    a.ask(query("INSERT INTO numbered VALUES (1002)"));
    assert!(a.server.is_some());
    a.wait(a.time_left().unwrap());
    assert!(a.server.is_none());
    assert_eq!(a.neighbour().ask(query("SELECT lastval()")), "T 55000 ZI");
}

#[test]
fn one_clients_reads_do_not_make_the_others_keep_their_connections() {
    let mut reader = surveying();
    let mut other = reader.neighbour();
    for round in 0..10 {
        reader.ask(query("INSERT INTO numbered VALUES (1001)"));
        assert_eq!(reader.ask(query("SELECT lastval()")), "T D C ZI");
        reader.wait(seconds(1));
        other.ask(query("INSERT INTO numbered VALUES (2001) RETURNING id"));
        assert!(other.server.is_none());
        other.ask(query("BEGIN; INSERT INTO numbered VALUES (2002); COMMIT"));
        assert_eq!(other.server.is_some(), round < 5);
        other.wait(seconds(1));
    }
}

#[test]
fn a_bind_of_no_statement_fails_although_plans_are_due_to_be_discarded() {
    let mut other = Harness::surveying(Mode::Auto);
    other.ask(query("SELECT 1001"));
    let mut harness = other.neighbour();
    for sql in ["BEGIN", "SELECT 2001 FROM missing", "SET timezone = UTC"] {
        harness.ask(query(sql));
    }
    assert_eq!(harness.ask(rerun("") + sync()), "26000 ZE");
}
