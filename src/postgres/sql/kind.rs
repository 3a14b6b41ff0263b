//! The kinds of statement, by their effect on a transaction.

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Kind {
    /// Nothing but space, comments and semicolons.
    #[default]
    Empty,
    /// `BEGIN` or `START TRANSACTION`, in exactly the server's grammar: riprap answers it itself.
    Begin(Begin),
    /// `COMMIT` or `END`, in exactly the server's grammar.
    Commit {
        chain: bool,
    },
    /// `ROLLBACK` or `ABORT` of the whole transaction, in exactly the server's grammar.
    Rollback {
        chain: bool,
    },
    PrepareTransaction,
    /// Touches only the session: `SET`, `RESET`, `SHOW`, `DISCARD`, `DEALLOCATE`, `UNLISTEN`, `CLOSE`.
    Session,
    /// A query with no visible write: `SELECT`, `VALUES`, `TABLE`, `WITH`, `COPY … TO STDOUT`.
    Read,
    /// `INSERT`, `UPDATE`, `DELETE`, `MERGE`, `COPY … FROM`, `NOTIFY`, or a query that contains one or has `INTO`.
    Write,
    Notify,
    /// Can commit part-way outside a transaction: `CALL`, `DO`, anything `CONCURRENTLY`, `VACUUM`.
    Stepwise,
    /// Anything else, savepoints and syntax errors included.
    Other,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Begin {
    /// Spelled `START TRANSACTION`, which is then its command tag too.
    pub start_transaction: bool,
    pub isolation: Option<Isolation>,
    pub read_only: Option<bool>,
    pub deferrable: Option<bool>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Isolation {
    ReadUncommitted,
    ReadCommitted,
    RepeatableRead,
    Serializable,
}
