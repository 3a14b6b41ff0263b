use super::*;
use crate::amqp::Origin;
use crate::amqp::retry::{QueueKind, Rules};
use crate::config;

const MAX_HOLD: Duration = Duration::from_secs(20 * 60);

fn docket(concurrency: usize, seed: u64) -> Docket {
    let policy = Rules::new(&config::Amqp::default()).policy(b"q", QueueKind::default()).unwrap();
    Docket::new(Arc::new(policy), concurrency, Rng::with_seed(seed))
}

fn deliver(docket: &mut Docket, tag: u64, key: Option<u8>, now: Instant) {
    let message = Message::new(Origin { exchange: b"", routing_key: b"q" }, b"", 0, None);
    docket.delivered(tag, message, key.map(|key| [key].into()), now);
}

/// Message 1 is being posted, and 2 waits behind it.
fn posting(now: Instant) -> Docket {
    let mut docket = docket(8, 0);
    (1..=2).for_each(|tag| deliver(&mut docket, tag, Some(0), now));
    assert!(matches!(docket.next_order(false, now), Some(Order::Post { tag: 1, attempt: 1, .. })));
    docket
}

fn failed(cause: Cause) -> Verdict {
    Verdict::Failed { cause, retry_after: None }
}

#[test]
fn each_key_keeps_its_order_and_nothing_is_acked_before_it_is_safe() {
    let verdicts = [Verdict::Done, Verdict::Excused, Verdict::Untried];
    let verdicts = [verdicts, [Cause::Patient, Cause::Quick, Cause::Rejected].map(failed), [failed(Cause::Quick); 3]];
    for seed in 0..300 {
        let (mut rng, mut docket, mut now) = (Rng::with_seed(seed), docket(3, seed), Instant::now());
        let keys: Vec<_> = (0..20).map(|_| rng.bool().then(|| rng.u8(..3))).collect();
        (0..).zip(&keys).for_each(|(tag, key)| deliver(&mut docket, tag, *key, now));
        let (mut flying, mut safe, mut acked) = (Vec::new(), BTreeSet::new(), BTreeSet::new());
        while acked.len() < keys.len() {
            let is_paused = rng.u8(..4) == 0;
            match docket.next_order(is_paused, now) {
                Some(Order::Post { tag, .. }) => {
                    let key = keys[tag as usize];
                    let is_ahead = |older: u64| key.is_some() && keys[older as usize] == key;
                    assert!((0..tag).all(|older| !is_ahead(older) || acked.contains(&older)));
                    assert!(!is_paused && flying.len() < 3 && !flying.contains(&tag) && !safe.contains(&tag));
                    flying.push(tag);
                }
                Some(Order::Park { tag, .. }) => {
                    let outcome = if rng.bool() { Outcome::Parked } else { Outcome::Excused };
                    assert!(!is_paused && !safe.contains(&tag));
                    safe.extend((outcome == Outcome::Parked).then_some(tag));
                    docket.parking_reported(tag, outcome, now);
                }
                Some(Order::Ack(tag)) => assert!(safe.contains(&tag) && acked.insert(tag)),
                None if flying.is_empty() => now += Duration::from_millis(500),
                None => {
                    let tag = flying.swap_remove(rng.usize(..flying.len()));
                    let verdict = *rng.choice(verdicts.as_flattened()).unwrap();
                    safe.extend(matches!(verdict, Verdict::Done).then_some(tag));
                    docket.posted(tag, verdict, now);
                }
            }
            assert_eq!(docket.census().posting, flying.len());
            assert!(docket.is_open(), "seed {seed} made no progress");
        }
        assert_eq!(docket.census(), Census::default());
    }
}

#[test]
fn a_failure_past_max_hold_is_parked_before_the_rest_go_back() {
    let (start, late) = (Instant::now(), Instant::now() + MAX_HOLD);
    let mut docket = posting(start);
    docket.posted(1, failed(Cause::Patient), late);
    assert!(matches!(docket.next_order(false, late), Some(Order::Park { tag: 1, .. })));
    assert!(docket.next_order(false, late).is_none());
    assert!(!docket.is_closed(late) && docket.is_closed(late + PARKING_GRACE));
    docket.parking_reported(1, Outcome::Parked, late);
    assert!(matches!(docket.next_order(false, late), Some(Order::Ack(1))));
    assert!(docket.next_order(false, late).is_none() && docket.is_closed(late));
}

#[test]
fn a_failure_past_max_hold_goes_back_if_a_breaker_or_a_probe_shows_an_outage() {
    for is_paused in [false, true] {
        let (start, late) = (Instant::now(), Instant::now() + MAX_HOLD);
        let mut docket = posting(start);
        docket.posted(1, failed(Cause::Patient), late);
        if !is_paused {
            assert!(matches!(docket.next_order(false, late), Some(Order::Park { tag: 1, .. })));
            docket.parking_reported(1, Outcome::Excused, late);
        }
        assert!(docket.next_order(is_paused, late).is_none() && docket.is_closed(late));
    }
}

#[test]
fn a_close_waits_for_posts_and_begins_no_more() {
    let now = Instant::now();
    let mut docket = posting(now);
    docket.close();
    assert!(docket.next_order(false, now).is_none() && !docket.is_closed(now + MAX_HOLD));
    docket.posted(1, Verdict::Done, now);
    assert!(matches!(docket.next_order(false, now), Some(Order::Ack(1))));
    assert!(docket.next_order(false, now).is_none() && docket.is_closed(now));
}

#[test]
fn retry_after_is_honoured_up_to_the_longest_pause() {
    for (asked, waited) in [(30, 30), (u64::MAX, 60)] {
        let start = Instant::now();
        let mut docket = posting(start);
        let retry_after = Some(Duration::from_secs(asked));
        docket.posted(1, Verdict::Failed { cause: Cause::Patient, retry_after }, start);
        assert_eq!(docket.deadline(), Some(start + Duration::from_secs(waited)));
    }
}
