//! Many tenants at once on a few connections.

use std::collections::BTreeSet;
use std::sync::Arc;

use tokio::sync::Barrier;
use tokio::task::JoinSet;

use super::fixture::Fixture;
use crate::harness::BACKEND;
use crate::harness::frontend::{bind, execute, parse, sync};
use crate::harness::within;

#[tokio::test]
async fn a_hundred_clients_with_settings_and_statements_of_their_own_share_five_connections() {
    let fixture = Fixture::pool_of(5).await;
    // Everyone stays until all have finished, so a pin would starve the rest or be refused.
    let together = Arc::new(Barrier::new(100));
    let mut clients = JoinSet::new();
    for n in 0..100 {
        let (mut client, together) = (fixture.client().await, together.clone());
        clients.spawn(async move {
            let sql = format!(
                "SELECT concat_ws(' ', {n}, current_setting('application_name'),
                    current_setting('app.tenant'), $1::int), {BACKEND}"
            );
            client.run(format!("SET application_name = 'app{n}'; SET app.tenant = 't{n}'")).await;
            client.request([parse("s", sql), sync()]).await.ok();
            within("the others to start", together.wait()).await;
            let mut backends = Vec::new();
            for round in 0..10 {
                let run = [bind("", "s", &[&round.to_string()]), execute(""), sync()];
                let reply = client.request(run).await;
                assert_eq!(reply.ok().tags(), "2DCZ");
                let [seen, backend] = reply.one('D').columns().try_into().unwrap();
                assert_eq!(seen, format!("{n} app{n} t{n} {round}"));
                backends.push(backend);
            }
            within("the others to finish", together.wait()).await;
            backends
        });
    }
    let backends = BTreeSet::from_iter(clients.join_all().await.concat());
    assert!(backends.len() <= 5, "{backends:?}");
    assert!(!fixture.riprap.log().contains("pinned"));
}

#[tokio::test]
async fn under_row_level_security_no_tenant_sees_anothers_rows() {
    let fixture = Fixture::pool_of(3).await;
    fixture
        .setup(
            "CREATE TABLE orders AS SELECT n::text AS tenant FROM generate_series(0, 19) n;
             ALTER TABLE orders ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY;
             CREATE POLICY own ON orders USING (tenant = current_setting('app.tenant', true))",
        )
        .await;
    let mut tenants = JoinSet::new();
    for n in 0..20 {
        let login = fixture.login();
        tenants.spawn(async move {
            let (mut rng, tenant) = (fastrand::Rng::with_seed(n), n.to_string());
            // Each way of naming the tenant, and one client in five that names none.
            let (login, naming) = match n % 5 {
                0 => (login.param("app.tenant", &tenant), String::new()),
                1 => (login, format!("SET app.tenant = {n}")),
                2 => (login, format!("SELECT set_config('app.tenant', '{n}', false)")),
                3 => (login, format!("DO 'BEGIN SET app.tenant = {n}; END'")),
                _ => (login, String::new()),
            };
            let own = if n % 5 == 4 { vec![] } else { vec![vec![tenant]] };
            let connect = async || {
                let mut client = login.wire().await;
                client.run(&naming).await;
                client.request([parse("orders", "TABLE orders"), sync()]).await.ok();
                client
            };
            let mut client = connect().await;
            for _ in 0..30 {
                let other = rng.u8(..20);
                match rng.u8(..8) {
                    0 => drop(client.query(format!("SET app.tenant = {other}; SELECT 1/0")).await),
                    1 => drop(client.run(format!("BEGIN; SET app.tenant = {other}; ABORT")).await),
                    2 => drop(client.run(format!("BEGIN; SET LOCAL app.tenant = {other}; END")).await),
                    3 => {
                        client.start(format!("SET app.tenant = {other}; END; BEGIN")).await;
                        drop(client);
                        client = connect().await;
                    }
                    _ => {}
                }
                let prepared = client.request([bind("", "orders", &[]), execute(""), sync()]).await;
                assert_eq!(prepared.rows(), own);
                assert_eq!(client.run("TABLE orders").await.rows(), own);
            }
        });
    }
    tenants.join_all().await;
}
