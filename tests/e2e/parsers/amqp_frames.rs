//! Whatever a client and its broker send, each is sent whole frames, and the relay ends and frees its memory.

use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use riprap::amqp::Shared;
use riprap::amqp::parking::Outcome;
use riprap::amqp::relay::{Capabilities, ClientInfo, Control, Relay, Shutdown};
use riprap::amqp::wire::{Kind, frame};
use riprap::config::Amqp;
use riprap::health::Health;
use riprap::net::Buffer;

fn relay(now: Instant) -> (Relay, Arc<Shared>) {
    thread_local!(static SETTINGS: Amqp = Amqp::default());
    let info = ClientInfo {
        id: 1,
        address: Ipv4Addr::LOCALHOST.into(),
        name: None,
        login: Arc::default(),
        capabilities: Capabilities { blocked: true, cancel: true },
        frame_limit: 4096,
        client_heartbeat: 0,
        broker_heartbeat: 0,
    };
    SETTINGS.with(|settings| {
        let (shared, control) =
            (Arc::new(Shared::new(settings, Health::new())), Control::new(settings, Shutdown::None));
        (Relay::new(info, control, shared.clone(), fastrand::Rng::with_seed(0), now), shared)
    })
}

/// The input is a series of steps: a letter, a length and that many bytes. `C` and `B` are a frame from the
/// client or the broker, after a byte for its kind and channel. `c` and `b` are raw, and the other letters events.
pub fn check(mut input: &[u8]) {
    let mut now = Instant::now();
    let (mut relay, shared) = relay(now);
    while let [step, length, rest @ ..] = input {
        let bytes;
        (bytes, input) = rest.split_at(rest.len().min((*length).into()));
        let mut sent = Buffer::default();
        match bytes {
            [head, payload @ ..] if step.is_ascii_uppercase() => {
                let kind = [Kind::Method, Kind::Header, Kind::Body, Kind::Heartbeat][usize::from(head >> 4 & 3)];
                frame::write(&mut sent, kind, (head & 3).into(), payload);
            }
            _ => sent.push(bytes),
        }
        match step.to_ascii_lowercase() {
            b'c' if relay.wants_client_bytes() => relay.client_sent(&sent, now),
            b'b' if relay.wants_broker_bytes() => relay.broker_sent(&sent, now),
            b'l' => relay.broker_left("it hung up", now),
            b'd' if relay.is_dialling() => relay.dialled(Ok(()), now),
            b'p' => relay
                .next_job()
                .into_iter()
                .for_each(|job| relay.parking_reported(job.id, Outcome::Parked { rejects: false }, now)),
            b't' => {
                now = relay.deadline().unwrap_or(now).max(now);
                relay.tick(now);
            }
            _ => {}
        }
        for out in [std::mem::take(relay.to_broker().contiguous()), std::mem::take(relay.to_client().contiguous())] {
            assert_eq!(frame::each(&out).map(|frame| frame.bytes.len()).sum::<usize>(), out.len());
        }
        relay.broker_read(now);
        relay.client_read(now);
    }
    relay.client_left(now);
    relay.broker_left("it hung up", now);
    relay.tick(now + Duration::from_secs(600));
    assert!(relay.is_over());
    drop(relay);
    assert_eq!(shared.memory.used(), 0);
}
