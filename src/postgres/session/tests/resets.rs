//! The resets of drivers' pools, which must not fail for want of a server.

use super::*;
use crate::config::Mode;
use crate::postgres::session::Session;

const ASYNCPG: &str = "SELECT pg_advisory_unlock_all();\nCLOSE ALL;\nUNLISTEN *;\nRESET ALL;";

#[test]
fn a_reset_needs_no_server_and_reports_what_it_changes() {
    for (reset, answer, statement) in [("DISCARD ALL", "C S ZI", "26000 ZI"), (ASYNCPG, "T D C C C C S ZI", "2 D C ZI")]
    {
        let mut harness = Harness::new();
        harness.ask(query("SET standard_conforming_strings = off") + parse("s", "SELECT 1001") + sync());
        harness.is_pool_full = true;
        assert_eq!(harness.ask(query(reset)), answer);
        harness.is_pool_full = false;
        // A ParameterStatus here would mean that the server's value is not the one reported.
        assert_eq!(harness.ask(rerun("s") + sync()), statement);
    }
}

#[test]
fn a_reset_in_a_block_or_of_a_pinned_client_goes_to_the_server() {
    let mut harness = Harness::new();
    assert_eq!(harness.ask(query("BEGIN") + query("DISCARD ALL")), "C ZT 25001 ZE");
    harness.ask(query("ROLLBACK") + query(LOCK));
    assert_eq!(harness.ask(query("DISCARD ALL")), "C ZI");
    assert!(harness.server.is_none());
}

#[test]
fn cleaning_up_needs_no_server() {
    for (cleanup, answer) in [
        (query("ROLLBACK") + query("DEALLOCATE ALL"), "C ZI C ZI"),
        (query("ROLLBACK; DEALLOCATE s; RESET app.tenant"), "C C C ZI"),
        (query("ROLLBACK") + run("DEALLOCATE ALL") + sync() + run("DISCARD ALL") + sync(), "C ZI 1 2 C ZI 1 2 C ZI"),
        (query("ROLLBACK") + query("BEGIN") + query("DEALLOCATE s"), "C ZI C ZT C ZT"),
    ] {
        let mut harness = Harness::new();
        harness.ask(query("SET app.tenant = 1001") + parse("s", "SELECT 1002") + sync() + query("BEGIN; SELECT 1003"));
        harness.cut();
        harness.is_pool_full = true;
        assert_eq!(harness.ask(cleanup), answer);
        assert!(harness.session.client.state.statements.get(b"s").is_none());
    }
}

#[test]
fn a_reset_that_a_later_error_undoes_goes_to_the_server() {
    let mut harness = Harness::new();
    harness.ask(query("SET app.tenant = 1001"));
    assert_eq!(harness.ask(run("RESET ALL") + run("SELECT FROM missing") + sync()), "1 2 C 42P01 ZI");
    assert_eq!(harness.session.client.state.settings.get(b"app.tenant"), Some(&b"1001"[..]));
}

/// A client that holds its connection, so that its resets go to the server.
fn pinned(mode: Mode) -> Harness {
    let mut harness = Harness::in_mode(mode);
    harness.ask(query("SET app.tenant = 1001") + query(LOCK));
    harness
}

#[test]
fn a_reset_that_is_lost_with_the_state_it_drops_goes_unnoticed() {
    for mode in [Mode::Auto, Mode::Session] {
        for syncs in [false, true] {
            let mut harness = pinned(mode);
            harness.send(&(query(LONG_RESET) + query("INSERT INTO t VALUES (1002)")).bytes);
            assert!(harness.carry_up(usize::MAX) && (!syncs || harness.carry_down(usize::MAX)));
            harness.cut();
            assert_eq!(harness.hear(), "C C C C T D C C C ZI C ZI");
            assert_eq!(harness.committed(), [1002]);
        }
    }
}

#[test]
fn a_cancel_behind_a_reset_hits_the_query() {
    for (begin, answer) in [(Script::default(), "ZI 57014 ZI"), (query("BEGIN"), "ZI C ZT 57014 ZE")] {
        for (mut harness, moves) in
            [(Harness::new(), 0), (pinned(Mode::Auto), 0), (pinned(Mode::Auto), 1), (pinned(Mode::Session), 1)]
        {
            harness.send(&(query(LONG_RESET) + begin.clone() + query("SELECT pg_sleep(1002)")).bytes);
            (0..moves).for_each(|_| assert!(harness.carry_up(usize::MAX) && harness.carry_down(usize::MAX)));
            harness.tell(Session::cancel);
            assert_eq!(harness.hear(), format!("C C C C T D C C C {answer}"));
            assert!(!harness.ran().contains(&1002) && !harness.is_cancelling);
        }
    }
}
