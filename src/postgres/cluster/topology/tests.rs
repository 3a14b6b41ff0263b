//! Rounds on given time, one a second, with a primary at index 0 and standbys after it.

use std::net::SocketAddr;

use super::*;
use crate::postgres::cluster::choice::Timeline;

struct World {
    topology: Topology,
    now: Instant,
}

fn identity(index: usize, timeline: Option<u32>) -> Identity {
    let address = SocketAddr::from(([127, 0, 0, 1], 5432 + index as u16)).into();
    let timeline = timeline.map(|id| Timeline { system: [1].into(), id });
    Identity { index, address, started: Some([index as u8].into()), timeline }
}

/// Its snapshot changes with `commits`.
fn writable(index: usize, timeline: u32, lsn: u64, commits: i64) -> Sighting {
    let position = Position { system: [1].into(), lsn, snapshot: commits, ..Position::default() };
    Sighting { identity: identity(index, Some(timeline)), is_standby: false, position: Some(position) }
}

fn primary(lsn: u64, commits: i64) -> Sighting {
    writable(0, 1, lsn, commits)
}

/// It streams, and its last commit is an hour old.
fn standby(index: usize, lsn: u64, change: impl FnOnce(&mut Position)) -> Sighting {
    let (receiver, last_commit) = (Some(7), Some(Duration::from_secs(3600)));
    let mut position =
        Position { system: [1].into(), lsn, received: lsn, receiver, last_commit, ..Position::default() };
    change(&mut position);
    Sighting { identity: identity(index, None), is_standby: true, position: Some(position) }
}

fn healthy(index: usize, lsn: u64) -> Sighting {
    standby(index, lsn, |_| {})
}

fn cut_off(index: usize, lsn: u64) -> Sighting {
    standby(index, lsn, |it| it.receiver = None)
}

impl World {
    /// `max_lag` is 2 s.
    fn new(falls_back: bool) -> Self {
        let now = Instant::now() + Duration::from_secs(7200);
        Self { topology: Topology::new(Some(Duration::from_secs(2)), falls_back, Choice::default()), now }
    }

    /// Runs `count` rounds, and gives the indexes of the targets.
    fn rounds(&mut self, count: u64, seen: impl Fn(u64) -> Vec<Sighting>, misses: &[(usize, Cause)]) -> Vec<usize> {
        for round in 0..count {
            self.now += Duration::from_secs(1);
            let miss = |&(index, cause): &(usize, Cause)| Miss { place: (index, identity(index, None).address), cause };
            let misses = misses.iter().map(miss).collect();
            self.topology.update(&Round { began: self.now, ended: self.now, sightings: seen(round), misses });
        }
        self.topology.targets(self.now).iter().map(|target| target.index).collect()
    }
}

#[test]
fn an_idle_primary_makes_no_standby_late_nor_does_wal_without_commits() {
    let mut world = World::new(false);
    assert_eq!(world.rounds(1, |_| vec![primary(100, 1), healthy(1, 100)], &[]), [1]);
    assert_eq!(world.rounds(100, |_| vec![primary(100, 1), healthy(1, 100)], &[]), [1]);
    assert_eq!(world.rounds(100, |round| vec![primary(101 + round, 1), healthy(1, 100)], &[]), [1]);
}

#[test]
fn a_standby_is_left_out_once_it_has_lacked_a_commit_for_max_lag_and_comes_back() {
    let mut world = World::new(true);
    world.rounds(5, |_| vec![primary(100, 1), healthy(1, 100), healthy(2, 100)], &[]);
    let behind = |_| vec![primary(200, 2), healthy(1, 100), healthy(2, 200)];
    assert_eq!(world.rounds(2, behind, &[]), [1, 2]);
    assert_eq!(world.rounds(1, behind, &[]), [2]);
    assert_eq!(world.rounds(1, |_| vec![primary(200, 2), healthy(1, 100)], &[(2, Cause::Stopped)]), [0]);
    assert_eq!(world.rounds(1, |_| vec![primary(200, 2), healthy(1, 200)], &[(2, Cause::Stopped)]), [1]);
    assert!(!world.topology.allows(&identity(0, Some(1)), false, world.now));
}

#[test]
fn a_steady_delay_under_load_counts_as_it_is() {
    for (delay, targets) in [(1, vec![1]), (5, vec![])] {
        let seen = |round: u64| vec![primary(101 + round, round as i64), healthy(1, 101 + round - delay)];
        assert_eq!(World::new(false).rounds(30, seen, &[]), targets);
    }
}

#[test]
fn at_the_first_round_the_last_commit_tells_how_late_a_standby_is() {
    let recent = standby(2, 90, |it| it.last_commit = Some(Duration::from_millis(5)));
    let round = std::cell::Cell::new(vec![primary(100, 1), healthy(1, 90), recent]);
    assert_eq!(World::new(false).rounds(1, |_| round.take(), &[]), [2]);
}

#[test]
fn an_asynchronous_commit_counts_although_it_is_flushed_after_it_shows() {
    let mut world = World::new(false);
    world.rounds(5, |_| vec![primary(100, 1), healthy(1, 100)], &[]);
    world.rounds(1, |_| vec![primary(100, 2), healthy(1, 100)], &[]);
    assert_eq!(world.rounds(5, |_| vec![primary(150, 2), healthy(1, 100)], &[]), [0; 0]);
}

