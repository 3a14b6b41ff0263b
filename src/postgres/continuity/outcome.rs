//! How the recovery of a lost transaction ended.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// Its lost commit had succeeded.
    Committed,
    Replayed,
    /// The client is told that it was rolled back.
    Lost(Hindrance),
    /// The client is told that it may have committed.
    Unknown(Hindrance),
}

/// Why riprap could not hide a loss.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hindrance {
    Disabled,
    Unsupported,
    NoServer,
    LoginRefused,
    StillRunning,
    NoEvidence,
    NotReplicated,
    NoTransactionId,
    Notified,
    Pipelined,
    Cancelled,
    Terminated,
    TimedOut,
    Interrupted,
    Crashes,
    Pinned,
    Lock,
    Snapshot,
    ExternalEffects,
    CommitsGone,
    Redirected,
    TooLarge,
    GeneratedValue,
    Diverged,
    Attempts,
}

impl Hindrance {
    /// The label in metrics.
    pub fn name(self) -> &'static str {
        self.words().0
    }

    /// For the detail of the client's error.
    pub fn explanation(self) -> &'static str {
        self.words().1
    }

    fn words(self) -> (&'static str, &'static str) {
        match self {
            Self::Disabled => ("disabled", "the settings turn that off"),
            Self::Unsupported => ("unsupported", "the server does not tell riprap enough about its transactions"),
            Self::NoServer => ("no_server", "no server came back within outage_timeout"),
            Self::LoginRefused => ("login_refused", "the server refused riprap's login"),
            Self::StillRunning => ("still_running", "its server process did not finish within outage_timeout"),
            Self::NoEvidence => ("no_evidence", "the server's records do not prove what became of the commit"),
            Self::NotReplicated => ("not_replicated", "no synchronous standby confirmed the commit in time"),
            Self::NoTransactionId => {
                ("no_transaction_id", "the commit was sent before riprap knew the transaction's id")
            }
            Self::Notified => ("notified", "listeners may have heard its notifications"),
            Self::Pipelined => ("pipelined", "it shared its request or pipeline with the end of a transaction"),
            Self::Cancelled => ("cancelled", "the client cancelled it"),
            Self::Terminated => ("terminated", "an administrator ended it"),
            Self::TimedOut => ("timed_out", "a timeout ended it"),
            Self::Interrupted => ("interrupted", "the server or riprap ended it on purpose"),
            Self::Crashes => ("crashes", "it seems to be what crashed the server"),
            Self::Pinned => ("pinned", "the client had state that only the lost server session held"),
            Self::Lock => ("lock", "it took an advisory lock or ran LOCK TABLE"),
            Self::Snapshot => ("snapshot", "it held a REPEATABLE READ or SERIALIZABLE snapshot"),
            Self::ExternalEffects => ("external_effects", "it may have had effects outside the database"),
            Self::CommitsGone => ("commits_gone", "the server may have lost commits that it had acknowledged"),
            Self::Redirected => ("redirected", "a reload has changed the database or the role on the server"),
            Self::TooLarge => ("too_large", "its journal outgrew max_journal or max_memory"),
            Self::GeneratedValue => ("generated_value", "a generated value that the client had seen could not be kept"),
            Self::Diverged => ("diverged", "a reply differed from the one that the client had been given"),
            Self::Attempts => ("attempts", "it was lost too many times"),
        }
    }
}
