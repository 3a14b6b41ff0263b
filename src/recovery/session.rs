//! A connection of riprap's own on which every wait is bounded, and what can go wrong on it.

use std::error::Error as _;
use std::fmt::Display;
use std::future::poll_fn;
use std::pin::pin;
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncWrite};
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};
use tokio_postgres::error::Severity;
use tokio_postgres::{Client, Connection, Error};
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::net::within;

/// How long a server may stay silent beyond its `statement_timeout`, or after a ping.
const GRACE: Duration = Duration::from_secs(5);
/// How long a dropped session has to log out.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(1);

const SERVER_INFO: &str = "SELECT pg_catalog.pg_is_in_recovery(), setting::int4 \
                     FROM pg_catalog.pg_settings WHERE name = 'statement_timeout'";

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{why}")]
pub struct Fault {
    why: String,
    kind: Kind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Kind {
    /// There is no server, or the connection is of no more use.
    Lost,
    /// The server is there, and turned the login down.
    Refused,
    /// One statement failed, and others may not.
    Statement,
    /// The same, for a syntax or type error: SQLSTATE class 42.
    InvalidStatement,
}

impl Fault {
    pub(super) fn lost(why: impl ToString) -> Self {
        Self { why: why.to_string(), kind: Kind::Lost }
    }

    pub(super) fn statement(why: impl ToString) -> Self {
        Self { kind: Kind::Statement, ..Self::lost(why) }
    }

    pub(super) fn during(self, what: impl Display) -> Self {
        Self { why: format!("{what}: {}", self.why), ..self }
    }

    pub(super) fn is_lost(&self) -> bool {
        self.kind == Kind::Lost
    }

    /// Whether only a statement has failed, so that the session can go on.
    pub(super) fn is_of_statement(&self) -> bool {
        matches!(self.kind, Kind::Statement | Kind::InvalidStatement)
    }

    pub(super) fn is_invalid_statement(&self) -> bool {
        self.kind == Kind::InvalidStatement
    }

    /// Several ways to connect have failed. It is a refusal only if each was.
    pub(super) fn all(mut faults: Vec<Self>) -> Self {
        faults.dedup();
        let kind = faults.iter().map(|fault| fault.kind).min().unwrap_or(Kind::Lost);
        Self { kind, ..Self::lost(faults.into_iter().map(|fault| fault.why).collect::<Vec<_>>().join("; ")) }
    }
}

impl From<Error> for Fault {
    fn from(error: Error) -> Self {
        let Some(db_error) = error.as_db_error() else {
            return Self::lost(error.source().map_or_else(|| error.to_string(), |cause| format!("{error}: {cause}")));
        };
        let code = db_error.code().code();
        let kind = match db_error.parsed_severity() {
            Some(Severity::Fatal) if code.starts_with("28") || code == "3D000" => Kind::Refused,
            Some(Severity::Fatal | Severity::Panic) => Kind::Lost,
            // How a riprap in front of the server reports an outage.
            _ if matches!(code, "08001" | "08R07") => Kind::Lost,
            _ if code.starts_with("42") => Kind::InvalidStatement,
            _ => Kind::Statement,
        };
        // The detail is left out, since it can quote a whole row.
        Self { why: format!("{} ({code})", db_error.message()), kind }
    }
}

pub struct Session {
    client: Client,
    is_standby: bool,
    /// How long to wait for an answer. `None` if statements have no timeout.
    limit: Option<Duration>,
    task: JoinHandle<()>,
    /// Dropping this tells the task that nobody waits for answers any more.
    in_use: DropGuard,
}

impl Session {
    pub(super) async fn new<S, T>((client, mut connection): (Client, Connection<S, T>)) -> Result<Self, Fault>
    where
        S: AsyncRead + AsyncWrite + Unpin + Send + 'static,
        T: AsyncRead + AsyncWrite + Unpin + Send + 'static,
    {
        let dropped = CancellationToken::new();
        let in_use = dropped.clone().drop_guard();
        let task = tokio::spawn(async move {
            let mut io =
                pin!(async { while let Some(Ok(_notice)) = poll_fn(|cx| connection.poll_message(cx)).await {} });
            if dropped.run_until_cancelled(&mut io).await.is_none() {
                let _ = timeout(CLOSE_TIMEOUT, io).await;
            }
        });
        let info = client.query_typed_one(SERVER_INFO, &[]).await?;
        let statement_timeout = u64::try_from(info.try_get::<_, i32>(1)?).ok().filter(|millis| *millis > 0);
        let limit = statement_timeout.map(|millis| Duration::from_millis(millis) + GRACE);
        Ok(Self { client, is_standby: info.try_get(0)?, limit, task, in_use })
    }

    /// Pass each of its futures to [`Self::bounded`].
    pub fn client(&self) -> &Client {
        &self.client
    }

    pub(super) fn is_standby(&self) -> bool {
        self.is_standby
    }

    /// Awaits the answer to one statement. After a silence the session must be dropped.
    pub async fn bounded<T>(&self, answer: impl Future<Output = Result<T, Error>>) -> Result<T, Fault> {
        match within(self.limit, answer).await {
            Some(answer) => Ok(answer?),
            None => Err(Fault::lost("the server stayed silent past query_timeout")),
        }
    }

    pub(super) async fn run(&self, sql: &str) -> Result<(), Fault> {
        self.bounded(self.client.batch_execute(sql)).await
    }

    /// Waits until the connection closes, or fails one of the pings that it gets every `interval`.
    pub(super) async fn until_lost(&mut self, interval: Duration) {
        let pings = async {
            loop {
                sleep(interval).await;
                let Ok(Ok(())) = timeout(GRACE, self.client.batch_execute("SELECT 1")).await else { return };
            }
        };
        tokio::select! {
            () = pings => {}
            _ = &mut self.task => {}
        }
    }

    /// Logs out, for a process that is about to end.
    pub async fn close(self) {
        drop((self.client, self.in_use));
        let _ = self.task.await;
    }
}
