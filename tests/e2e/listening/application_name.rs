//! `application_name_add_host` shows each client's address in `pg_stat_activity`.

use crate::harness::{BACKEND, Database, Riprap, Wire};

async fn shown(client: &mut Wire) -> String {
    client.value(format!("SELECT application_name FROM pg_stat_activity WHERE pid = {BACKEND}")).await
}

#[tokio::test]
async fn the_address_follows_its_client_through_sets_and_resets() {
    let db = Database::shared().await;
    for mode in ["max_connections = 1", "mode = 'session'"] {
        let settings = format!(
            "{mode}\nauth.allow_cleartext = true\napplication_name_add_host = true\nproxy_protocol_from = '127.0.0.1'"
        );
        let riprap = Riprap::start(&db, &settings).await;
        let from = |header| db.via(&riprap).behind(header);
        let mut a = from("PROXY TCP4 192.0.2.1 192.0.2.9 7 9\r\n").param("application_name", "shop").wire().await;
        let mut b = from("PROXY TCP6 2001:db8::2 ::1 8 9\r\n").wire().await;
        assert_eq!(a.greeting.parameter("application_name").unwrap(), "shop - 192.0.2.1:7");
        for (sql, name) in [
            ("SELECT 1", "shop"),
            ("SET application_name = 'job'", "job"),
            ("RESET application_name", "shop"),
            ("SELECT set_config('application_name', 'call', false)", "call"),
            ("SELECT set_config('application_name', current_setting('application_name'), false)", "call"),
            ("RESET ALL", "shop"),
            ("SET application_name = 'x - 192.0.2.5:5'", "x - 192.0.2.5:5"),
            ("DISCARD ALL", "shop"),
            ("BEGIN; SET LOCAL application_name = 'brief'; COMMIT", "shop"),
            (&format!("SET application_name = '{}'", "n".repeat(63)), &"n".repeat(49)),
        ] {
            a.run(sql).await;
            assert_eq!(shown(&mut a).await, format!("{name} - 192.0.2.1:7"), "{mode}: {sql}");
            assert_eq!(shown(&mut b).await, "[2001:db8::2]:8", "{mode}: {sql}");
        }
        a.run("RESET ALL").await;
        let listed: serde_json::Value = riprap.get("/clients?application=shop").await.1.parse().unwrap();
        assert_eq!((&listed[0]["address"], &listed[0]["port"]), (&"192.0.2.1".into(), &7.into()));
        a.run("SET application_name = ''").await;
        assert_eq!(shown(&mut a).await, "192.0.2.1:7");

        let mut long =
            from("PROXY TCP4 192.0.2.3 192.0.2.9 7 9\r\n").param("application_name", &"é".repeat(99)).wire().await;
        assert_eq!(shown(&mut long).await, format!("{} - 192.0.2.3:7", "?".repeat(49)));

        riprap.reload(mode).await;
        assert_eq!(shown(&mut db.via(&riprap).wire().await).await, "");
        assert_eq!(shown(&mut db.via(&riprap).param("application_name", "plain").wire().await).await, "plain");
    }
}
