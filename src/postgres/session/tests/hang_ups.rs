//! A client hangs up at any point, behind any number of bytes that riprap has yet to read.

use fastrand::Rng;

use super::*;
use crate::config::Mode;
use crate::postgres::session::{RunState, Session};

const MIB: usize = 1024 * 1024;
const MOMENT: Duration = Duration::from_millis(500);

/// Makes up to `count` random moves, in which the client sends some of `bytes`.
pub(super) fn make_moves(harness: &mut Harness, bytes: &mut &[u8], count: u32, rng: &mut Rng) {
    for _ in 0..rng.u32(..count) {
        let most = rng.choice([1, 40, 300, usize::MAX]).unwrap();
        match rng.u8(..40) {
            0 => harness.cut(),
            1..=8 if harness.session.wants_client_bytes() => {
                harness.send(bytes.split_off(..most.min(bytes.len())).unwrap())
            }
            9..=13 => _ = harness.grant(),
            14..=20 => _ = harness.carry_up(most),
            21..=29 => _ = harness.carry_down(most),
            30..=35 => _ = harness.read(most),
            36 | 37 => _ = harness.resume(),
            _ => _ = harness.server.as_mut().is_some_and(|server| server.wake()),
        }
        harness.check_memory();
    }
}

/// Sends as much of `bytes` as the session takes, while the server does nothing.
fn send(harness: &mut Harness, bytes: &mut &[u8]) {
    while !bytes.is_empty() && harness.session.wants_client_bytes() {
        harness.send(bytes.split_off(..bytes.len().min(128 * 1024)).unwrap());
        harness.check_memory();
    }
}

/// The client has closed its socket behind `bytes`. riprap learns that by reading them all, or by writing to it.
fn hang_up(harness: &mut Harness, mut bytes: &[u8]) {
    send(harness, &mut bytes);
    if !harness.session.wants_client_bytes() && !harness.session.is_over() {
        harness.now += harness.time_left().filter(|time| *time <= MOMENT).expect("no probe is due");
        harness.tell(Session::tick);
        assert!(!harness.session.to_client().is_empty(), "no probe was sent");
    }
    harness.tell(Session::client_left);
}

/// Lets the server finish, and checks that the client has left nothing behind.
fn assert_gone(harness: &mut Harness) {
    while harness.server.as_mut().is_some_and(|server| server.wake()) || harness.session.to_server().is_some() {
        harness.wait(MOMENT);
    }
    assert!(harness.session.is_over() && harness.server.is_none() && harness.waiting.is_none());
}

#[test]
fn nothing_reaches_a_server_once_the_client_has_hung_up() {
    crate::seeds::each(500, |seed| {
        let mut generator = Generator { rng: Rng::with_seed(seed), number: 1000 };
        let mut harness = Harness::surveying(if seed % 8 == 0 { Mode::Session } else { Mode::Auto });
        let script = (0..5).fold(Script::default(), |all, _| all + generator.request());
        make_moves(&mut harness, &mut &script.bytes[..], 300, &mut generator.rng);
        harness.tell(Session::client_left);
        assert!(harness.waiting.is_none(), "it is still in the queue");
        let before = (harness.ran(), harness.committed());
        assert_gone(&mut harness);
        assert_eq!((harness.ran(), harness.committed()), before);
        assert_eq!(harness.neighbour().ask(query(LOCK)), "T D C ZI", "a pin is still taken");
    });
}

#[test]
fn a_client_that_hangs_up_while_it_waits_runs_nothing() {
    crate::seeds::each(64, |seed| {
        let mut generator = Generator { rng: Rng::with_seed(seed), number: 1100 };
        let (mut harness, mut script) = (Harness::surveying(Mode::Auto), Script::default());
        let mut other = harness.neighbour();
        match seed % 4 {
            0 => harness.is_pool_full = true,
            1 => {
                harness.ask(query(LOCK));
                harness.tell(|session, now| session.set_run_state(RunState::Paused, now));
            }
            2 => {
                other.ask(query(LOCK));
                script = query(LOCK);
            }
            // The survey's answer does not come.
            _ => harness.down = 0,
        }
        let size = generator.rng.choice([0, 200_000, 3 * MIB / 2]).unwrap();
        script = script + query(&padded("INSERT INTO t VALUES (1001)", size));
        let behind = generator.rng.choice([0, 100_000, MIB]).unwrap();
        script = script + generator.request() + query(&padded("INSERT INTO t VALUES (1002)", behind));
        if generator.rng.bool() {
            harness.pool.borrow().memory.set_limit(6 * MIB);
        }
        let mut bytes = &script.bytes[..];
        send(&mut harness, &mut bytes);
        harness.wait(MOMENT);
        assert!(harness.session.client.reader.is_held() && harness.ran().iter().all(|number| *number < 1000));

        let goodbye = if generator.rng.bool() { terminate() } else { Script::default() };
        hang_up(&mut harness, &[bytes, &goodbye.bytes].concat());
        assert!(harness.waiting.is_none(), "it is still in the queue");
        (harness.is_pool_full, harness.down) = (false, usize::MAX);
        other.tell(Session::client_left);
        other.settle();
        harness.tell(|session, now| session.set_run_state(RunState::Running, now));
        assert_gone(&mut harness);
        assert!(harness.ran().iter().all(|number| *number < 1000), "{:?} ran", harness.ran());
    });
}

#[test]
fn a_client_that_stays_is_probed_only_while_it_is_not_read() {
    for (limit, answer) in [(usize::MAX, "C ZI"), (8 * MIB, "S C ZI")] {
        let mut harness = Harness::new();
        harness.pool.borrow().memory.set_limit(limit);
        harness.is_pool_full = true;
        let script = query(&padded("INSERT INTO t VALUES (1001)", 2 * MIB));
        let mut bytes = &script.bytes[..];
        send(&mut harness, &mut bytes);
        harness.wait(MOMENT);
        harness.is_pool_full = false;
        while !bytes.is_empty() || harness.waiting.is_some() {
            harness.settle();
            send(&mut harness, &mut bytes);
        }
        harness.wait(MOMENT);
        assert_eq!((summary(&harness.heard), harness.committed()), (answer.into(), vec![1001]));
    }
}

#[test]
fn a_late_terminate_still_lets_a_commit_in_flight_finish() {
    let mut harness = Harness::new();
    harness.ask(query("BEGIN; INSERT INTO t VALUES (1001)"));
    harness.up = 0;
    harness.ask(query("COMMIT"));
    for _ in 0..2 {
        harness.wait(MOMENT);
        harness.send(&terminate().bytes);
    }
    harness.tell(Session::client_left);
    harness.up = usize::MAX;
    assert_gone(&mut harness);
    assert!(harness.committed() == [1001] && harness.closes.is_empty());
}
