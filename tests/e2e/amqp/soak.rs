//! Mixed load with a fault every few seconds, and a check of the tables at the end. `./scripts/soak` runs it for longer.
//!
//! Tests start in the order of their names. This one is long, so it is in a module that comes early.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::sleep;

use crate::harness::amqp::{BOOT_TIMEOUT, Broker, Client, Kind, Login, Message, Queue, Settlement};
use crate::harness::{
    Database, Footprints, Load, Port, Postgres, Relay, Riprap, Wire, soak_length, wait_for_backlog, writers,
};

const SCHEMA: &str = "CREATE TABLE handled (key text PRIMARY KEY); CREATE TABLE charges (key text)";
/// Paces the load, so that a long run's tables stay small.
const PACE: Duration = Duration::from_millis(10);
const FAULTS: usize = 12;
/// The body of a message that kills its consumer.
const FATAL: &str = "fatal";

struct System {
    postgres: Postgres,
    broker: Broker,
    db: Database,
    to_postgres: Relay,
    to_broker: Relay,
    riprap: Riprap,
    settings: String,
}

impl System {
    async fn inject(&mut self, fault: usize) {
        match fault {
            0 => {
                self.postgres.crash().await;
                self.postgres.start().await;
            }
            1 => self.to_broker.cut(),
            2 => self.to_postgres.lose_answer_to("COMMIT"),
            3 => {
                self.broker.stop().await;
                self.broker.start().await;
            }
            4 => self.to_postgres.cut(),
            5 => {
                self.riprap.command("/pause").await;
                self.postgres.restart().await;
                self.riprap.command("/resume").await;
            }
            6 => self.to_broker.lose_answer_to("order-"),
            7 => self.postgres.crash_a_backend().await,
            // After a clean stop, because RabbitMQ can lose track of a quorum queue that is under a second old when it
            // is killed. That queue never confirms a publish again.
            8 => {
                self.broker.crash().await;
                self.broker.start().await;
            }
            9 => {
                drop(self.riprap.reload(&format!("{}\nlock_timeout = '{}s'", self.settings, fastrand::u8(60..))).await)
            }
            10 => self.postgres.restart().await,
            _ => {
                [&self.to_postgres, &self.to_broker].iter().for_each(|link| link.go_silent());
                sleep(Duration::from_secs(1)).await;
                [&self.to_postgres, &self.to_broker].iter().for_each(|link| link.heal());
            }
        }
    }
}

/// Gives the orders that it published. Its clean close says that the broker has them all.
async fn publish(mut client: Client, queue: String, has_confirms: bool, is_over: watch::Receiver<bool>) -> Vec<String> {
    // A confirm can have to wait while the broker stops and boots.
    client.timeout += BOOT_TIMEOUT;
    if has_confirms {
        client.select_confirms().await;
    }
    let mut orders = Vec::new();
    while !*is_over.borrow() {
        let order = format!("order-{has_confirms}-{}", orders.len());
        client.publish(&queue, Message::persistent(order.clone())).await;
        orders.push(order);
        if has_confirms {
            client.confirmed([orders.len() as u64]).await;
        }
        sleep(PACE * 2).await;
    }
    client.close().await;
    orders
}

/// Charges each order under an idempotency key, fails some once, and never retries or reconnects.
async fn consume(mut client: Client, mut db: Wire) {
    loop {
        let Some(delivery) = client.delivery_within(Duration::from_secs(1)).await else {
            continue;
        };
        let charge = format!(
            "WITH new AS (INSERT INTO handled VALUES ('{}') ON CONFLICT DO NOTHING RETURNING key)
             INSERT INTO charges TABLE new",
            delivery.body()
        );
        let is_flaky = delivery.body().ends_with("00") && !delivery.redelivered;
        let has_failed = is_flaky || db.query(charge).await.code().is_some();
        client.settle(&delivery, if has_failed { Settlement::Requeue } else { Settlement::Ack }).await;
    }
}

/// Dies on a fatal job, and starts again. Reports each other job that it does.
async fn work(login: Login, queue: String, done: watch::Sender<HashSet<String>>) {
    loop {
        let Ok(mut client) = login.attempt().await else { continue };
        client.timeout += BOOT_TIMEOUT;
        client.open_channel(1).await;
        client.prefetch(10, false).await;
        client.consume(&queue).await;
        loop {
            match client.delivery_within(Duration::from_secs(1)).await {
                Some(delivery) if delivery.body().starts_with(FATAL) => break,
                Some(delivery) => {
                    client.settle(&delivery, Settlement::Ack).await;
                    done.send_modify(|done| _ = done.insert(delivery.body().into()));
                }
                None => {}
            }
        }
    }
}

