//! Whether the transaction has written since riprap last read its [`Mark`].

use std::borrow::Cow;
use std::sync::LazyLock;

use super::recording::Commit;
use crate::postgres::continuity::Mark;
use crate::postgres::session::request::Request;
use crate::postgres::session::state::{SettingValue, literal};
use crate::postgres::sql::Facts;
use crate::postgres::wire::Reader;
use crate::postgres::wire::backend::Status;

/// Its numbers count the statements that may write, over the connection's whole life.
#[derive(Default)]
pub struct Marks {
    sent: u64,
    /// How many had been sent when the latest mark was asked for.
    asked: u64,
    /// How many come before the latest mark, or belong to finished transactions.
    covered: u64,
    /// How many belong to finished transactions.
    finished: u64,
    latest: Option<Marked>,
    traits: Traits,
}

/// What the statements of the unfinished transactions may have done.
#[derive(Clone, Copy, Default)]
struct Traits {
    notifies: bool,
    is_external: bool,
    sets_locally: bool,
    has_snapshot: bool,
    /// The transaction had no id until riprap gave it one.
    only_notified: bool,
}

struct Marked {
    mark: Mark,
    position: u64,
    settings: Vec<SettingValue>,
}

/// One reading of the mark, which has been sent.
pub struct Question {
    writes: u64,
    /// Where in the journal it comes.
    position: u64,
    assigns_id: bool,
    /// The settings that are read with it.
    names: Vec<Box<[u8]>>,
}

impl Question {
    pub fn sql(&self, is_on_standby: bool) -> Cow<'static, str> {
        static PLAIN: LazyLock<String> = LazyLock::new(|| format!("SELECT {}", Mark::COLUMNS));
        if !self.assigns_id && self.names.is_empty() && !is_on_standby {
            return PLAIN.as_str().into();
        }
        let columns = if is_on_standby { Mark::COLUMNS_ON_STANDBY } else { Mark::COLUMNS };
        let id = match (self.assigns_id, is_on_standby) {
            (false, _) => "",
            (true, false) => ", pg_catalog.pg_current_xact_id()",
            (true, true) => ", CASE WHEN NOT pg_catalog.pg_is_in_recovery() THEN pg_catalog.pg_current_xact_id() END",
        };
        let value = |name: &[u8]| {
            let value = format!("pg_catalog.current_setting({}, true)", literal(name));
            format!(", pg_catalog.convert_to({value}, pg_catalog.getdatabaseencoding())")
        };
        format!("SELECT {columns}{id}{}", self.names.iter().map(|name| value(name)).collect::<String>()).into()
    }
}

impl Marks {
    /// Notes a statement that is being sent, and says whether it outdates the mark. Once the transaction may have written,
    /// so does a statement that may change a session that `is_dirty`, or may be the first to really write.
    #[inline]
    pub fn note(&mut self, facts: &Facts, is_dirty: bool) -> bool {
        self.traits.notifies |= facts.notifies;
        self.traits.is_external |= facts.is_external;
        self.traits.sets_locally |= facts.sets_locally;
        self.traits.has_snapshot |= facts.flow.takes_snapshot;
        let outdates = facts.may_write || (self.unfinished() > 0 && self.is_outdated_by(facts, is_dirty));
        self.sent += u64::from(outdates);
        outdates
    }

    fn is_outdated_by(&self, facts: &Facts, is_dirty: bool) -> bool {
        // `ROLLBACK TO` undoes settings, and `FETCH` runs a query that was declared earlier.
        let may_revisit = !facts.flow.is_plain && !facts.flow.delimits;
        let has_id = self.latest.as_ref().is_some_and(|marked| marked.mark.xid.is_some());
        (is_dirty && facts.effects.is_some()) || (may_revisit && (is_dirty || !has_id))
    }

    /// Has a mark read although nothing was written, for the settings that come with it.
    pub fn require(&mut self) {
        self.sent += u64::from(self.unfinished() == 0);
    }

