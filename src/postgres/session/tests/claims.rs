//! Reads a client's replies as drivers would, and holds what they conclude against what really happened.
//!
//! Drivers do not read riprap's hints. Npgsql and EF Core run a request again if its SQLSTATE is on
//! their list, and PDO ignores some errors and takes any command tag of a `COMMIT` for success.

use std::collections::{BTreeMap, HashSet};
use std::mem::take;

use super::model::number;
use super::{Harness, Script, retry, summary};
use crate::postgres::wire::{Notice, backend, frames, text};

/// The codes that riprap gives its own errors, and after which a driver sends the work again.
const RETRIED: [&[u8; 5]; 5] = [b"08001", b"08006", b"40001", b"53300", b"57P01"];

/// What the client believes of its writes.
#[derive(Default)]
struct Beliefs {
    committed: Vec<u32>,
    undone: Vec<u32>,
    /// Those of the transaction that is under way.
    pending: Vec<u32>,
    is_in_block: bool,
    /// The transaction has had an error that a direct connection could have had too.
    is_aborted: bool,
    /// The transaction has had an error of riprap's own, about a lost or missing server.
    is_lost: bool,
    /// A fatal error has said that nothing unanswered has committed.
    resends_all: bool,
    /// By the number of the statement.
    seen: BTreeMap<u32, Seen>,
}

#[derive(Default)]
struct Seen {
    values: Vec<usize>,
    /// How many of them came from binding a statement that was prepared earlier.
    binds: usize,
}

/// Panics on broken protocol, a wrong count of ReadyForQuery, or a false conclusion.
pub fn check(harness: &Harness, requests: &[Script]) {
    let (is_over, heard) = (harness.session.is_closed(), summary(&harness.heard));
    let replies: Vec<_> = frames(&harness.heard).map(|frame| (frame.tag, frame.body())).collect();
    let whole: usize = frames(&harness.heard).map(|frame| frame.raw.len()).sum();
    assert!(is_over || whole == harness.heard.len(), "half a reply after {heard}");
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
    // A fatal error may come unasked.
    for (request, answer) in
        requests.iter().chain([&Script::default()]).zip(replies.split_inclusive(|(tag, _)| *tag == b'Z'))
    {
        beliefs.take_in(request, answer, &heard);
    }
    if beliefs.resends_all {
        let unanswered = requests.iter().skip(readies).flat_map(|request| &request.statements);
        beliefs.undone.extend(take(&mut beliefs.pending).into_iter().chain(unanswered.filter_map(|sql| write_of(sql))));
    }
    let committed = harness.committed();
    let times = |write: &u32| committed.iter().filter(|other| *other == write).count();
    assert!(committed.iter().all(|write| times(write) == 1), "{committed:?} after {heard}");
    let storage = &harness.database.borrow().storage;
    for write in beliefs.committed.iter().filter(|write| !storage.vanished.contains(write)) {
        assert_eq!(times(write), 1, "{write} did not commit, yet: {heard}");
    }
    let ids = storage.committed_ids();
    assert_eq!(ids.iter().collect::<HashSet<_>>().len(), ids.len(), "two rows have one id after {heard}");
    assert!(!heard.contains("23505"), "a generated id was taken: {heard}");
    for (number, Seen { values, binds }) in &beliefs.seen {
        // Only by binding a statement again may a client see several values, and then any of them may have committed.
        assert!(values.len() <= binds + 1, "{number} gave too many values: {heard}");
        let committed = storage.committed_value(*number);
        assert!(committed.is_none_or(|it| values.contains(&it)), "{number} committed with another value: {heard}");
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
                    let sql = statements.next().unwrap_or_else(|| panic!("a result too many in {heard}"));
                    self.take_in_result(sql, body, heard);
                }
                (b'D', _) => self.take_in_row(statements.as_slice().first(), body),
                (b'E', _) => {
                    errors += 1;
                    self.pending.extend(statements.by_ref().filter_map(|sql| write_of(sql)));
                    self.take_in_error(&Notice::parse(body), committed_before, heard);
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
                        (self.is_aborted, self.is_lost) = (false, false);
                    }
                }
                _ => {}
            }
        }
    }

    fn take_in_row(&mut self, sql: Option<&String>, row: &[u8]) {
        let row = backend::row(row).unwrap_or_default();
        let fields: Vec<_> = row.iter().flatten().map(|field| text(field)).collect();
        if let Some((number, value)) = fields.join("=").split_once('=') {
            let seen = self.seen.entry(number.parse().unwrap()).or_default();
            seen.values.push(value.parse().unwrap());
            seen.binds += usize::from(sql.is_some_and(|sql| sql == "EXECUTE"));
        }
    }

    fn take_in_result(&mut self, sql: &str, tag: &[u8], heard: &str) {
        self.pending.extend(write_of(sql));
        match tag {
            b"BEGIN\0" => self.is_in_block = true,
            b"COMMIT\0" => self.committed.append(&mut self.pending),
            b"ROLLBACK\0" => {
                let is_as_direct = take(&mut self.is_aborted) & !take(&mut self.is_lost);
                assert!(sql != "COMMIT" || is_as_direct, "PDO takes a lost transaction for committed in {heard}");
                self.undone.append(&mut self.pending);
            }
            _ => {}
        }
    }

    fn take_in_error(&mut self, error: &Notice, committed_before: usize, heard: &str) {
        let (code, retry, mut writes) = (error.code().0, retry(error), take(&mut self.pending));
        let is_unknown = retry.as_deref() == Some("unknown");
        assert!(&code != b"08R07" || is_unknown, "08R07 with a hint to retry in {heard}");
        if RETRIED.contains(&&code) || (retry.is_some() && !is_unknown) {
            // The whole request is sent again.
            writes.extend(&self.committed[committed_before..]);
            self.resends_all = error.ends_session();
        } else if is_unknown || error.ends_session() {
            writes.clear();
        }
        self.undone.extend(writes);
        let is_lost = [b"08R07", b"40001"].contains(&&code) || error.says("no server connection");
        (self.is_lost, self.is_aborted) = (self.is_lost || is_lost, self.is_aborted || !is_lost);
    }
}

fn write_of(sql: &str) -> Option<u32> {
    let writes = ["INSERT", "SELECT f(", "COPY t FROM"].iter().any(|start| sql.starts_with(start));
    number(sql).filter(|_| writes)
}
