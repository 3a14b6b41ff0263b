//! `replay_when_healthy`.

use super::{assert_in_order, copy, incident};
use crate::amqp::fixture::{Fixture, bodies};
use crate::amqp::on_both_kinds;
use crate::harness::amqp::{AMQPValue, Kind, Settlement};
use crate::harness::{Service, wait_until};

const RULE: &str = "[[amqp.queues]]\nmatch = '*'\nreplay_when_healthy = true\n";

on_both_kinds!(replicas_replay_each_patient_message_once_when_the_dependency_is_back);
async fn replicas_replay_each_patient_message_once_when_the_dependency_is_back(kind: Kind) {
    let (service, queue) = (Service::new().await, incident(kind, 0..12).await);
    service.go_down(503);
    let probe = service.url("/health");
    let settings =
        format!("{RULE}depends_on = ['billing']\n[dependencies.billing]\nprobe = '{probe}'\ninterval = '100ms'");
    let mut replicas =
        [Fixture::around(queue.clone(), &settings).await, Fixture::around(queue.clone(), &settings).await];
    let mut consumers = [replicas[0].consumer(0).await, replicas[1].consumer(0).await];
    // A replica that has counted the messages has had its chance to replay them.
    for Fixture { riprap, .. } in &replicas {
        riprap.wait_for_metric("riprap_amqp_dead_letter_messages", &[], 12.0).await;
    }
    service.wait_for_probes(service.probes().len() + 10).await;
    assert_eq!(queue.ready().await, 0);

    service.heal();
    let replayed = async |replica: &Fixture| replica.riprap.metrics().await.sum("riprap_amqp_replayed_total", &[]);
    wait_until("the replays", async || replayed(&replicas[0]).await + replayed(&replicas[1]).await == 4.0).await;
    let mut found = Vec::new();
    wait_until("the deliveries", async || {
        for consumer in &mut consumers {
            if let Some(delivery) = consumer.delivery_within(std::time::Duration::from_millis(10)).await {
                consumer.settle(&delivery, Settlement::Ack).await;
                found.push(delivery.body().to_owned());
            }
        }
        found.len() == 4
    })
    .await;
    found.sort();
    assert_eq!(found, ["0", "3", "6", "9"]);
    for (replica, consumer) in replicas.iter_mut().zip(&mut consumers) {
        replica.riprap.terminate().await;
        consumer.until_closed().await;
        replica.riprap.exits_cleanly().await;
    }
    assert_in_order(&queue, []).await;
    assert_in_order(&queue.parked(), (0..12).filter(|it| it % 3 != 0)).await;
}

#[tokio::test]
async fn a_message_keeps_its_count_when_parked_again_and_stays_at_max_replays() {
    let queue = incident(Kind::Classic, 0..0).await;
    let replayed = |number, times| copy(number).with_header("x-riprap-replays", AMQPValue::LongInt(times));
    queue.parked().put([replayed(0, 2), replayed(3, 1)]).await;
    let mut fixture = Fixture::around(queue, &format!("{RULE}max_replays = 2")).await;
    let mut consumer = fixture.consumer(1).await;
    assert_eq!(bodies(&consumer.take_many(1, Settlement::Reject).await), ["3"]);
    fixture.riprap.wait_for_metric("riprap_amqp_replayed_total", &[], 1.0).await;
    fixture.queue.parked().wait_for(2).await;
    // riprap takes the messages for a moment when it reads their age.
    fixture.riprap.terminate().await;
    consumer.until_closed().await;
    fixture.riprap.exits_cleanly().await;
    let copies = fixture.queue.parked().take::<2>().await;
    assert_eq!(
        copies.each_ref().map(|it| (it.body(), it.number("x-riprap-replays"))),
        [("0", Some(2)), ("3", Some(2))]
    );
}

#[tokio::test]
async fn it_is_off_until_a_rule_turns_it_on() {
    let fixture = Fixture::around(incident(Kind::Classic, 0..1).await, "").await;
    let mut consumer = fixture.consumer(1).await;
    // The age is read a visit after the one that would have started a replay.
    wait_until("the age", async || fixture.riprap.status().await["dead_letter_queues"][0]["oldest"].is_string()).await;
    fixture.assert_no_delivery(&mut consumer).await;
    fixture.riprap.reload(RULE).await;
    assert_eq!(consumer.take(Settlement::Ack).await.body(), "0");
}
