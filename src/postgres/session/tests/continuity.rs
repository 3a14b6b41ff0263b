//! A client with no retry code, whose server is lost under its transactions.

use std::panic::catch_unwind;

use fastrand::Rng;

use super::harness::QUERY_TIMEOUT;
use super::*;
use crate::config::Mode;
use crate::postgres::continuity::tests::model::Outage;
use crate::postgres::continuity::{Evidence, Finding, Hindrance, Inquiry, Outcome, Status, Verdict, judge};
use crate::postgres::session::Session;

const INSERT: &str = "INSERT INTO t VALUES (1001)";

fn harness() -> Harness {
    Harness::surveying(crate::config::Mode::Auto).with_evidence()
}

/// The transactions that drivers send, each request after the answer to the one before.
fn shapes(number: u32) -> Vec<Vec<Script>> {
    let [first, second] = [number, number + 1].map(|number| format!("INSERT INTO t VALUES ({number})"));
    let (read, name) = (format!("SELECT {}, total FROM t", number + 2), format!("s{number}"));
    let synced = |sql: &str| run(sql) + sync();
    let [order, line] = [number, number + 1].map(|n| format!("INSERT INTO numbered (n) VALUES ({n}) RETURNING n, id"));
    vec![
        vec![query(&order)],
        vec![query("BEGIN"), query(&order), query(&read), query(&line), query("COMMIT")],
        vec![query(&format!("BEGIN; {order}; {line}")), query("COMMIT")],
        vec![run("BEGIN") + parse(&name, &order) + bind(&name) + execute(&order) + synced(&line), synced("COMMIT")],
        vec![query(&first)],
        vec![query(&format!("{first}; {second}"))],
        vec![synced(&first)],
        vec![run(&read) + run(&first) + run(&second) + sync()],
        vec![run(&first) + flush(), sync()],
        vec![parse(&name, &first) + describe(&name) + bind(&name) + execute(&first) + sync()],
        vec![query(&format!("SELECT f({number})"))],
        vec![query("BEGIN"), query(&read), query(&first), query(&second), query("COMMIT")],
        vec![query("BEGIN"), query(&read), query("COMMIT")],
        vec![query(&format!("SELECT set_tenant({number})")), query(&first)],
        vec![synced(&format!("SELECT set_tenant({number})")), synced(&first)],
        vec![query(&format!("BEGIN; {first}")), query(&read), query("COMMIT")],
        vec![run("BEGIN") + synced(&first), synced(&read), synced(&second), synced("COMMIT")],
        vec![run("BEGIN") + run(&first) + run(&second) + synced("COMMIT")],
        vec![
            query("BEGIN"),
            parse(&name, &first) + bind(&name) + execute(&first) + sync(),
            close(&name) + parse(&name, &second) + sync(),
            bind(&name) + execute(&second) + sync(),
            close(&name) + sync(),
            query("COMMIT"),
        ],
        vec![query("BEGIN"), query(&format!("SET app.tenant = {number}")), query(&first), query("COMMIT")],
        vec![query(&format!("COPY t FROM STDIN -- {number}")), copy_data(&number.to_string()) + copy_done()],
    ]
}

/// Moves a few bytes, or takes one step of a recovery, and says whether there was anything to do.
fn step(harness: &mut Harness, most: usize) -> bool {
    harness.look_up()
        || harness.grant()
        || harness.carry_up(most)
        || harness.carry_down(most)
        || harness.read(usize::MAX)
        || harness.resume()
}

/// Runs `requests`, with `fault` after so many `steps`. Says whether there were that many.
fn run_with_fault(harness: &mut Harness, requests: &[Script], mut steps: usize, fault: fn(&mut Harness)) -> bool {
    let mut fault = Some(fault);
    for request in requests {
        harness.send(&request.bytes);
        loop {
            if let Some(fault) = fault.take_if(|_| steps == 0) {
                fault(harness);
            }
            if !step(harness, 6) {
                break;
            }
            steps = steps.saturating_sub(1);
        }
    }
    fault.is_none()
}

