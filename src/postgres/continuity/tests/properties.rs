//! Loses a commit in random histories, and compares each verdict with what the model's WAL holds.

use std::time::Instant;

use fastrand::Rng;

use super::model::{Outage, Server, Transaction};
use crate::postgres::continuity::*;

const SEEDS: u64 = 20_000;
const OUTAGES: [Outage; 4] = [Outage::Crash, Outage::BackendCrash, Outage::Restart, Outage::Promotion];

struct Case {
    inquiry: Inquiry,
    mark: Mark,
    evidence: Evidence,
    outages: Vec<Outage>,
    has_committed: bool,
    has_every_acknowledged_commit: bool,
    highest_acknowledged: u64,
}

struct History {
    rng: Rng,
    server: Server,
    level: SynchronousCommit,
    acknowledged: Vec<Transaction>,
    highest_acknowledged: u64,
}

impl History {
    /// riprap's clients take part if there is a `run`.
    fn work(&mut self, steps: usize, run: Option<&Run>) {
        for _ in 0..self.rng.usize(..=steps) {
            let blocks = self.rng.u64(1..20);
            match self.rng.u8(..16) {
                0..4 => self.transact(blocks, run),
                4..7 => self.transact(blocks, None),
                7 => _ = self.server.begin(blocks),
                8 => self.server.vacuum(blocks),
                9 => self.server.checkpoint(),
                10..12 => self.server.flush(self.rng.usize(1..4)),
                12..15 => self.server.ship(self.rng.usize(1..20)),
                _ => self.server.pass(self.rng.i64(0..80_000)),
            }
        }
    }

    fn transact(&mut self, blocks: u64, run: Option<&Run>) {
        let transaction = self.server.begin(blocks);
        let mark = (self.rng.u8(..8) > 0).then(|| self.server.mark(Some(transaction), self.level));
        self.server.commit(transaction, self.level);
        if let Some(run) = run {
            mark.inspect(|mark| run.observe(mark));
            run.acknowledged(mark.as_ref());
            self.acknowledged.push(transaction);
            self.highest_acknowledged = mark.map_or(self.highest_acknowledged, |mark| mark.insert_lsn);
        }
    }
}

fn case(seed: u64) -> Case {
    let (mut rng, runs) = (Rng::with_seed(seed), Runs::default());
    let level = if rng.bool() { SynchronousCommit::On } else { SynchronousCommit::Off };
    let outages: Vec<_> = (0..rng.u8(1..=3)).map(|_| OUTAGES[rng.usize(..OUTAGES.len())]).collect();
    let mut it = History { rng, server: Server::new(), level, acknowledged: Vec::new(), highest_acknowledged: 0 };
    if it.rng.bool() {
        let earlier = runs.backend(&it.server.log_in(level)).run;
        it.work(10, Some(&earlier));
        it.server.suffer(OUTAGES[it.rng.usize(..OUTAGES.len())]);
        it.acknowledged.retain(|transaction| it.server.has_committed(*transaction));
    }
    let backend = runs.backend(&it.server.log_in(level));
    it.work(20, Some(&backend.run));
    let lost = it.server.begin(it.rng.u64(1..4));
    let mark = it.server.mark(Some(lost), level);
    backend.run.observe(&mark);
    it.work(2, Some(&backend.run));
    if it.rng.bool() {
        it.server.commit(lost, level);
    }
    it.work(3, Some(&backend.run));
    for outage in &outages {
        it.server.suffer(*outage);
        if it.rng.bool() {
            runs.backend(&it.server.log_in(level));
        }
        it.work(12, None);
    }

    let (server, run) = (&mut it.server, backend.run.clone());
    let asked = runs.backend(&server.log_in(level)).run;
    let are_committed = |ids: Vec<u64>| ids.into_iter().all(|id| server.status(id) == Status::Committed);
    let evidence = Evidence {
        process: Process::Gone,
        status: server.status(mark.xid.unwrap()),
        keeps_commits: run.commits_to_check(&asked).is_some_and(are_committed),
        has_synchronous_standbys: false,
        run: asked,
    };
    Case {
        inquiry: Inquiry { backend, commit: Some(mark), synchronous_commit: None, since: Instant::now() },
        mark,
        evidence,
        outages,
        has_committed: server.has_committed(lost),
        has_every_acknowledged_commit: it.acknowledged.iter().all(|it| server.has_committed(*it)),
        highest_acknowledged: it.highest_acknowledged,
    }
}

/// Whether it has committed, if that is known.
fn verdict(case: &Case) -> Option<bool> {
    match judge(&case.inquiry, &case.evidence) {
        Verdict::Found(Finding::Committed) => Some(true),
        Verdict::Found(Finding::NotCommitted(_)) => Some(false),
        Verdict::Found(Finding::Unknown(_)) => None,
        other => panic!("{other:?}"),
    }
}

fn is_recovered_past(case: &Case, lsn: u64) -> bool {
    case.evidence.run.start().recovered_to.is_none_or(|end| end > lsn)
}

#[test]
fn no_verdict_is_wrong() {
    crate::seeds::each(SEEDS, |seed| {
        let case = case(seed);
        assert_ne!(verdict(&case), Some(!case.has_committed), "{:?}", case.outages);
        assert!(case.has_every_acknowledged_commit || !case.evidence.keeps_commits, "{:?}", case.outages);
    });
}

#[test]
fn one_outage_rarely_leaves_a_doubt() {
    let (mut single, mut unknown, mut kept, mut doubted) = (0, 0, 0, 0);
    for case in (0..SEEDS).map(case).filter(|case| case.outages.len() == 1) {
        single += 1;
        unknown += u32::from(verdict(&case).is_none());
        kept += u32::from(case.has_every_acknowledged_commit);
        doubted += u32::from(case.has_every_acknowledged_commit && !case.evidence.keeps_commits);
    }
    assert!(unknown * 20 < single && doubted * 10 < kept, "{unknown} of {single}, {doubted} of {kept}");
}

#[test]
fn simpler_rules_are_caught_lying() {
    fn reads_committed(case: &Case) -> bool {
        case.evidence.status == Status::Committed
    }
    type Lie = fn(&Case) -> bool;
    let planted: [(&str, Lie); 4] = [
        ("the status alone", |case| reads_committed(case) && !case.has_committed),
        ("a recovery that ended past the mark", |case| {
            let is_one_timeline = !case.outages.contains(&Outage::Promotion);
            let has_recovered = case.evidence.run.start().recovered_to > Some(case.mark.insert_lsn);
            reads_committed(case) && is_one_timeline && has_recovered && !case.has_committed
        }),
        ("a standby whose last commit is merely old", |case| {
            let (before, after) = (case.inquiry.backend.run.start(), case.evidence.run.start());
            let is_old =
                after.timeline == before.timeline + 1 && after.replayed_until.is_some_and(|at| at < case.mark.time);
            reads_committed(case) && is_old && is_recovered_past(case, case.mark.insert_lsn) && !case.has_committed
        }),
        ("a recovery that ended past each acknowledged mark", |case| {
            let has_recovered = case.evidence.run.start().recovered_to > Some(case.highest_acknowledged);
            case.outages.len() == 1 && has_recovered && !case.has_every_acknowledged_commit
        }),
    ];
    for (rule, lies) in planted {
        assert!((0..SEEDS).any(|seed| lies(&case(seed))), "{rule}");
    }
}