    /// Whether a statement has taken the transaction's snapshot. Otherwise the question would, and too early.
    pub fn has_snapshot(&self) -> bool {
        self.traits.has_snapshot
    }

    pub fn sent(&self) -> u64 {
        self.sent
    }

    /// How many statements of unfinished transactions may have written.
    pub fn unfinished(&self) -> u64 {
        self.sent - self.finished
    }

    pub fn is_external(&self) -> bool {
        self.traits.is_external
    }

    pub fn sets_locally(&self) -> bool {
        self.traits.sets_locally
    }

    pub fn is_outdated(&self) -> bool {
        self.covered < self.sent
    }

    /// Whether it is outdated, and no newer one is on its way.
    pub fn is_due(&self) -> bool {
        self.is_outdated() && self.asked < self.sent
    }

    pub fn ask(&mut self, position: u64, names: Vec<Box<[u8]>>) -> Question {
        self.asked = self.sent;
        Question { writes: self.sent, position, assigns_id: self.traits.notifies, names }
    }

    /// Takes the body of the DataRow that answers `question`.
    pub fn answered(&mut self, question: &Question, body: &[u8]) -> Option<Mark> {
        let mut row = Reader(body.get(2..)?);
        let mut mark = Mark::read(&mut row)?;
        if question.assigns_id
            && let Some(id) = row.value()?
        {
            let id = u64::from_be_bytes(id.try_into().ok()?);
            self.traits.only_notified |= mark.xid.replace(id).is_none();
        }
        let values = question.names.iter().map(|name| Some((name.clone(), row.value()?.map(Box::from))));
        let settings = values.collect::<Option<_>>()?;
        (self.covered, self.latest) = (question.writes, Some(Marked { mark, position: question.position, settings }));
        Some(mark)
    }

    /// A request has ended with `status`, and no unfinished transaction has written.
    #[inline]
    pub fn nothing_written(&mut self, status: Status) {
        if status == Status::Idle {
            self.traits = Traits::default();
        }
    }

    /// A request has ended inside a transaction block, and `is_last` in flight.
    #[inline]
    pub fn request_ended(&mut self, request: &Request, is_last: bool) {
        if request.flow.ends {
            // The mark may be that of the transaction before.
            (self.latest, self.covered) = (None, self.finished);
        }
        if is_last {
            // An error may have had the question skipped.
            self.asked = self.covered;
        }
    }

    /// `request` has ended the transaction. Says whether that may have written, and if so gives its mark if it has one.
    #[inline]
    pub fn transaction_ended(&mut self, request: &Request) -> Option<Option<Mark>> {
        let written = (request.writes > self.finished).then(|| self.mark_of(request).map(|marked| marked.mark));
        self.finished = self.finished.max(request.writes);
        (self.covered, self.latest) = (self.finished, None);
        if self.finished == self.sent {
            self.traits = Traits::default();
        }
        written.filter(|mark| mark.is_none_or(|mark| mark.xid.is_some()))
    }

    fn mark_of(&self, request: &Request) -> Option<&Marked> {
        self.latest.as_ref().filter(|_| self.covered >= request.writes)
    }

    /// What is known of the commit that `request` has sent, unless its mark is missing.
    pub fn commit(&self, request: &Request) -> Option<Commit> {
        if request.writes <= self.finished {
            return Some(Commit::Unwritten { until: None });
        }
        let Marked { mark, position, .. } = *self.mark_of(request)?;
        Some(match mark.xid {
            Some(_) => Commit::Marked { mark, only_notified: self.traits.only_notified },
            None => Commit::Unwritten { until: Some(position) },
        })
    }

    /// The values that settings have after the commit of `request`, as far as they were read before it.
    pub fn settings(&self, request: &Request) -> &[SettingValue] {
        self.mark_of(request).filter(|_| !self.traits.sets_locally).map_or(&[], |marked| &marked.settings)
    }
}