#[test]
fn a_client_cannot_tell_that_its_server_was_lost_at_any_byte() {
    let faults: [fn(&mut Harness); 3] = [
        Harness::cut,
        |harness| {
            harness.suffer(Outage::Restart);
            harness.cut();
        },
        |harness| {
            harness.suffer(Outage::Crash);
            harness.database.borrow_mut().storage.stranger(false);
            harness.cut();
        },
    ];
    let warm = || {
        let mut harness = harness();
        harness.ask(query("SELECT 1000"));
        // On a server that has been idle since its checkpoint, the evidence can fall short.
        harness.database.borrow_mut().storage.wal.vacuum(100);
        harness.database.borrow_mut().storage.stranger(false);
        harness
    };
    for (shape, requests) in shapes(1001).iter().enumerate() {
        let mut direct = warm();
        run_with_fault(&mut direct, requests, usize::MAX, Harness::cut);
        let (expected, mut outcomes) = (direct.hear(), Vec::new());
        for (kind, fault) in faults.into_iter().enumerate() {
            for steps in 0.. {
                let mut harness = warm();
                if !run_with_fault(&mut harness, requests, steps, fault) {
                    break;
                }
                let case = format!("shape {shape}, fault {kind} after {steps} steps: {:?}", harness.outcomes);
                assert_eq!((harness.hear(), harness.committed()), (expected.clone(), direct.committed()), "{case}");
                assert!(harness.session.client.state.settings == direct.session.client.state.settings, "{case}");
                outcomes.append(&mut harness.outcomes);
            }
        }
        assert!(outcomes.contains(&Outcome::Replayed) && outcomes.contains(&Outcome::Committed), "shape {shape}");
    }
}

/// Outages come at any time, even during a look-up or a replay, and strangers take ids and change what was read.
fn simulate(seed: u64, judge: fn(&Inquiry, &Evidence) -> Verdict) -> Vec<Outcome> {
    let (mut harness, mut rng, mut sent) = (harness(), Rng::with_seed(seed), Vec::new());
    harness.pool.borrow_mut().judge = Some(judge);
    let calm = rng.choice([15, 40, 120]).unwrap();
    harness.database.borrow_mut().allows_duplicate_ids = rng.bool();
    for number in (1001..1060).step_by(3) {
        let mut request = Script::default();
        for part in rng.choice(shapes(number)).unwrap() {
            harness.send(&part.bytes);
            while step(&mut harness, rng.choice([9, 60, usize::MAX]).unwrap()) {
                match rng.u32(..calm) {
                    0 => harness.cut(),
                    1 => {
                        properties::suffer(&mut harness, &mut rng);
                        (0..rng.u8(..3)).for_each(|_| harness.database.borrow_mut().storage.stranger_takes_id());
                    }
                    2 => harness.database.borrow_mut().storage.stranger(rng.u8(..4) == 0),
                    3 => harness.database.borrow_mut().storage.stranger_takes_id(),
                    _ => {}
                }
            }
            request = request + part;
            if !(request.bytes.ends_with(&flush().bytes)
                || request.bytes.starts_with(b"Q")
                    && request.statements[0].starts_with("COPY")
                    && !request.bytes.ends_with(&copy_done().bytes))
            {
                sent.push(std::mem::take(&mut request));
            }
        }
    }
    claims::check(&harness, &sent);
    harness.outcomes
}

#[test]
fn no_write_is_lost_or_doubled_and_no_value_changes() {
    let outcomes = std::cell::RefCell::new(Vec::new());
    crate::seeds::each(100, |seed| outcomes.borrow_mut().extend(simulate(seed, judge)));
    let (lost, unknown) = (Outcome::Lost, Outcome::Unknown);
    let all = [Outcome::Committed, Outcome::Replayed, unknown(Hindrance::NoEvidence), lost(Hindrance::Diverged)];
    let is_quick_set = std::env::var("SEEDS").is_err();
    for outcome in
        all.into_iter().chain([Hindrance::CommitsGone, Hindrance::GeneratedValue].map(lost)).filter(|_| is_quick_set)
    {
        assert!(outcomes.borrow().contains(&outcome), "{outcome:?} never happened");
    }
}

