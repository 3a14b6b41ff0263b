//! A Postgres client that sends exactly the bytes that it is given.

use std::net::SocketAddr;

use bytes::{Buf, BytesMut};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;

use super::reports::DeferredReports;
use super::wait::if_ready;
use super::{Message, Reply, frontend, wait_until, within};

/// SQL for the process id of the backend that runs it. Unlike `pg_backend_pid()`, it does not reserve that backend.
pub const BACKEND: &str = "(SELECT pid FROM pg_stat_get_activity(pg_backend_pid()))";

pub(super) trait Stream: AsyncRead + AsyncWrite + Send + Sync + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Sync + Unpin> Stream for T {}

/// Dropping it closes the socket with no Terminate, as a killed client would.
pub struct Wire {
    pub(super) stream: Box<dyn Stream>,
    address: SocketAddr,
    received: BytesMut,
    deferred: Option<DeferredReports>,
    /// All that the server said during the login.
    pub greeting: Reply,
}

impl Wire {
    /// Connects, and sends nothing yet.
    pub async fn open(address: SocketAddr) -> Self {
        let stream = TcpStream::connect(address).await.unwrap();
        stream.set_nodelay(true).unwrap();
        Self::over(stream, address)
    }

    pub(super) fn over(stream: impl Stream + 'static, address: SocketAddr) -> Self {
        Self {
            stream: Box::new(stream),
            address,
            received: BytesMut::new(),
            deferred: None,
            greeting: Reply::default(),
        }
    }

    /// The major version of the server that it has logged in to.
    pub fn version(&self) -> u32 {
        let version = self.greeting.parameter("server_version").unwrap();
        version.split(|it: char| !it.is_ascii_digit()).next().unwrap().parse().unwrap()
    }

    /// Lets its replies be compared with riprap's, whatever its server's version.
    pub(super) fn defer_reports(&mut self) {
        self.deferred = (self.version() < 14).then(|| DeferredReports::after(&self.greeting));
    }

    /// Sends all of `parts` in one write. A closed connection shows in the next read.
    pub async fn send(&mut self, parts: impl IntoIterator<Item = impl AsRef<[u8]>>) {
        let mut bytes = Vec::new();
        parts.into_iter().for_each(|part| bytes.extend_from_slice(part.as_ref()));
        within("the peer to read", async {
            let _ = self.stream.write_all(&bytes).await;
            let _ = self.stream.flush().await;
        })
        .await;
    }

    /// Closes the sending half only.
    pub async fn finish(&mut self) {
        let _ = self.stream.shutdown().await;
    }

    /// The one-byte answer to a request for encryption.
    pub async fn byte(&mut self) -> char {
        within("a byte", self.stream.read_u8()).await.unwrap().into()
    }

    /// The next message, or `None` once the connection is closed.
    pub async fn next(&mut self) -> Option<Message> {
        within("a message", async {
            loop {
                if let Some(message) = self.deferred.as_mut().and_then(DeferredReports::pop) {
                    return Some(message);
                }
                if let Some(message) = self.take_message() {
                    let Some(deferred) = &mut self.deferred else { return Some(message) };
                    deferred.push(message);
                    continue;
                }
                self.received.reserve(16 * 1024);
                if let Ok(0) | Err(_) = self.stream.read_buf(&mut self.received).await {
                    return None;
                }
            }
        })
        .await
    }

    /// The messages up to and including the first with this tag.
    pub async fn until(&mut self, tag: char) -> Reply {
        let mut reply = Reply::default();
        while reply.0.last().is_none_or(|last| last.tag != tag) {
            match self.next().await {
                Some(message) => reply.0.push(message),
                None => panic!("the connection closed before a {tag:?}, after {reply:?}"),
            }
        }
        reply
    }

    /// The messages up to the next ReadyForQuery.
    pub async fn reply(&mut self) -> Reply {
        self.until('Z').await
    }

