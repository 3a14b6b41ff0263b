//! Nothing of one client reaches the next. The rig checks each connection that is released, and
//! the model each statement that runs.

use super::*;
use crate::postgres::session::{Closing, Session};

#[test]
fn a_skipped_parse_does_not_expose_another_clients_unnamed_statement() {
    let mut rig = Rig::new();
    rig.ask(parse("", "SELECT 1001") + sync());
    rig.neighbour().ask(parse("", "INSERT INTO t VALUES (2001)") + sync());
    let pipeline = bind("unknown") + rerun("") + sync() + rerun("") + sync();
    assert_eq!(rig.ask(pipeline), "26000 ZI 2 D C ZI");
    assert_eq!(rig.ran(), [1001]);
}

#[test]
fn a_connection_is_not_released_while_a_statement_is_checked_on_it() {
    let mut rig = Rig::new();
    rig.ask(parse("", "SELECT 1001") + describe("") + sync());
    rig.neighbour().ask(query("SELECT 2001"));
    rig.send(&(parse("s", "SELECT 1002") + sync() + rerun("") + sync()).bytes);
    rig.grant();
    while rig.carry_up(1) | rig.carry_down(1) | rig.read(1) {}
    assert_eq!(rig.hear(), "1 ZI 2 D C ZI");
}

#[test]
fn a_large_statement_goes_with_a_client_that_leaves_inside_a_transaction() {
    let mut rig = Rig::new();
    rig.ask(query("BEGIN") + parse("s", &padded("SELECT 1001", 1_100_000)) + sync());
    rig.tell(Session::client_left);
    rig.settle();
    assert!(rig.closings.is_empty());
    assert_eq!(rig.neighbour().ask(rerun("s") + sync()), "26000 ZI");
}

#[test]
fn a_statement_is_refused_where_its_text_would_mean_something_else() {
    let mut rig = Rig::new();
    let sly = r"SELECT length('\' || ' || set_config($$app.x$$, $$a$$, false)) --')";
    rig.ask(parse("sly", sly) + parse("plain", r"SELECT 1001, '\\'") + sync());
    assert_eq!(rig.ask(query("SET standard_conforming_strings = off")), "C S ZI");
    assert_eq!(rig.ask(rerun("sly") + sync()), "0A000 ZI");
    assert_eq!(rig.ask(query("EXECUTE sly")), "0A000 ZI");
    assert_eq!(rig.ask(rerun("plain") + sync()), "2 D C ZI");
}

#[test]
fn a_query_in_an_executes_transaction_costs_the_connection() {
    let mut rig = Rig::new();
    assert_eq!(rig.ask(run("SELECT 1001") + query("SELECT 1002")), "1 2 D C T D C ZI");
    assert!(matches!(rig.closings[..], [Closing::Unfit]));
}

#[test]
fn sequences_are_forgotten_outside_the_transaction_of_a_query() {
    let mut rig = Rig::new();
    rig.neighbour().ask(query("SELECT 2001"));
    assert_eq!(rig.ask(query("SELECT lastval()")), "T D C ZI");
    rig.tell(Session::client_left);
    rig.settle();
    assert_eq!(rig.pool.borrow().idle.len(), 1);
}

#[test]
fn a_client_hears_nothing_after_its_fatal() {
    let mut rig = Rig::new();
    rig.ask(query("LISTEN c"));
    rig.send(b"?");
    rig.server().wire.push(b"A\0\0\0\x0b\0\0\0\x01c\0\0");
    assert_eq!(rig.hear(), "08P01");
    assert!(rig.session.is_over());
}