/// Each has a setting of its own, which must stay its own.
fn readers(clients: Vec<Wire>) -> Load<()> {
    Load::start(clients, async |n, mut client, progress| {
        client.run(format!("SET app.tenant = {n}")).await;
        while progress.is_running() {
            let reply = client.extended("SELECT current_setting('app.tenant')").await;
            // A read is run again only once.
            if reply.code().is_none_or(|code| code != "08R07" && code != "40001") {
                assert_eq!(reply.value(), n.to_string());
                progress.succeeded();
            }
            sleep(PACE).await;
        }
    })
}

#[tokio::test]
async fn nothing_is_lost_or_doubled_and_nothing_grows() {
    let length = soak_length();
    let (postgres, broker, port) = (Postgres::new().await, Broker::new().await, Port::reserve());
    let (db, queue) =
        (postgres.database().await, Queue::named(broker.login(), "orders").create(Kind::Quorum, []).await);
    let jobs = Queue::named(broker.login(), "jobs").create(Kind::Classic, []).await;
    jobs.parked().create(Kind::Classic, []).await;
    writers::create_table(&db).await;
    db.run(SCHEMA).await;
    let (to_postgres, to_broker) = (Relay::to(&db).await, Relay::to(&broker).await);
    let settings = format!(
        "outage_timeout = '5m'\nqueues = [{{ match = '*', depends_on = ['postgres'] }}]
         [postgres]\nlisten = '{}'\nservers = ['{}']\nmax_connections = 4\nconnect_timeout = '5m'",
        port.address(),
        to_postgres.address
    );
    let riprap = Riprap::amqp(&to_broker, &settings).await;
    let (sql, amqp) = (db.at(port.address()), queue.login.via(&riprap).without_blocked_notices());
    let mut system = System { postgres, broker, db, to_postgres, to_broker, riprap, settings };

    let (mut writing, mut reading) = (writers::start(sql.wires(4).await), readers(sql.wires(4).await));
    let (is_over, mut publishers, mut consumers) = (watch::Sender::new(false), JoinSet::new(), JoinSet::new());
    for has_confirms in [true, false] {
        publishers.spawn(publish(amqp.client().await, queue.name.clone(), has_confirms, is_over.subscribe()));
        let mut consumer = amqp.client().await;
        consumer.prefetch(10, false).await;
        consumer.consume(&queue.name).await;
        consumers.spawn(consume(consumer, sql.wire().await));
    }

    let (done, mut submitted) = (watch::Sender::new(HashSet::new()), HashSet::new());
    consumers.spawn(work(amqp.clone(), jobs.name.clone(), done.clone()));

    // A short run has each fault once, in turn.
    let (began, mut faults, mut footprints) = (Instant::now(), 0, Footprints::default());
    while faults < FAULTS || began.elapsed() < length {
        tokio::join!(
            writing.wait_for_progress(),
            reading.wait_for_progress(),
            sleep(length.min(Duration::from_secs(2)))
        );
        assert!(publishers.try_join_next().is_none() && consumers.try_join_next().is_none(), "a client failed");
        // Logins come and go as well.
        sql.wire().await;
        let names = (0..5).map(|number| format!("job-{faults}-{number}"));
        let fatal = faults.is_multiple_of(4).then(|| format!("{FATAL}-{faults}"));
        let batch = Vec::from_iter(fatal.into_iter().chain(names));
        jobs.put(batch.clone()).await;
        submitted.extend(batch);
        footprints.sample(&system.riprap);
        system.inject(if length.is_zero() { faults } else { fastrand::usize(..FAULTS) }).await;
        faults += 1;
    }

    is_over.send_replace(true);
    let orders = HashSet::<String>::from_iter(publishers.join_all().await.concat());
    reading.finish().await;
    let outcomes = writing.finish().await.concat();
    let failures = writers::verify(&system.db, &outcomes).await;
    let mut direct = system.db.direct().wire().await;
    wait_for_backlog("every charge", async || {
        orders.len().saturating_sub(direct.value("SELECT count(*) FROM handled").await.parse().unwrap())
    })
    .await;
    let charges = direct.run("TABLE charges").await.rows().concat();
    assert!(charges.len() == orders.len() && HashSet::from_iter(charges) == orders, "an order is lost or doubled");
    assert_eq!(queue.parked().ready().await, 0);

    let (mut parked, mut spur) = (HashSet::new(), 0);
    wait_for_backlog("every job", async || {
        parked.extend(jobs.parked().drain().await.iter().map(|copy| copy.body().to_owned()));
        // riprap parks one message after another only from a consumer that is seen to work.
        spur += 1;
        jobs.put([format!("spur-{spur}")]).await;
        submitted.iter().filter(|job| !parked.contains(*job) && !done.borrow().contains(*job)).count()
    })
    .await;
    assert!(parked.iter().all(|job| job.starts_with(FATAL)), "a good job is parked: {parked:?}");

    println!("{faults} faults in {:.0?}", began.elapsed());
    println!("{} writes, of which {failures} got a signal; {} orders, each charged once", outcomes.len(), orders.len());
    println!("{} jobs, of which {} killed their consumer and were parked", submitted.len(), parked.len());
    footprints.assert_flat();
}
