//! Reaching one server: its name, its socket and TLS.

use std::io;
use std::net::SocketAddr;
use std::pin::Pin;
use std::time::{Duration, Instant};

use rustls::pki_types::ServerName;
use tokio::io::AsyncReadExt;
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::TlsConnector;

use super::choice::Identity;
use super::{Connection, Conversation, handshake};
use crate::config::{Address, Route};
use crate::net::{self, Buffer, Stream, until};
use crate::postgres::auth::Credential;
use crate::postgres::wire::backend::CancelKey;
use crate::postgres::wire::startup::{self, Startup};
use crate::postgres::wire::{Notice, SqlState};

/// A name look-up, and each address's first sign of life, get a third of `connect_timeout` within
/// these limits, so that one that hangs leaves time for the next.
const SHORTEST_REACH: Duration = Duration::from_secs(1);
const LONGEST_REACH: Duration = Duration::from_secs(5);
const CANCEL_TIMEOUT: Duration = Duration::from_secs(5);

pub struct Login {
    pub startup: Startup,
    pub credential: Credential,
    pub route: Route,
}

#[derive(Clone, Copy)]
pub(super) struct Needs {
    /// The server's place in `servers`.
    pub index: usize,
    pub primary: bool,
    pub timeline: bool,
}

/// How a server was reached, so that a cancel can take the same way.
#[derive(Clone)]
pub struct Peer {
    pub address: SocketAddr,
    tls_name: Option<ServerName<'static>>,
}

#[derive(Debug)]
pub enum DialError {
    Unreachable {
        why: String,
        shutting_down: bool,
    },
    /// The server is there, and said no.
    Refused(Notice),
    NeedsPassword,
}

type Lookup = Pin<Box<dyn Future<Output = io::Result<Vec<SocketAddr>>> + Send>>;

pub struct Dialler {
    tls: Option<TlsConnector>,
    /// Whether a server without TLS will do.
    allows_plain: bool,
    resolve: Box<dyn Fn(Address) -> Lookup + Send + Sync>,
}

impl Dialler {
    pub fn new(tls: Option<TlsConnector>, allows_plain: bool) -> Self {
        Self { tls, allows_plain, resolve: Box::new(|server| Box::pin(net::resolve(server))) }
    }

    pub(super) async fn dial(&self, server: &Address, login: &Login, needs: Needs) -> Result<Connection, DialError> {
        let budget = login.route.connect_timeout.get();
        let reach =
            budget.map_or(LONGEST_REACH, |budget| (budget / 3).clamp(SHORTEST_REACH, LONGEST_REACH).min(budget));
        let dial = async {
            let mut failure = DialError::unreachable("its name has no address");
            let lookup = timeout(reach, (self.resolve)(server.clone())).await;
            for address in lookup.map_err(|_| DialError::unreachable("looking up its name timed out"))?? {
                match self.dial_address(server, address, login, needs, reach).await {
                    Err(error @ DialError::Unreachable { .. }) => failure = error,
                    outcome => return outcome,
                }
            }
            Err(failure)
        };
        let outcome = until(budget.map(|budget| Instant::now() + budget), dial).await;
        outcome.unwrap_or_else(|| Err(DialError::unreachable("logging in timed out"))).map_err(|error| error.at(server))
    }

    async fn dial_address(
        &self,
        server: &Address,
        address: SocketAddr,
        login: &Login,
        needs: Needs,
        reach: Duration,
    ) -> Result<Connection, DialError> {
        let name = self.tls.as_ref().map(|_| ServerName::try_from(server.host.clone())).transpose();
        let mut peer = Peer { address, tls_name: name.map_err(DialError::unreachable)? };
        let outcome = self.open(&mut peer, login, needs, reach).await;
        // As in libpq, `prefer` tries again in the clear where pg_hba.conf refuses TLS.
        match outcome {
            Err(DialError::Refused(error))
                if self.allows_plain && peer.tls_name.is_some() && error.code() == SqlState::INVALID_AUTHORIZATION =>
            {
                peer.tls_name = None;
                self.open(&mut peer, login, needs, reach).await.map_err(|second| match second {
                    DialError::Refused(second) if second.code() == error.code() => DialError::Refused(error),
                    other => other,
                })
            }
            outcome => outcome,
        }
    }

    async fn open(
        &self,
        peer: &mut Peer,
        login: &Login,
        needs: Needs,
        reach: Duration,
    ) -> Result<Connection, DialError> {
        let opened = Instant::now();
        let greet = async {
            let mut stream = self.connect(peer).await?;
            net::tune(stream.tcp(), login.route.keepalive.get())?;
            let mut packet = Buffer::default();
            login.startup.write(&mut packet);
            stream.send(&mut packet).await?;
            // Whoever has answered the request for TLS is alive, and may take its time to log in.
            if self.tls.is_none() {
                stream.tcp().peek(&mut [0]).await?;
            }
            Ok::<_, DialError>(stream)
        };
        let mut stream = timeout(reach, greet).await.map_err(|_| DialError::unreachable("it did not answer"))??;
        let mut talk = Conversation::new(&mut stream);
        let welcome = handshake::log_in(&mut talk, login, needs).await?;
        talk.end()?;
        let handshake::Welcome { key, reported, trusted, started, lineage } = welcome;
        let identity = Identity { index: needs.index, address: peer.address, started, lineage };
        Ok(Connection { stream, peer: peer.clone(), key, reported, trusted, identity, opened })
    }