    /// The whole messages that come before the connection closes.
    pub async fn until_closed(&mut self) -> Reply {
        let mut reply = Reply::default();
        while let Some(message) = self.next().await {
            reply.0.push(message);
        }
        reply
    }

    /// Waits for the connection to close, whatever bytes come first.
    pub async fn discard_until_closed(&mut self) {
        let _ = within("a close", self.stream.read_to_end(&mut Vec::new())).await;
    }

    /// Asserts that the connection is open and has no message to read. It does not wait, so the caller must
    /// first show that a message had its chance to come.
    pub async fn assert_nothing_received(&mut self) {
        assert_eq!(if_ready(self.next()).await, None, "expected no message");
    }

    /// Sends a simple query, and leaves its reply unread.
    pub async fn start(&mut self, sql: impl AsRef<[u8]>) {
        self.send([frontend::query(sql)]).await;
    }

    /// A simple query, which may fail.
    pub async fn query(&mut self, sql: impl AsRef<[u8]>) -> Reply {
        self.start(sql).await;
        self.reply().await
    }

    /// Parse, Bind, Execute and Sync, which may fail.
    pub async fn extended(&mut self, sql: impl AsRef<[u8]>) -> Reply {
        self.request([frontend::statement(sql), frontend::sync()]).await
    }

    /// Sends `parts` in one write, and reads up to the next ReadyForQuery.
    pub async fn request(&mut self, parts: impl IntoIterator<Item = impl AsRef<[u8]>>) -> Reply {
        self.send(parts).await;
        self.reply().await
    }

    /// A simple query that must succeed.
    pub async fn run(&mut self, sql: impl AsRef<[u8]>) -> Reply {
        let sql = sql.as_ref();
        let reply = self.query(sql).await;
        assert!(reply.code().is_none(), "{} gave {reply:?}", String::from_utf8_lossy(sql));
        reply
    }

    /// A simple query that must give one value.
    pub async fn value(&mut self, sql: impl AsRef<[u8]>) -> String {
        self.run(sql).await.value()
    }

    /// Repeats `sql` until it gives `expected`.
    pub async fn wait_for(&mut self, sql: &str, expected: &str) {
        let what = format!("{expected} from {sql}");
        wait_until(&what, async || self.value(sql).await == expected).await;
    }

    /// Opens a transaction on a server, which a lone `BEGIN` need not do.
    pub async fn hold_connection(&mut self) {
        self.run("BEGIN").await;
        self.run("SELECT 1").await.assert_status('T');
    }

    /// Asserts that the client is idle, and that its next statement gets its own answer.
    pub async fn assert_usable(&mut self) {
        let reply = self.run("SELECT 'usable'").await;
        assert_eq!(reply.assert_status('I').value(), "usable");
    }

    /// The process id of the backend that serves the next statement.
    pub async fn backend(&mut self) -> String {
        self.value(format!("SELECT {BACKEND}")).await
    }

    /// The process id given at login.
    pub fn pid(&self) -> u32 {
        self.greeting.one('K').number()
    }

    /// Sends a cancel request, and waits until the peer has dealt with it, as libpq does.
    pub async fn cancel(&self) {
        self.cancel_with(&self.greeting.one('K').body).await;
    }

    /// The same, with any process id and key.
    pub async fn cancel_with(&self, key: &[u8]) {
        let mut request = Self::open(self.address).await;
        request.send([frontend::opening(frontend::CANCEL_REQUEST, key)]).await;
        assert_eq!(request.until_closed().await.tags(), "", "a cancel request has no answer");
    }

    fn take_message(&mut self) -> Option<Message> {
        let mut header = self.received.get(..5)?;
        let (tag, length) = (char::from(header.get_u8()), header.get_u32() as usize);
        assert!(tag.is_ascii_alphanumeric() && length >= 4, "malformed: {:?}", &self.received[..5]);
        let body = self.received.get(5..=length)?.to_vec();
        self.received.advance(1 + length);
        Some(Message { tag, body })
    }
}
