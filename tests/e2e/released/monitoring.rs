//! The routes, JSON fields and metrics of the release.

use std::collections::BTreeSet;

use super::deployment::Deployment;
use super::{assert_has_fields, recorded};
use crate::admin::http::subscribe;
use crate::harness::amqp::{Kind, Queue, Settlement, User};

/// The `# TYPE` lines of a scrape, and each series without its value. A cluster is named for a port, which varies.
fn series(scrape: &str, cluster: &str) -> BTreeSet<String> {
    let lines = scrape.lines().filter_map(|line| match line.starts_with('#') {
        true => line.starts_with("# TYPE").then_some(line),
        false => Some(line.rsplit_once(' ')?.0),
    });
    lines.map(|line| line.replace(cluster, "CLUSTER")).collect()
}

#[tokio::test]
async fn its_routes_answer_with_its_fields() {
    let deployment = Deployment::new().await;
    let riprap = &deployment.riprap;
    let (mut pinned, mut consumer) = (deployment.sql().wire().await, deployment.amqp().client().await);
    pinned.run("SELECT pg_advisory_lock(1)").await;
    consumer.consume(&deployment.queue.name).await;
    deployment.queue.put(["bad"]).await;
    consumer.take(Settlement::Reject).await;
    riprap.wait_for_event("message_parked").await;
    // The lock's reply comes before riprap has found the pin.
    pinned.assert_usable().await;

    for path in ["/healthz", "/readyz", "/"] {
        assert_eq!(riprap.get(path).await.0, 200, "{path}");
    }
    assert_has_fields("status.json", &riprap.get("/status?peers=true").await.1.parse().unwrap());
    assert_has_fields("pause.json", &riprap.command("/pause?for=60s").await);
    assert_has_fields("resume.json", &riprap.command("/resume").await);
    assert_has_fields("reload.json", &riprap.command("/reload").await);

    let first = subscribe(riprap.admin, "?history=true", &[]).await.event().await;
    assert_has_fields("event.json", &first);
    let since_first = format!("Last-Event-ID: {}", first["id"]);
    assert!(subscribe(riprap.admin, "", &[&since_first]).await.event().await["id"].as_u64() > first["id"].as_u64());
    let mut of_all = subscribe(riprap.admin, "?history=true&peers=true", &[]).await;
    while !of_all.event().await["peer"].is_string() {}

    riprap.rewrite("no_such_key = 1");
    assert_eq!(riprap.request("POST", "/reload").await.0, 422);
}

#[tokio::test]
async fn its_metrics_have_their_types_labels_and_buckets() {
    let deployment = Deployment::new().await;
    let riprap = &deployment.riprap;
    // Some counters are absent until they are first counted.
    let mut client = deployment.sql().wire().await;
    client.query("BEGIN; DO $$ BEGIN RAISE serialization_failure; END $$").await.assert_error("40001");
    client.run("ROLLBACK").await;
    let mut consumer = deployment.amqp().client().await;
    consumer.consume(&deployment.queue.name).await;
    deployment.queue.put(["bad"]).await;
    consumer.take_many(2, Settlement::Requeue).await;
    riprap.wait_for_event("message_parked").await;

    let unparkable = Queue::new(Kind::Classic).await;
    let mut limited = deployment.amqp().user(User::Limited).client().await;
    limited.consume(&unparkable.name).await;
    let mut publisher = deployment.amqp().without_blocked_notices().client().await;
    publisher.select_confirms().await;
    deployment.to_broker.lose_answer_to("sent twice");
    publisher.publish(&unparkable.name, "sent twice").await;
    publisher.confirmed([1]).await;
    limited.take(Settlement::Reject).await;
    riprap.wait_for_event("error").await;
    riprap.command("/reload").await;

    let now = series(&riprap.metrics().await.0, &deployment.db.address.to_string());
    let then = recorded("metrics.txt");
    assert_eq!(Vec::from_iter(then.lines().filter(|line| !now.contains(*line))), [""; 0], "{now:#?}");
}