#[test]
fn wal_that_ends_inside_a_record_makes_no_standby_late() {
    let seen = |_| vec![primary(16384, 1), standby(1, 16000, |it| it.received = 16384), healthy(2, 16000)];
    assert_eq!(World::new(false).rounds(10, seen, &[]), [1]);
}

#[test]
fn a_paused_standby_does_not_look_fresh() {
    let mut world = World::new(false);
    world.rounds(1, |_| vec![primary(100, 1), healthy(1, 100)], &[]);
    assert_eq!(world.rounds(3, |_| vec![primary(100, 1), standby(1, 100, |it| it.is_paused = true)], &[]), [0; 0]);
}

#[test]
fn without_the_primary_only_streaming_shows_that_a_standby_is_fresh() {
    assert_eq!(World::new(false).rounds(10, |_| vec![healthy(1, 100), cut_off(2, 90)], &[]), [1]);
    assert_eq!(World::new(false).rounds(1, |_| vec![cut_off(1, 100)], &[]), [0; 0]);
    let turned_away = |round| vec![standby(1, 100, |it| it.receiver = Some(round as i32))];
    assert_eq!(World::new(false).rounds(10, turned_away, &[]), [0; 0]);
    let stuck = |round| vec![standby(1, 100, |it| it.received = 101 + round)];
    assert_eq!(World::new(false).rounds(10, stuck, &[]), [0; 0]);
}

#[test]
fn standbys_outlast_a_primary_that_has_stopped_but_not_one_that_may_be_writing_elsewhere() {
    for (cause, targets) in [(Cause::Stopped, vec![1]), (Cause::Unreachable, vec![])] {
        let mut world = World::new(false);
        world.rounds(3, |_| vec![primary(100, 1), healthy(1, 100), healthy(2, 100)], &[]);
        assert_eq!(world.rounds(20, |_| vec![cut_off(1, 120), cut_off(2, 100)], &[(0, cause)]), targets);
    }
}

#[test]
fn after_a_promotion_a_standby_of_the_old_primary_lasts_until_the_new_one_commits() {
    let mut world = World::new(true);
    world.rounds(3, |_| vec![primary(100, 0), healthy(1, 100), healthy(2, 100)], &[]);
    assert_eq!(world.rounds(9, |_| vec![primary(500, 5), writable(1, 2, 150, 0), healthy(2, 500)], &[]), [2]);
    assert!(!world.topology.allows(&identity(1, None), true, world.now));
    assert!(world.topology.is_deposed(&identity(0, Some(1))));
    assert_eq!(world.rounds(3, |_| vec![primary(500, 5), writable(1, 2, 200, 1), healthy(2, 500)], &[]), [1]);
    assert_eq!(world.rounds(1, |_| vec![primary(500, 5)], &[(1, Cause::Stopped), (2, Cause::Stopped)]), [0; 0]);
}

#[test]
fn a_promoted_standby_gets_no_reads_while_it_lacks_the_commits_of_a_primary_that_runs_on() {
    let split = |round| vec![primary(200 + round, 2 + round as i64), writable(1, 2, 900, 1)];
    let after_split = || {
        let mut world = World::new(true);
        world.rounds(3, |_| vec![primary(100, 1), healthy(1, 100)], &[]);
        assert_eq!(world.rounds(2, split, &[]), [1]);
        assert_eq!(world.rounds(1, split, &[]), [0; 0]);
        assert_eq!(world.rounds(3, |_| vec![writable(1, 2, 900, 1)], &[]), [0; 0], "one slow answer changes nothing");
        world
    };
    assert_eq!(after_split().rounds(1, |_| vec![primary(300, 9), writable(1, 2, 950, 20)], &[]), [1]);
    assert_eq!(after_split().rounds(1, |_| vec![writable(1, 2, 900, 1)], &[(0, Cause::Stopped)]), [1]);
}

#[test]
fn standbys_are_measured_against_a_former_primary_that_has_all_the_commits() {
    let mut world = World::new(false);
    world.rounds(3, |_| vec![primary(100, 1), healthy(1, 100), healthy(2, 100), healthy(3, 100)], &[]);
    let split = |round| {
        let lsn = 200 + round;
        vec![primary(lsn, lsn as i64), writable(1, 2, 150, 1), healthy(2, lsn), healthy(3, 200)]
    };
    assert_eq!(world.rounds(10, split, &[]), [2]);
}

#[test]
fn commits_on_a_former_primary_do_not_count_against_one_that_has_long_replaced_it() {
    let seen = |round| vec![primary(100 + round, round as i64), writable(1, 2, 900, 50)];
    assert_eq!(World::new(true).rounds(10, seen, &[]), [1]);
}

#[test]
fn a_silent_standby_a_strange_one_and_one_that_cannot_be_checked_are_left_out() {
    let mut world = World::new(false);
    let all = |_| vec![primary(100, 1), healthy(1, 100), healthy(2, 100), standby(3, 100, |it| it.system = [2].into())];
    assert_eq!(world.rounds(1, all, &[]), [1, 2]);
    assert_eq!(world.rounds(5, |_| vec![primary(100, 1)], &[(2, Cause::Refused)]), [1, 2]);
    assert_eq!(world.rounds(1, |_| vec![primary(100, 1)], &[(2, Cause::Refused)]), [2]);
    assert_eq!(world.rounds(2, |_| vec![primary(100, 1)], &[(2, Cause::Refused)]), [0; 0]);
}
