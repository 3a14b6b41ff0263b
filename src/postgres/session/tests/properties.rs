//! What holds whatever is sent, however it is split, and whatever goes wrong meanwhile.

use fastrand::Rng;

use super::*;
use crate::config::Mode;
use crate::postgres::continuity::tests::model::Outage;
use crate::postgres::session::Session;

/// Sends `bytes` in random pieces while random things happen, and then lets all be answered.
fn run_with_faults(harness: &mut Harness, mut bytes: &[u8], rng: &mut Rng) {
    let calm = rng.choice([20, 60, 400]).unwrap();
    for _ in 0..100_000 {
        let most = rng.choice([1, 7, 40, 300, usize::MAX]).unwrap();
        match rng.u32(..calm) {
            0 => harness.cut(),
            1 => harness.refuse(),
            2 => harness.tell(Session::cancel),
            3 => harness.server.iter_mut().for_each(|server| server.die("57P02")),
            4 => {
                let mut other = harness.neighbour();
                let number = 1000 * other.pool.borrow().clients;
                other.ask(query(&format!("SET app.tenant = {number}")));
                other.ask(parse("", &format!("SELECT {number}")) + sync());
                other.ask(query(&format!("SELECT hide({number}); INSERT INTO numbered VALUES ({number})")));
                other.wait(seconds(1));
            }
            5 => {
                harness.now += harness.time_left().filter(|_| rng.bool()).unwrap_or(seconds(2));
                harness.tell(Session::tick);
            }
            6 => harness.database.borrow_mut().is_standby = rng.bool(),
            7 => harness.database.borrow_mut().has_late_function = true,
            9 => suffer(harness, rng),
            10 => harness.database.borrow_mut().storage.stranger(rng.bool()),
            // The server hangs, and its host keeps the sockets open.
            11 if rng.u8(..4) == 0 && harness.server.is_some() => {
                let closes = harness.closes.len();
                harness.down = 0;
                while let Some(time_left) = harness.time_left().filter(|_| harness.closes.len() == closes) {
                    harness.carry_up(usize::MAX);
                    harness.now += time_left;
                    harness.tell(Session::tick);
                }
                harness.down = usize::MAX;
            }
            8 if rng.u8(..4) == 0 => harness.pool.borrow().feed.disconnected("it was cut"),
            _ => {}
        }
        match rng.u8(..13) {
            0 | 1 if bytes.is_empty() && rng.u8(..8) == 0 => break,
            0 | 1 if harness.session.is_over() => break,
            0 | 1 if harness.session.wants_client_bytes() => {
                harness.send(bytes.split_off(..most.min(bytes.len())).unwrap())
            }
            2 => _ = harness.grant() || harness.look_up(),
            3 | 4 => _ = harness.carry_up(most),
            5..=7 => _ = harness.carry_down(most),
            8 | 9 => _ = harness.read(most),
            11 => _ = harness.resume(),
            10 => harness.end_cancel(rng.u8(..4) > 0),
            _ => _ = harness.server.as_mut().is_some_and(|server| server.wake()),
        }
    }
    finish(harness);
    assert!(bytes.is_empty() || harness.session.is_over(), "the client is no longer read");
    assert!(!harness.session.client.reader.is_held() || harness.session.is_over(), "a message waits for ever");
}

/// An outage that may lose the end of the WAL, after which strangers take the ids that it had.
pub fn suffer(harness: &mut Harness, rng: &mut Rng) {
    harness.database.borrow_mut().storage.wal.ship(rng.choice([0, 1, 3, usize::MAX, usize::MAX]).unwrap());
    harness.suffer(rng.choice([Outage::Crash, Outage::BackendCrash, Outage::Restart, Outage::Promotion]).unwrap());
    for _ in 0..rng.u8(..4) {
        harness.database.borrow_mut().storage.stranger(false);
    }
    if rng.bool() {
        harness.carry_down(usize::MAX);
    }
    harness.cut();
}

fn finish(harness: &mut Harness) {
    loop {
        harness.end_cancel(true);
        harness.settle();
        if !harness.server.as_mut().is_some_and(|server| server.wake()) {
            return;
        }
    }
}

/// Gives each seed a client, which must leave nothing held when it goes.
fn for_each_seed(test: impl Fn(&mut Harness, &mut Generator)) {
    crate::seeds::each(500, |seed| {
        let mut generator = Generator { rng: Rng::with_seed(seed), number: 1000 };
        let mut harness = Harness::surveying(if seed % 8 == 0 { Mode::Session } else { Mode::Auto });
        if seed % 5 > 0 {
            harness = harness.with_evidence();
        }
        test(&mut harness, &mut generator);
        harness.tell(Session::client_left);
        finish(&mut harness);
        assert!(harness.session.is_over() && harness.server.is_none() && harness.waiting.is_none());
        assert_eq!(harness.neighbour().ask(query(LOCK)), "T D C ZI", "a pin is still taken");
    });
}

#[test]
fn every_request_gets_one_true_answer() {
    for_each_seed(|harness, generator| {
        let mut requests = Vec::new();
        for _ in 0..6 {
            let batch: Vec<_> = (0..generator.rng.usize(1..5)).map(|_| generator.request()).collect();
            let bytes: Vec<_> = batch.iter().flat_map(|request| request.bytes.clone()).collect();
            requests.extend(batch);
            run_with_faults(harness, &bytes, &mut generator.rng);
            claims::check(harness, &requests);
        }
    });
}

#[test]
fn junk_from_a_client_harms_only_that_client() {
    for_each_seed(|harness, generator| {
        for _ in 0..4 {
            let junk = (0..generator.rng.usize(..8)).fold(Script::default(), |all, _| all + generator.junk());
            run_with_faults(harness, &junk.bytes, &mut generator.rng);
        }
        // It leaves at any moment.
        harness.send(&(generator.junk() + generator.junk()).bytes);
        harness.grant();
        for _ in 0..generator.rng.u8(..4) {
            _ = harness.carry_up(usize::MAX) | harness.carry_down(generator.rng.usize(..60)) | harness.read(usize::MAX);
        }
    });
}

#[test]
fn junk_from_a_server_leaves_no_client_waiting() {
    for_each_seed(|harness, generator| {
        run_with_faults(harness, &generator.request().bytes, &mut generator.rng);
        harness.send(&(generator.junk() + generator.request() + generator.request()).bytes);
        harness.grant();
        let rng = &mut generator.rng;
        for _ in 0..rng.u8(..3) {
            _ = harness.carry_up(usize::MAX) | harness.carry_down(rng.usize(..60)) | harness.read(usize::MAX);
        }
        let mut junk = Vec::new();
        for _ in 0..rng.u8(1..8) {
            let tag = rng.choice(*b"123ACDdEGINnSstTZZZ?").unwrap();
            let length = if rng.u8(..20) == 0 { rng.u8(..) } else { 5 };
            junk.extend([tag, 0, 0, 0, length, rng.choice(*b"ITE\0").unwrap()]);
        }
        harness.server.iter_mut().for_each(|server| server.send_garbage(&junk));
        wait_out_deadlines(harness);
        let is_waiting = harness.session.client.reader.is_held() && !harness.session.is_over();
        assert!(!is_waiting, "a message waits for ever after {junk:?}: {}", summary(&harness.heard));
        harness.cut();
        wait_out_deadlines(harness);
    });
}

fn wait_out_deadlines(harness: &mut Harness) {
    finish(harness);
    while let Some(time_left) = harness.time_left() {
        harness.wait(time_left);
        finish(harness);
    }
}
