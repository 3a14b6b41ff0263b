//! Load on a three-node cluster with policies, a fault every few seconds, and an account of every confirmed message.

mod clients;
mod faults;
mod ledger;
mod operator;
mod queues;

use std::fs;
use std::panic::{AssertUnwindSafe, resume_unwind};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use nix::sys::signal::Signal;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use self::clients::Clients;
use self::faults::{Fault, Network};
use self::ledger::{Ledger, Outcome};
use self::operator::Operator;
use self::queues::SoakQueue;
use crate::harness::amqp::{Kind, Login, Queue};
use crate::harness::{Footprints, PROGRAM_TIMEOUT, Riprap, Service, TIMEOUT, soak_length};

const BETWEEN_FAULTS: Duration = Duration::from_secs(4);
const POLL: Duration = Duration::from_millis(200);

/// Only times differ from the defaults: retries and `max_hold` are short, so that a run has many of each.
fn settings(network: &Network, service: &Service) -> String {
    format!(
        "servers = {:?}
         max_hold = '20s'
         quick = {{ first_pause = '100ms', max_pause = '400ms' }}
         patient = {{ first_pause = '100ms', max_pause = '1s' }}
         [dependencies.service]
         probe = '{}'
         interval = '1s'
         [[forward]]
         url = '{}'
         queue = '{}'
         to = '{}'
         dependency = 'service'
         order_by = 'customer'",
        network.servers(),
        service.url("/health"),
        Login::new(network.balancer()).url(),
        SoakQueue::Forwarded.name(),
        service.url("/work"),
    )
}

/// Waits until each of `queues` has handled a message that is published from now on. Gives one that does not.
async fn find_stalled(ledger: &Ledger, queues: &[SoakQueue]) -> Option<SoakQueue> {
    let marks: Vec<_> = queues.iter().map(|&queue| (queue, ledger.published(queue.name()))).collect();
    let began = Instant::now();
    for (queue, mark) in marks {
        while !ledger.has_handled_from(queue.name(), mark) {
            if began.elapsed() > PROGRAM_TIMEOUT {
                return Some(queue);
            }
            sleep(POLL).await;
        }
    }
    None
}

/// Causes each fault once, and then random ones for the length of the soak. Ends early with a queue that has stalled.
async fn cause_faults(
    network: &mut Network,
    riprap: &Riprap,
    ledger: &Ledger,
    footprints: &mut Footprints,
) -> Option<SoakQueue> {
    let (began, length, mut faults) = (Instant::now(), soak_length(), 0);
    while faults < Fault::ALL.len() || began.elapsed() < length {
        // The faults go on while the forward waits for its service.
        let (stalled, ()) = tokio::join!(find_stalled(ledger, &SoakQueue::CONSUMED), sleep(BETWEEN_FAULTS));
        if stalled.is_some() {
            return stalled;
        }
        footprints.sample(riprap);
        let fault = Fault::ALL.get(faults).copied().or(fastrand::choice(Fault::ALL)).unwrap();
        let node = network.choose_node(riprap);
        ledger.note(&if fault.is_of_a_node() { format!("{fault:?} {node}") } else { format!("{fault:?}") });
        network.inject(fault, node).await;
        faults += 1;
    }
    ledger.note(&format!("the faults end, after {faults}"));
    None
}

/// Empties the queues. Messages that riprap held take a moment to return to them, so it tries for a while.
async fn collect_the_rest(ledger: &Ledger, operator: &Operator) {
    let mut began = None;
    loop {
        let mut errors = Vec::new();
        for queue in SoakQueue::ALL {
            for outcome in [Outcome::Parked, Outcome::Queued] {
                let collected = timeout(PROGRAM_TIMEOUT, operator.collect(queue, outcome, 0)).await;
                errors.extend(collected.unwrap_or_else(|elapsed| Err(elapsed.into())).err());
            }
        }
        if ledger.missing().is_empty() || began.get_or_insert_with(Instant::now).elapsed() > TIMEOUT {
            return errors.iter().for_each(|error| ledger.note(&format!("a queue cannot be read: {error}")));
        }
        sleep(Duration::from_secs(2)).await;
    }
}

