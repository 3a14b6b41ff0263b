//! The client that holds most at `max_memory` is told the truth, whatever it is doing.

use fastrand::Rng;

use super::hang_ups::make_moves;
use super::*;
use crate::config::Mode;

/// A request after which the client holds about this many bytes.
fn hoard(bytes: usize) -> Script {
    parse("hoard", &padded("SELECT 1", bytes)) + sync()
}

fn used(harness: &Harness) -> usize {
    harness.pool.borrow().memory.used()
}

/// Lowers the limit to just below what is in use.
fn exceed(harness: &mut Harness) {
    harness.pool.borrow().memory.set_limit(used(harness).saturating_sub(1));
}

#[test]
fn an_idle_client_gives_its_memory_up_at_once_and_gets_the_error_at_its_next_request() {
    let mut large = Harness::new();
    let mut small = large.neighbour();
    large.ask(hoard(60_000));
    small.ask(hoard(50_000));
    exceed(&mut small);
    assert_eq!((large.hear(), small.hear()), (String::new(), String::new()));
    assert!((50_000..55_000).contains(&used(&small)));
    // A reset brings back neither its statements nor its startup parameters.
    assert_eq!(large.ask(query("DISCARD ALL") + query("SELECT 1001")), "C ZI 53200/connection");
    assert_eq!(small.ask(rerun("hoard") + sync()), "2 D C ZI");
}

#[test]
fn a_client_that_relies_on_a_lock_or_a_channel_is_told_at_once() {
    for sql in [LOCK, "LISTEN c"] {
        let mut harness = Harness::new();
        harness.ask(query(sql) + hoard(50_000));
        exceed(&mut harness);
        assert_eq!(harness.hear(), "53200/connection");
        assert!(harness.session.is_over() && used(&harness) == 0);
    }
}

#[test]
fn a_write_in_flight_gets_a_second_and_nothing_behind_it_runs() {
    for (is_answered, answer) in [(true, "C ZI 53200/connection"), (false, "08R07/unknown")] {
        let mut harness = Harness::new();
        harness.ask(hoard(50_000));
        harness.down = 0;
        harness.ask(query("INSERT INTO t VALUES (1001)") + query("DEALLOCATE ALL") + query("SELECT 1002"));
        exceed(&mut harness);
        assert_eq!(harness.hear(), "");
        harness.down = if is_answered { usize::MAX } else { 0 };
        assert_eq!(harness.hear() + &harness.wait(seconds(1)), answer);
        assert!(harness.session.is_over() && harness.ran() == [1001] && used(&harness) == 0);
    }
}

#[test]
fn a_client_that_is_ended_at_any_point_draws_no_false_conclusion() {
    crate::seeds::each(500, |seed| {
        let mut generator = Generator { rng: Rng::with_seed(seed), number: 1000 };
        let mut harness = Harness::surveying(if seed % 8 == 0 { Mode::Session } else { Mode::Auto });
        let mut requests = vec![hoard(20_000)];
        harness.ask(requests[0].clone());
        requests.extend((0..5).map(|_| generator.request()));
        requests.push(query("SELECT 1"));
        let bytes: Vec<_> = requests[1..].iter().flat_map(|request| request.bytes.clone()).collect();
        let (mut bytes, rng) = (&bytes[..], &mut generator.rng);
        make_moves(&mut harness, &mut bytes, 300, rng);
        if rng.bool() {
            exceed(&mut harness)
        } else {
            harness.pool.borrow().memory.set_limit(1)
        }
        let must_end = harness.session.client.state.login.memory.must_end();
        make_moves(&mut harness, &mut bytes, 50, rng);
        // The grace for answers begins when the session learns of the verdict.
        harness.check_memory();
        harness.wait(seconds(1));
        if must_end {
            assert!(harness.server.is_none() && harness.waiting.is_none() && used(&harness) == 0);
            if !harness.session.is_over() && !bytes.is_empty() {
                harness.ask(raw(bytes));
            }
            claims::check(&harness, &requests);
        }
    });
}