    /// Opens a socket, with TLS if `peer` asks for it and can have it. If not, `peer` forgets that.
    async fn connect(&self, peer: &mut Peer) -> Result<Stream, DialError> {
        let mut tcp = TcpStream::connect(peer.address).await?;
        let (Some(connector), Some(name)) = (&self.tls, peer.tls_name.take()) else {
            return Ok(Stream::Plain(tcp));
        };
        let mut request = Buffer::default();
        startup::ssl_request(&mut request);
        tokio::io::AsyncWriteExt::write_all(&mut tcp, &request).await?;
        // Exactly one byte: anything more that came in the clear must not be taken as encrypted.
        match tcp.read_u8().await? {
            b'S' => match connector.connect(name.clone(), tcp).await {
                Ok(stream) => {
                    peer.tls_name = Some(name);
                    Ok(Stream::tls(stream))
                }
                Err(_) if self.allows_plain => Ok(Stream::Plain(TcpStream::connect(peer.address).await?)),
                Err(error) => Err(DialError::unreachable(format!("TLS failed: {error}"))),
            },
            b'N' if self.allows_plain => Ok(Stream::Plain(tcp)),
            b'N' => Err(DialError::unreachable("it offers no TLS, which postgres.server_tls.mode requires")),
            _ => Err(DialError::unreachable("it refused the request for TLS")),
        }
    }

    /// Says whether the server has acted on the cancel, which it shows by hanging up.
    pub async fn cancel(&self, mut peer: Peer, key: CancelKey) -> bool {
        let cancel = async {
            let mut stream = self.connect(&mut peer).await.ok()?;
            let mut packet = Buffer::default();
            startup::cancel_request(&mut packet, key);
            stream.send(&mut packet).await.ok()?;
            stream.receive(&mut packet).await.err().filter(|error| error.kind() == io::ErrorKind::UnexpectedEof)
        };
        timeout(CANCEL_TIMEOUT, cancel).await.ok().flatten().is_some()
    }
}

impl DialError {
    pub fn unreachable(why: impl ToString) -> Self {
        Self::Unreachable { why: why.to_string(), shutting_down: false }
    }

    fn at(self, server: &Address) -> Self {
        match self {
            Self::Unreachable { why, shutting_down } => {
                Self::Unreachable { why: format!("{server}: {why}"), shutting_down }
            }
            other => other,
        }
    }
}

impl From<io::Error> for DialError {
    fn from(error: io::Error) -> Self {
        Self::unreachable(error)
    }
}

impl From<Notice> for DialError {
    /// Only a server that is starting or stopping is out. A client's own startup parameters can
    /// provoke almost any other error, and must not be able to declare an outage.
    fn from(error: Notice) -> Self {
        match error.code() {
            SqlState::ADMIN_SHUTDOWN | SqlState::CRASH_SHUTDOWN | SqlState::CANNOT_CONNECT_NOW => {
                Self::Unreachable { why: error.to_string(), shutting_down: error.says("is shutting down") }
            }
            _ if error.ends_session() => Self::Refused(error),
            _ => Self::Refused(error.severity("FATAL")),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicBool, Ordering};

    use super::*;

    #[tokio::test]
    async fn a_name_look_up_that_never_returns_times_out_and_the_next_is_used() {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        let has_hung = AtomicBool::new(false);
        let resolve = move |_| -> Lookup {
            match has_hung.swap(true, Ordering::Relaxed) {
                false => Box::pin(std::future::pending()),
                true => Box::pin(async move { Ok(vec![address]) }),
            }
        };
        let dialler = Dialler { resolve: Box::new(resolve), ..Dialler::new(None, true) };
        let route = Route { connect_timeout: Duration::from_secs(3).into(), ..Route::default() };
        let login = Login { startup: Startup::default(), credential: Credential::None, route };
        let server = Address { host: "db".into(), port: 1 };
        let dial = || dialler.dial(&server, &login, Needs { index: 0, primary: true, timeline: false });

        let first = dial().await.err().unwrap();
        assert!(
            matches!(&first, DialError::Unreachable { why, .. } if why == "db:1: looking up its name timed out"),
            "{first:?}"
        );
        tokio::select! {
            accepted = listener.accept() => assert!(accepted.is_ok()),
            outcome = dial() => panic!("the second dial never arrived: {:?}", outcome.err()),
        }
    }
}