#[test]
fn the_simulation_catches_planted_bugs() {
    let trusts_the_status = |inquiry: &Inquiry, evidence: &Evidence| match evidence.status {
        Status::Committed => Verdict::Found(Finding::Committed),
        _ => judge(inquiry, evidence),
    };
    let replays_every_commit =
        |inquiry: &Inquiry, evidence: &Evidence| judge(&Inquiry { commit: None, ..inquiry.clone() }, evidence);
    let trusts_sequences = |inquiry: &Inquiry, evidence: &Evidence| {
        let mut verdict = judge(inquiry, evidence);
        if let Verdict::Found(Finding::NotCommitted(found)) = &mut verdict {
            found.may_have_lost_wal = false;
        }
        verdict
    };
    for bug in [trusts_the_status, replays_every_commit, trusts_sequences] {
        assert!((0..300).any(|seed| catch_unwind(|| simulate(seed, bug)).is_err()));
    }
}

#[test]
fn a_block_takes_no_extra_round_trip_and_a_lone_write_takes_one() {
    let round_trips = |harness: &mut Harness, script: Script| {
        harness.send(&script.bytes);
        harness.read(usize::MAX);
        harness.grant();
        std::iter::from_fn(|| {
            harness.carry_up(usize::MAX).then(|| harness.carry_down(usize::MAX) | harness.read(usize::MAX))
        })
        .count()
    };
    let mut harness = harness();
    harness.ask(query("SELECT 1000"));
    for wrap in [query, |sql: &str| run(sql) + sync()] {
        let counts = ["SELECT 1002", INSERT, "BEGIN", INSERT, "SELECT 1002", INSERT, "COMMIT"];
        assert_eq!(counts.map(|sql| round_trips(&mut harness, wrap(sql))), [1, 2, 0, 1, 1, 1, 1]);
    }
}

fn lose_block(statements: &[&str], fault: impl FnOnce(&mut Harness)) -> (String, Vec<Outcome>) {
    let mut harness = harness();
    statements.iter().for_each(|sql| _ = harness.ask(query(sql)));
    fault(&mut harness);
    (harness.hear() + &harness.ask(query("COMMIT")), harness.outcomes)
}

#[test]
fn what_a_replay_could_not_repeat_is_reported_with_its_reason() {
    let lost = |hindrance| ("40001/transaction ZI".to_owned(), vec![Outcome::Lost(hindrance)]);
    let changed = |harness: &mut Harness| {
        harness.database.borrow_mut().storage.stranger(true);
        harness.cut();
    };
    assert_eq!(lose_block(&["BEGIN", "SELECT 1002, total FROM t", INSERT], changed), lost(Hindrance::Diverged));
    let isolated = ["BEGIN ISOLATION LEVEL REPEATABLE READ", INSERT];
    assert_eq!(lose_block(&isolated, Harness::cut), lost(Hindrance::Snapshot));
    let locked = ["BEGIN", "SELECT pg_advisory_xact_lock(1)", INSERT];
    assert_eq!(lose_block(&locked, Harness::cut), lost(Hindrance::Lock));
    assert_eq!(lose_block(&["BEGIN", INSERT], |it| it.server().die("57P01")), lost(Hindrance::Terminated));
    assert_eq!(lose_block(&["BEGIN", INSERT], |it| it.server().die("25P03")), lost(Hindrance::TimedOut));
    let large = padded(INSERT, 600_000);
    assert_eq!(lose_block(&["BEGIN", &large, &large], Harness::cut), lost(Hindrance::TooLarge));
    let lagging = |harness: &mut Harness| {
        harness.suffer(Outage::Promotion);
        harness.cut();
    };
    assert_eq!(lose_block(&["INSERT INTO t VALUES (1002)", "BEGIN", INSERT], lagging), lost(Hindrance::CommitsGone));
    let refused = |harness: &mut Harness| {
        harness.cut();
        harness.look_up();
        harness.refuse();
    };
    assert_eq!(lose_block(&["BEGIN", INSERT], refused), lost(Hindrance::NoServer));
}

