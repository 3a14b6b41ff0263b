//! A client whose channels are on the pool's shared connection.

use super::*;

#[test]
fn a_listen_after_a_gap_fails_its_transaction_and_the_session_ends_after_that() {
    let mut harness = Harness::new();
    for sql in ["LISTEN a", "BEGIN", "SELECT 1"] {
        harness.ask(query(sql));
    }
    harness.pool.borrow().feed.disconnected("it was cut");
    assert_eq!(harness.ask(query("LISTEN b")), "40001/transaction ZE");
    assert_eq!(harness.ask(query("ROLLBACK")), "C ZI 08006/connection");
    assert!(harness.session.is_over());
}
