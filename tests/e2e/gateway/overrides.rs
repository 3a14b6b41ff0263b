//! Whose value a bound takes: the client's, then riprap's, then the role's.

use crate::harness::{Database, Riprap, Wire};

async fn bounds(client: &mut Wire) -> String {
    let show = "SELECT concat_ws(' ', current_setting('lock_timeout'),
        current_setting('idle_in_transaction_session_timeout'), current_setting('statement_timeout'))";
    client.value(show).await
}

#[tokio::test]
async fn the_defaults_reach_the_server() {
    let db = Database::shared().await;
    let riprap = Riprap::start(&db, "").await;
    assert_eq!(bounds(&mut db.via(&riprap).wire().await).await, "10s 1min 30s");
}

#[tokio::test]
async fn the_connection_string_wins_and_zero_is_off() {
    let db = Database::shared().await;
    let riprap = Riprap::start(&db, "max_connections = 1").await;
    let mut plain = db.via(&riprap).wire().await;
    for (name, value, expected) in [
        ("lock_timeout", "3s", "3s 1min 30s"),
        ("Statement_Timeout", "0", "10s 1min 0"),
        ("options", "-c lock_timeout=0 -cstatement_timeout=7s", "0 1min 7s"),
        ("options", "--idle-in-transaction-session-timeout=0", "10s 0 30s"),
        ("options", r"-c lock_timeout=2\ min", "2min 1min 30s"),
    ] {
        let mut client = db.via(&riprap).param(name, value).wire().await;
        assert_eq!(bounds(&mut client).await, expected, "with {name}={value}");
        assert_eq!(bounds(&mut plain).await, "10s 1min 30s", "after {name}={value}");
    }
}

#[tokio::test]
async fn a_reset_goes_back_to_the_startup_value_or_else_to_ripraps() {
    let db = Database::shared().await;
    let riprap = Riprap::start(&db, "").await;
    let mut client = db.via(&riprap).param("lock_timeout", "3s").wire().await;
    for reset in ["RESET lock_timeout; RESET statement_timeout", "RESET ALL", "DISCARD ALL"] {
        client.run("SET lock_timeout = '4s'; SET statement_timeout = 0").await;
        assert_eq!(bounds(&mut client).await, "4s 1min 0");
        client.run(reset).await;
        assert_eq!(bounds(&mut client).await, "3s 1min 30s", "after {reset}");
    }
}

#[tokio::test]
async fn a_bound_beats_the_roles_setting_unless_it_is_off() {
    let db = Database::shared().await;
    db.alter_role("SET lock_timeout = '7s'").await;
    db.alter_role("SET statement_timeout = '8s'").await;
    let riprap = Riprap::start(&db, "query_timeout = 0").await;
    assert_eq!(bounds(&mut db.via(&riprap).wire().await).await, "10s 1min 8s");
}
