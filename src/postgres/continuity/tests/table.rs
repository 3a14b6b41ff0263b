//! Each kind of evidence, and what it means.

use std::sync::Arc;
use std::time::Instant;

use crate::postgres::continuity::Process::{Gone, Replicating, Running};
use crate::postgres::continuity::Status::{Aborted, Committed, Forgotten, Unfinished};
use crate::postgres::continuity::SynchronousCommit::{Local, Off, On};
use crate::postgres::continuity::*;

const SECOND: i64 = 1_000_000;
const FIRST: Start = Start {
    system: 1,
    timeline: 1,
    started: 0,
    recovered_to: None,
    recovered_blocks: 0,
    is_promoted: false,
    replayed_until: None,
    stats_reset: Some(0),
    flush_lsn: 100,
};
const MARK: Mark = Mark { xid: Some(7), insert_lsn: 1000, flush_lsn: 900, time: SECOND, synchronous_commit: On };
const RESTARTED: Start = Start { started: 2 * SECOND, flush_lsn: 5000, ..FIRST };

fn crashed(recovered_to: u64, recovered_blocks: u64) -> Start {
    let stats_reset = Some(2 * SECOND);
    Start { recovered_to: Some(recovered_to), recovered_blocks, stats_reset, flush_lsn: recovered_to, ..RESTARTED }
}

fn promoted(recovered_to: u64, replayed_until: i64) -> Start {
    Start {
        timeline: 2,
        started: -1,
        is_promoted: true,
        replayed_until: Some(replayed_until),
        ..crashed(recovered_to, 0)
    }
}

fn inquiry(commit: Option<Mark>) -> Inquiry {
    let backend = Backend { run: Arc::new(Run::new(FIRST)), ..Backend::default() };
    backend.run.observe(&MARK);
    Inquiry { backend, commit, synchronous_commit: None, since: Instant::now() }
}

fn evidence(asked: Start, status: Status, process: Process) -> Evidence {
    Evidence { run: Arc::new(Run::new(asked)), process, status, keeps_commits: true, has_synchronous_standbys: false }
}

fn meaning(inquiry: &Inquiry, evidence: &Evidence) -> String {
    match judge(inquiry, evidence) {
        Verdict::Found(Finding::Committed) => "committed".into(),
        Verdict::Found(Finding::NotCommitted(_)) => "not committed".into(),
        Verdict::Found(Finding::Unknown(why)) => why.name().into(),
        Verdict::Wait(why) => format!("wait: {}", why.name()),
        Verdict::Replicate(level) => format!("replicate: {}", level.name()),
    }
}

#[test]
fn in_the_same_run_the_status_is_true_once_the_backend_is_done() {
    for (commit, status, process, expected) in [
        (Some(MARK), Committed, Gone, "committed"),
        (Some(MARK), Committed, Running, "committed"),
        (Some(MARK), Aborted, Gone, "not committed"),
        (Some(MARK), Aborted, Running, "wait: still_running"),
        (Some(MARK), Unfinished, Running, "wait: still_running"),
        (Some(MARK), Unfinished, Replicating, "wait: not_replicated"),
        (Some(MARK), Unfinished, Gone, "no_evidence"),
        (Some(MARK), Forgotten, Gone, "no_evidence"),
        (None, Forgotten, Gone, "not committed"),
        (None, Forgotten, Running, "wait: still_running"),
        (None, Forgotten, Replicating, "not_replicated"),
    ] {
        assert_eq!(meaning(&inquiry(commit), &evidence(FIRST, status, process)), expected, "{status:?} {process:?}");
    }
}

#[test]
fn in_another_run_a_commit_is_ours_only_if_our_wal_survived() {
    for (case, asked, status, expected) in [
        ("aborted", crashed(2000, 0), Aborted, "not committed"),
        ("a stranger's in progress", crashed(900, 0), Unfinished, "not committed"),
        ("a clean restart", RESTARTED, Committed, "committed"),
        ("a crash, then a clean restart", Start { stats_reset: Some(1), ..RESTARTED }, Committed, "no_evidence"),
        ("an older cold backup", Start { flush_lsn: 950, ..RESTARTED }, Committed, "no_evidence"),
        ("recovered to the mark", crashed(1000, 99), Committed, "not committed"),
        ("one recovery, past the mark", crashed(1059, 20), Committed, "committed"),
        ("perhaps a second recovery", crashed(1060, 20), Committed, "no_evidence"),
        ("the crash of a backend", Start { started: 0, ..crashed(1059, 20) }, Committed, "committed"),
        ("a lagging standby", promoted(1000, 0), Committed, "not committed"),
        ("a standby that kept up", promoted(1100, SECOND + 50_000), Committed, "committed"),
        ("a standby with a later commit", promoted(1100, SECOND + 50_001), Committed, "no_evidence"),
        ("a standby with no commit since the mark", promoted(1100, SECOND - 1), Committed, "no_evidence"),
        ("a promotion, then a crash", Start { timeline: 2, ..crashed(1059, 20) }, Committed, "no_evidence"),
        ("two promotions", Start { timeline: 3, ..promoted(1100, SECOND) }, Committed, "no_evidence"),
        ("an earlier timeline", Start { timeline: 0, ..RESTARTED }, Aborted, "no_evidence"),
        ("another system", Start { system: 2, ..RESTARTED }, Aborted, "no_evidence"),
        ("a copy that ran alongside", Start { started: 1, ..RESTARTED }, Aborted, "no_evidence"),
    ] {
        assert_eq!(meaning(&inquiry(Some(MARK)), &evidence(asked, status, Running)), expected, "{case}");
    }
}