fn save_logs(network: &Network, riprap: &Riprap, missing: &[String]) -> PathBuf {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("cluster-soak");
    fs::create_dir_all(&folder).unwrap();
    fs::write(folder.join("lost.txt"), missing.join("\n")).unwrap();
    fs::write(folder.join("riprap.log"), riprap.log()).unwrap();
    for (number, node) in network.cluster.nodes.iter().enumerate() {
        fs::write(folder.join(format!("node-{number}.log")), node.log()).unwrap();
    }
    folder
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "takes minutes: run ./scripts/soak --cluster"]
async fn every_confirmed_message_is_handled_parked_or_still_queued() {
    let (mut network, service) = (Network::new().await, Service::new().await);
    for queue in SoakQueue::ALL {
        network.cluster.set_policy(queue.name(), &queue.policy()).await;
    }
    for (queue, node) in SoakQueue::ALL.into_iter().zip(network.cluster.nodes.iter().cycle()) {
        Queue::named(node.login(), queue.name()).create(Kind::Quorum, []).await;
    }
    let mut riprap = Riprap::amqp(network.balancer(), &settings(&network, &service)).await;
    let (ledger, direct) = (Arc::new(Ledger::new()), Login::new(network.balancer()));
    ledger.note(&format!("the load starts, at {}", humantime::format_rfc3339_millis(std::time::SystemTime::now())));

    let clients = Arc::new(Clients::new(direct.via(&riprap).url(), ledger.clone()));
    let operator = Arc::new(Operator::new(direct.clone(), direct.via(&riprap), ledger.clone()));
    let (mut publishers, mut consumers) = (JoinSet::new(), JoinSet::new());
    consumers.spawn(clients.clone().service(service));
    for queue in SoakQueue::ALL {
        publishers.spawn(clients.clone().publisher(queue));
        for &prefetch in queue.consumers() {
            consumers.spawn(clients.clone().consumer(queue, prefetch));
        }
    }
    let commands = tokio::spawn(operator.clone().work());

    let mut footprints = Footprints::default();
    let faults = AssertUnwindSafe(cause_faults(&mut network, &riprap, &ledger, &mut footprints));
    let stalled = faults.catch_unwind().await.unwrap_or_else(|panic| {
        println!("The logs are in {}", save_logs(&network, &riprap, &[]).display());
        resume_unwind(panic)
    });
    clients.end_outages();
    let stalled = if stalled.is_some() { stalled } else { find_stalled(&ledger, &SoakQueue::ALL).await };

    clients.finish();
    operator.finish();
    let (commands, publishers) = tokio::join!(commands, timeout(PROGRAM_TIMEOUT, publishers.join_all()));
    // Once riprap has gone, nothing would keep a queue from expiring while it is counted.
    for queue in [SoakQueue::Expiring, SoakQueue::Forwarded] {
        network.cluster.clear_policy(queue.name()).await;
    }
    let (has_consumer_failed, has_riprap_exited) = (consumers.try_join_next().is_some(), riprap.process.status());
    consumers.shutdown().await;
    riprap.process.signal(Signal::SIGKILL);
    collect_the_rest(&ledger, &operator).await;

    let missing = ledger.missing();
    println!("{}", ledger.summary());
    println!("{} leaders moved on request; stalled queue: {stalled:?}", network.leaders_moved());
    println!("{} reconnections of clients, and {} returned publishes", clients.reconnections(), clients.returns());
    println!("dlq: {commands:?}");
    println!("The logs are in {}", save_logs(&network, &riprap, &missing).display());
    if !missing.is_empty() {
        // A message that the broker still counts as unacknowledged is stuck, not dropped.
        let listing = ["list_queues", "name", "messages_ready", "messages_unacknowledged", "consumers"];
        println!("{}", network.cluster.nodes[0].control(&listing).await);
    }
    assert!(
        missing.is_empty(),
        "{} messages are lost:\n{}",
        missing.len(),
        missing[..missing.len().min(20)].join("\n")
    );
    assert_eq!(has_riprap_exited, None, "riprap exited");
    assert_eq!(stalled, None, "a queue stopped flowing");
    assert!(publishers.is_ok(), "a publish was never answered");
    assert!(!has_consumer_failed, "a consumer panicked");
    let commands = commands.unwrap();
    assert!(commands.peeks > 0 && commands.replays > 0 && network.leaders_moved() > 0, "the run tested too little");
    footprints.assert_flat();
}
