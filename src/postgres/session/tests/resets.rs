//! The resets of drivers' pools, which must not fail for want of a server.

use super::*;

const ASYNCPG: &str = "SELECT pg_advisory_unlock_all();\nCLOSE ALL;\nUNLISTEN *;\nRESET ALL;";

#[test]
fn a_reset_needs_no_server_and_reports_what_it_changes() {
    for (reset, answer, statement) in [("DISCARD ALL", "C S ZI", "26000 ZI"), (ASYNCPG, "T D C C C C S ZI", "2 D C ZI")]
    {
        let mut rig = Rig::new();
        rig.ask(query("SET standard_conforming_strings = off") + parse("s", "SELECT 1001") + sync());
        rig.is_pool_full = true;
        assert_eq!(rig.ask(query(reset)), answer);
        rig.is_pool_full = false;
        // A ParameterStatus here would mean that the server's value is not the one reported.
        assert_eq!(rig.ask(rerun("s") + sync()), statement);
    }
}

#[test]
fn a_custom_setting_is_reset_by_a_server_if_one_can_be_had() {
    let mut rig = Rig::new();
    rig.ask(query("SET app.tenant = 1001"));
    rig.is_pool_full = true;
    assert_eq!(rig.ask(query("DISCARD ALL")), "");
    rig.refuse();
    assert_eq!(rig.hear(), "C ZI");
    assert_eq!(rig.session.client.settings.get(b"app.tenant"), None);
}

#[test]
fn a_reset_in_a_block_or_of_a_pinned_client_goes_to_the_server() {
    let mut rig = Rig::new();
    assert_eq!(rig.ask(query("BEGIN") + query("DISCARD ALL")), "C ZT 42601 ZE");
    rig.ask(query("ROLLBACK") + query("LISTEN c"));
    assert_eq!(rig.ask(query("DISCARD ALL")), "C ZI");
    assert!(rig.server.is_none());
}