#[test]
fn a_statement_that_was_cancelled_or_crashed_the_server_is_not_run_again() {
    let cancelled: fn(&mut Harness) = |harness| harness.tell(Session::cancel);
    let crashed: fn(&mut Harness) = |harness| harness.suffer(Outage::BackendCrash);
    for (fault, hindrance) in [(cancelled, Hindrance::Cancelled), (crashed, Hindrance::Crashes)] {
        let mut harness = harness();
        harness.ask(query("BEGIN") + query("SELECT pg_sleep(1001)"));
        fault(&mut harness);
        harness.cut();
        assert_eq!((harness.hear(), harness.ran()), ("40001/transaction ZE".into(), vec![1001]));
        assert_eq!(harness.outcomes, [Outcome::Lost(hindrance)]);
    }
}

#[test]
fn a_rollback_does_not_wait_for_a_replay() {
    let mut harness = harness();
    harness.ask(query("BEGIN") + query(INSERT));
    harness.is_pool_full = true;
    harness.cut();
    assert_eq!(harness.ask(query("ROLLBACK")), "C ZI");
    assert!(harness.waiting.is_none());
}

#[test]
fn a_commit_whose_server_stays_silent_is_looked_up_and_never_cancelled() {
    let mut harness = harness();
    harness.ask(query("BEGIN") + query(INSERT));
    harness.down = 0;
    assert_eq!(harness.ask(query("COMMIT")), "");
    assert_eq!(harness.wait(seconds(QUERY_TIMEOUT + 5)), "C ZI");
    assert!(harness.committed() == [1001] && !harness.is_cancelling);
}

#[test]
fn a_pinned_client_has_time_to_hear_of_its_commit_before_it_is_closed() {
    let mut harness = harness();
    harness.ask(query(LOCK) + query("BEGIN") + query(INSERT));
    harness.down = 0;
    harness.ask(query("COMMIT"));
    harness.cut();
    assert_eq!(harness.hear(), "C ZI");
    assert_eq!(harness.wait(seconds(1)), "08006/connection");
    assert!(harness.session.is_over() && harness.time_left().is_none());
}

#[test]
fn new_work_waits_for_replays_but_not_for_ever() {
    let mut harness = harness();
    harness.ask(query("BEGIN") + query(INSERT));
    harness.suffer(Outage::Crash);
    harness.cut();
    let mut other = harness.neighbour();
    assert_eq!(other.ask(query("INSERT INTO t VALUES (2001)")), "");
    assert!(other.server.is_none());
    harness.settle();
    assert_eq!((other.hear(), harness.ran()), ("C ZI".into(), vec![1001, 1001, 2001]));

    harness.suffer(Outage::Crash);
    harness.cut();
    assert_eq!(other.ask(query("SELECT 2002")), "");
    assert_eq!(other.wait(seconds(2)), "T D C ZI");
}

#[test]
fn a_message_that_riprap_refused_is_not_run_by_a_replay() {
    let mut harness = Harness::surveying(Mode::Auto).with_evidence();
    for request in [query("BEGIN"), query("INSERT INTO t VALUES (1001)")] {
        harness.ask(request);
    }
    // The cancel finds this query held behind the one before, so no server sees it.
    harness.send(&query("DEALLOCATE ALL").bytes);
    harness.send(&query("DEALLOCATE ALL; COMMIT; INSERT INTO t VALUES (1002)").bytes);
    harness.tell(Session::cancel);
    harness.end_cancel(true);
    assert_eq!(harness.hear(), "C ZT 57014 ZE");
    harness.cut();
    assert_eq!(harness.ask(query("SELECT 1")), "40001/transaction ZE");
    assert!(harness.committed().is_empty(), "{:?}", harness.committed());
}

#[test]
fn replies_that_come_with_the_end_of_a_replay_and_of_its_server_are_given_once() {
    let mut harness = Harness::new().with_evidence();
    harness.ask(query("BEGIN") + query("SELECT 1001"));
    harness.send(&query("SELECT 1002").bytes);
    harness.carry_up(usize::MAX);
    let all_but_ready = harness.server().wire.len() - 6;
    harness.carry_down(all_but_ready);
    harness.read(usize::MAX);
    harness.cut();
    while harness.ran() != [1001, 1002, 1001, 1002] {
        assert!(harness.look_up() | harness.grant() | harness.carry_down(usize::MAX) | harness.carry_up(usize::MAX));
    }
    harness.suffer(Outage::Restart);
    harness.server().die("57P01");
    assert_eq!(harness.hear(), "T D C ZT");
}
