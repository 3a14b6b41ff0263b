//! Reads a client's replies as a careful client would, and holds them against what really happened.

use std::mem::take;

use super::model::number;
use super::{Rig, Script, retry, summary};
use crate::postgres::wire::{Notice, frames};

/// What the client believes of its writes.
#[derive(Default)]
struct Beliefs {
    committed: Vec<u32>,
    undone: Vec<u32>,
    /// Those of the transaction that is under way.
    pending: Vec<u32>,
    is_in_block: bool,
}

/// Panics on broken protocol, a wrong count of ReadyForQuery, or a false claim.
pub fn check(rig: &Rig, requests: &[Script]) {
    let (is_over, heard) = (rig.session.is_over(), summary(&rig.heard));
    let replies: Vec<_> = frames(&rig.heard).map(|frame| (frame.tag, frame.body())).collect();
    let whole: usize = frames(&rig.heard).map(|frame| frame.raw.len()).sum();
    assert!(is_over || whole == rig.heard.len(), "half a reply after {heard}");
    assert!(replies.iter().all(|(tag, _)| b"123CcDdEGHINnSTtZ".contains(tag)), "{heard}");
    let is_fatal = |(tag, body): &(u8, &[u8])| *tag == b'E' && Notice::parse(body).ends_session();
    let fatal = replies.iter().position(is_fatal);
    assert!(fatal.is_none_or(|at| is_over && at + 1 == replies.len()), "more after FATAL: {heard}");
    let readies = replies.iter().filter(|(tag, _)| *tag == b'Z').count();
    assert!(
        readies == requests.len() || (is_over && readies < requests.len()),
        "{} requests got {heard}",
        requests.len()
    );

    let mut beliefs = Beliefs::default();
    for (request, answer) in requests.iter().zip(replies.split_inclusive(|(tag, _)| *tag == b'Z')) {
        beliefs.take_in(request, answer, &heard);
    }
    let committed = rig.committed();
    let times = |write: &u32| committed.iter().filter(|other| *other == write).count();
    assert!(committed.iter().all(|write| times(write) == 1), "{committed:?} after {heard}");
    for write in &beliefs.committed {
        assert_eq!(times(write), 1, "{write} did not commit, yet: {heard}");
    }
    for write in &beliefs.undone {
        assert_eq!(times(write), 0, "{write} committed, yet: {heard}");
    }
}

impl Beliefs {
    fn take_in(&mut self, request: &Script, answer: &[(u8, &[u8])], heard: &str) {
        let mut statements = request.statements.iter();
        let committed_before = self.committed.len();
        let mut errors = 0;
        for &(tag, body) in answer {
            match (tag, body) {
                (b'C' | b'I', _) => {
                    let sql = statements.next();
                    let sql = sql.unwrap_or_else(|| panic!("a result too many in {heard}"));
                    self.pending.extend(write_of(sql));
                    match body {
                        b"BEGIN\0" => self.is_in_block = true,
                        b"COMMIT\0" => self.committed.append(&mut self.pending),
                        b"ROLLBACK\0" => self.undone.append(&mut self.pending),
                        _ => {}
                    }
                }
                (b'E', _) => {
                    errors += 1;
                    self.pending.extend(statements.by_ref().filter_map(|sql| write_of(sql)));
                    let (error, mut writes) = (Notice::parse(body), take(&mut self.pending));
                    match retry(&error).as_deref() {
                        Some("unknown" | "connection") => writes.clear(),
                        // It will send the whole request again.
                        Some(_) => writes.extend(&self.committed[committed_before..]),
                        // Like a lost socket, it says nothing of what was under way.
                        None if error.ends_session() => writes.clear(),
                        None => {}
                    }
                    self.undone.extend(writes);
                }
                (b'Z', status) => {
                    assert!(errors <= 1, "two errors for one request in {heard}");
                    assert!(errors == 1 || statements.next().is_none(), "a result is missing in {heard}");
                    let may_end = |sql: &String| ["COMMIT", "ROLLBACK", "EXECUTE"].contains(&&**sql);
                    self.is_in_block &= !request.statements.iter().any(may_end);
                    assert!(!self.is_in_block || status != b"I", "a block vanished in {heard}");
                    self.is_in_block = status != b"I";
                    if status == b"I" {
                        self.committed.append(&mut self.pending);
                    }
                }
                _ => {}
            }
        }
    }
}

fn write_of(sql: &str) -> Option<u32> {
    let writes = ["INSERT", "SELECT f(", "COPY t FROM"].iter().any(|start| sql.starts_with(start));
    number(sql).filter(|_| writes)
}
