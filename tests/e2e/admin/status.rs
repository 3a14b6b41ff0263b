//! What `/status` says.

use serde_json::{Value, json};

use super::{Fixture, HOSTILE, all_else_down, status};
use crate::harness::Port;

#[tokio::test]
async fn it_follows_an_outage_and_who_waits_for_its_end() {
    let mut fixture = Fixture::new("").await;
    let admin = fixture.riprap.admin;
    let cluster = async || status(admin).await["postgres"]["clusters"][0].take();
    let time = |value: &Value| humantime::parse_rfc3339(value.as_str().unwrap()).unwrap();
    let up = cluster().await;
    assert_eq!((&up["breaker"], &up["current"]), (&json!("closed"), &json!(fixture.relay.address)));

    fixture.begin_outage().await;
    let down = cluster().await;
    assert_eq!((&down["breaker"], &down["pools"][0]["waiters"]), (&json!("holding"), &json!(1)), "{down:#}");
    assert!(time(&up["since"]) <= time(&down["since"]) && time(&down["since"]) < time(&down["opens_at"]));
    assert!(down["last_error"].is_string());

    fixture.end_outage().await;
    let again = cluster().await;
    assert_eq!((&again["breaker"], &again["pools"][0]["waiters"]), (&json!("closed"), &json!(0)));
}

#[tokio::test]
async fn it_names_pinned_clients_and_why_and_holds_no_password() {
    let fixture = Fixture::new("").await;
    let pinned = fixture.hostile_client().await;
    let status = status(fixture.riprap.admin).await;
    let pools = status["postgres"]["clusters"][0]["pools"].as_array().unwrap();
    let pool = pools.iter().find(|pool| pool["database"].as_str().unwrap().ends_with(HOSTILE)).unwrap();
    assert_eq!((&pool["active"], &pool["pinned"][0]["pid"]), (&json!(1), &json!(pinned.pid())));
    assert!(pool["pinned"][0]["reason"].as_str().unwrap().to_lowercase().contains("advisory_lock"), "{pool:#}");
    assert_eq!(status["postgres"]["clients"], 2);
    assert!(!status.to_string().contains(&fixture.db.password));
}

#[tokio::test]
async fn every_field_is_documented() {
    fn check(value: &Value) {
        for (name, value) in value.as_object().into_iter().flatten() {
            let docs = concat!(include_str!("../../../docs/admin.md"), include_str!("../../../docs/status-page.md"));
            assert!(docs.contains(&format!("`{name}`")), "{name}");
            if !["event_counts", "holders"].contains(&name.as_str()) {
                check(value);
            }
        }
        value.as_array().into_iter().flatten().for_each(check);
    }
    let nowhere = Port::reserve();
    let fixture = Fixture::new(&all_else_down(&nowhere)).await;
    let _pinned = fixture.hostile_client().await;
    check(&status(fixture.riprap.admin).await);
}
