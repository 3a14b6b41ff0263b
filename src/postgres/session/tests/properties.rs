//! What holds whatever is sent, however it is split, and whatever goes wrong meanwhile.

use fastrand::Rng;

use super::*;
use crate::config::Mode;
use crate::postgres::session::Session;

/// Sends `bytes` in random pieces while random things happen, and then lets all be answered.
fn weather(rig: &mut Rig, mut bytes: &[u8], rng: &mut Rng) {
    let calm = rng.choice([20, 60, 400]).unwrap();
    for _ in 0..100_000 {
        let most = rng.choice([1, 7, 40, 300, usize::MAX]).unwrap();
        match rng.u32(..calm) {
            0 => rig.cut(),
            1 => rig.refuse(),
            2 => rig.tell(Session::cancel),
            3 => rig.server.iter_mut().for_each(|server| server.die("57P02")),
            4 => {
                let mut other = rig.neighbour();
                let number = 1000 * other.pool.borrow().clients;
                other.ask(query(&format!("SET app.tenant = {number}")));
                other.ask(parse("", &format!("SELECT {number}")) + sync());
            }
            5 => {
                rig.now += rig.patience().filter(|_| rng.bool()).unwrap_or(seconds(2));
                rig.tell(Session::tick);
            }
            6 => rig.database.borrow_mut().is_standby = rng.bool(),
            _ => {}
        }
        match rng.u8(..12) {
            0 | 1 if bytes.is_empty() && rng.u8(..8) == 0 => break,
            0 | 1 if rig.session.is_over() => break,
            0 | 1 if rig.session.wants_client_bytes() => rig.send(bytes.split_off(..most.min(bytes.len())).unwrap()),
            2 => _ = rig.grant(),
            3 | 4 => _ = rig.carry_up(most),
            5..=7 => _ = rig.carry_down(most),
            8 | 9 => _ = rig.read(most),
            10 => rig.end_cancel(rng.u8(..4) > 0),
            _ => _ = rig.server.as_mut().is_some_and(|server| server.wake()),
        }
    }
    calm_down(rig);
    assert!(bytes.is_empty() || rig.session.is_over(), "the client is no longer read");
    assert!(!rig.session.held || rig.session.is_over(), "a message waits for ever");
}

fn calm_down(rig: &mut Rig) {
    loop {
        rig.end_cancel(true);
        rig.settle();
        if !rig.server.as_mut().is_some_and(|server| server.wake()) {
            return;
        }
    }
}

/// Gives each seed a client, which must leave nothing held when it goes.
fn for_each_seed(test: impl Fn(&mut Rig, &mut Author)) {
    crate::seeds::each(500, |seed| {
        let mut author = Author { rng: Rng::with_seed(seed), number: 1000 };
        let mut rig = Rig::in_mode(if seed % 8 == 0 { Mode::Session } else { Mode::Auto });
        test(&mut rig, &mut author);
        rig.tell(Session::client_left);
        calm_down(&mut rig);
        assert!(rig.session.is_over() && rig.server.is_none() && rig.waiting.is_none());
        assert_eq!(rig.neighbour().ask(query("LISTEN c")), "C ZI", "a pin is still taken");
    });
}

#[test]
fn every_request_gets_one_true_answer() {
    for_each_seed(|rig, author| {
        let mut requests = Vec::new();
        for _ in 0..6 {
            let batch: Vec<_> = (0..author.rng.usize(1..5)).map(|_| author.request()).collect();
            let bytes: Vec<_> = batch.iter().flat_map(|request| request.bytes.clone()).collect();
            requests.extend(batch);
            weather(rig, &bytes, &mut author.rng);
            claims::check(rig, &requests);
        }
    });
}

#[test]
fn junk_from_a_client_harms_only_that_client() {
    for_each_seed(|rig, author| {
        for _ in 0..4 {
            let junk = (0..author.rng.usize(..8)).fold(Script::default(), |all, _| all + author.junk());
            weather(rig, &junk.bytes, &mut author.rng);
        }
        // It leaves at any moment.
        rig.send(&(author.junk() + author.junk()).bytes);
        rig.grant();
        for _ in 0..author.rng.u8(..4) {
            _ = rig.carry_up(usize::MAX) | rig.carry_down(author.rng.usize(..60)) | rig.read(usize::MAX);
        }
    });
}

#[test]
fn junk_from_a_server_leaves_no_client_waiting() {
    for_each_seed(|rig, author| {
        weather(rig, &author.request().bytes, &mut author.rng);
        rig.send(&(author.junk() + author.request() + author.request()).bytes);
        rig.grant();
        let rng = &mut author.rng;
        for _ in 0..rng.u8(..3) {
            _ = rig.carry_up(usize::MAX) | rig.carry_down(rng.usize(..60)) | rig.read(usize::MAX);
        }
        let mut junk = Vec::new();
        for _ in 0..rng.u8(1..8) {
            let tag = rng.choice(*b"123ACDdEGINnSstTZZZ?").unwrap();
            let length = if rng.u8(..20) == 0 { rng.u8(..) } else { 5 };
            junk.extend([tag, 0, 0, 0, length, rng.choice(*b"ITE\0").unwrap()]);
        }
        rig.server.iter_mut().for_each(|server| server.babble(&junk));
        outwait(rig);
        assert!(!rig.session.held || rig.session.is_over(), "a message waits for ever");
        rig.cut();
        outwait(rig);
    });
}

fn outwait(rig: &mut Rig) {
    calm_down(rig);
    while let Some(patience) = rig.patience() {
        rig.wait(patience);
        calm_down(rig);
    }
}