#[test]
fn a_flush_past_the_mark_or_a_run_in_between_settles_what_a_second_crash_leaves_open() {
    let second = evidence(Start { started: 3 * SECOND, ..crashed(4000, 0) }, Committed, Gone);
    let meaning_after = |learn: fn(&Run)| {
        let inquiry = inquiry(Some(MARK));
        learn(&inquiry.backend.run);
        meaning(&inquiry, &second)
    };
    assert_eq!(meaning_after(|_| {}), "no_evidence");
    assert_eq!(meaning_after(|run| run.observe(&Mark { flush_lsn: 1000, ..MARK })), "committed");
    assert_eq!(meaning_after(|run| run.note_other_run(&crashed(1059, 20))), "committed");
    assert_eq!(meaning_after(|run| run.note_other_run(&crashed(900, 20))), "not committed");
}

#[test]
fn a_commit_waits_for_the_standbys_that_its_client_would_have_waited_for() {
    let evidence = Evidence { has_synchronous_standbys: true, ..evidence(FIRST, Committed, Gone) };
    for (marked, own, expected) in [
        (On, None, "replicate: on"),
        (Local, None, "committed"),
        (Off, Some("off"), "committed"),
        (Off, Some("TRUE"), "replicate: on"),
        (On, Some("remote_apply"), "replicate: remote_apply"),
    ] {
        let synchronous_commit = own.map(|own| own.as_bytes().into());
        let inquiry = Inquiry { synchronous_commit, ..inquiry(Some(Mark { synchronous_commit: marked, ..MARK })) };
        assert_eq!(meaning(&inquiry, &evidence), expected, "{marked:?} {own:?}");
    }
}

#[test]
fn a_replay_is_told_what_lies_between_the_runs() {
    let backend_crash = Start { started: 0, ..crashed(900, 0) };
    for (asked, expected) in [
        (FIRST, (false, false)),
        (RESTARTED, (false, false)),
        (crashed(900, 0), (true, false)),
        (backend_crash, (true, true)),
        (promoted(900, 0), (true, false)),
    ] {
        let verdict = judge(&inquiry(None), &evidence(asked, Forgotten, Gone));
        let Verdict::Found(Finding::NotCommitted(it)) = verdict else { panic!("{verdict:?}") };
        assert_eq!((it.may_have_lost_wal, it.is_after_backend_crash), expected, "{asked:?}");
    }
}

#[test]
fn a_standby_must_have_the_commits_of_earlier_runs_too() {
    let runs = Runs::default();
    let [_, second] = [FIRST, crashed(1100, 0)].map(|start| runs.backend(&Reading { start, ..Reading::default() }).run);
    let keeps = |recovered_to| second.commits_to_check(&Run::new(promoted(recovered_to, 0))).is_some();
    assert_eq!([keeps(1099), keeps(1100)], [false, true]);
}

#[test]
fn acknowledged_commits_are_trusted_only_as_far_as_the_server_promised() {
    let (trusted, checked) = (Some(&[][..]), Some(&[7][..]));
    // Whether the commit had a mark, and whether another mark followed it.
    for (level, has_standbys, (is_marked, is_followed), asked, expected) in [
        (On, false, (true, false), crashed(1100, 0), trusted),
        (On, false, (false, false), crashed(1100, 0), trusted),
        (On, false, (true, false), promoted(1100, 0), checked),
        (On, false, (true, false), promoted(1000, 0), None),
        (On, false, (false, false), promoted(1100, 0), None),
        (On, true, (false, false), promoted(1100, 0), trusted),
        (On, false, (false, true), promoted(1100, 0), trusted),
        (On, false, (false, true), promoted(1099, 0), None),
        (Off, false, (true, false), RESTARTED, trusted),
        (Off, false, (true, false), crashed(1010, 20), checked),
        (Off, false, (true, false), crashed(1000, 20), None),
        (Off, false, (true, false), crashed(4000, 20), None),
        (Off, true, (false, false), crashed(1010, 20), None),
        (Off, false, (false, true), crashed(1200, 20), trusted),
        (On, false, (true, false), crashed(800, 20), None),
    ] {
        let mark = Mark { synchronous_commit: level, ..MARK };
        let reading = Reading { start: FIRST, mark, has_synchronous_standbys: has_standbys, ..Reading::default() };
        let run = Runs::default().backend(&reading).run;
        run.acknowledged(is_marked.then_some(&mark));
        if is_followed {
            run.observe(&Mark { insert_lsn: 1200, flush_lsn: 1100, ..mark });
        }
        let case = format!("{level:?} {has_standbys} {is_marked} {is_followed} {asked:?}");
        assert_eq!(run.commits_to_check(&Run::new(asked)).as_deref(), expected, "{case}");
    }
}
