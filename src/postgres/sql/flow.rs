//! What a sequence of statements does to the transaction. It decides what a client is told after a lost connection.

use super::Kind;

/// A summary of the statements, for a start inside a transaction block and for a start outside one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Flow {
    from_outside: Path,
    from_inside: Path,
    /// There is a statement that is not empty.
    pub acts: bool,
    /// Some statement begins or ends a transaction block.
    pub delimits: bool,
    /// Some statement ends one.
    pub ends: bool,
    /// Every statement is a query, DML or a change to the session, which acts the same inside a block as outside.
    pub is_plain: bool,
    /// Some statement is certain to take the transaction's snapshot.
    pub takes_snapshot: bool,
    /// Some statement is a [`Kind::Read`].
    pub reads: bool,
    /// Some statement is visibly able to change data.
    pub writes: bool,
}

/// The result of the statements if none of them fails.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Path {
    /// It ends inside a transaction block.
    pub inside: bool,
    /// Something may commit before the request ends.
    pub commits: bool,
    /// Something may have committed even though the request fails.
    pub commits_part_way: bool,
    /// There is work that commits when the request ends.
    pub commits_at_end: bool,
}

impl Default for Flow {
    fn default() -> Self {
        Self::of(Kind::Empty)
    }
}

impl Flow {
    pub fn of(kind: Kind) -> Self {
        let uses_no_data = matches!(kind, Kind::Empty | Kind::Session | Kind::Begin(_) | Kind::Rollback { .. });
        Self {
            from_outside: Path::of(kind, false),
            from_inside: Path::of(kind, true),
            acts: kind != Kind::Empty,
            delimits: matches!(
                kind,
                Kind::Begin(_) | Kind::Commit { .. } | Kind::Rollback { .. } | Kind::PrepareTransaction
            ),
            ends: matches!(kind, Kind::Commit { .. } | Kind::Rollback { .. } | Kind::PrepareTransaction),
            is_plain: matches!(kind, Kind::Empty | Kind::Session | Kind::Read | Kind::Write | Kind::Notify),
            takes_snapshot: matches!(kind, Kind::Read | Kind::Write | Kind::Stepwise),
            reads: kind == Kind::Read,
            writes: !uses_no_data && kind != Kind::Read,
        }
    }

    /// Whether some statement does more than change the session, begin a transaction or roll one back.
    pub fn uses_data(self) -> bool {
        self.reads || self.writes
    }

    /// `inside` says whether the statements start in a transaction block.
    pub fn path(self, inside: bool) -> Path {
        if inside { self.from_inside } else { self.from_outside }
    }

    /// These statements followed by `next`, in one request.
    pub fn then(self, next: Self) -> Self {
        let join = |before: Path| {
            let after = next.path(before.inside);
            Path {
                inside: after.inside,
                commits: before.commits || after.commits,
                commits_part_way: before.commits_part_way || after.commits_part_way || (before.commits && next.acts),
                commits_at_end: after.commits_at_end || (before.commits_at_end && !next.delimits),
            }
        };
        Self {
            from_outside: join(self.from_outside),
            from_inside: join(self.from_inside),
            acts: self.acts || next.acts,
            delimits: self.delimits || next.delimits,
            ends: self.ends || next.ends,
            is_plain: self.is_plain && next.is_plain,
            takes_snapshot: self.takes_snapshot || next.takes_snapshot,
            reads: self.reads || next.reads,
            writes: self.writes || next.writes,
        }
    }
}

impl Path {
    fn of(kind: Kind, inside: bool) -> Self {
        let unchanged = Self { inside, ..Self::default() };
        match kind {
            Kind::Empty | Kind::Session => unchanged,
            Kind::Begin(_) => Self { inside: true, ..unchanged },
            Kind::Commit { chain } => Self { inside: inside && chain, commits: true, ..unchanged },
            Kind::PrepareTransaction => Self { inside: false, commits: true, ..unchanged },
            Kind::Rollback { chain } => Self { inside: inside && chain, ..unchanged },
            // A read may call a function that writes.
            Kind::Read | Kind::Write | Kind::Notify | Kind::Other => Self { commits_at_end: !inside, ..unchanged },
            Kind::Stepwise => Self { commits: !inside, commits_part_way: !inside, ..unchanged },
        }
    }
}
