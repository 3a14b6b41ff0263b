//! Connects to one address: socket, TLS and login.

use std::io;
use std::pin::Pin;
use std::time::{Duration, Instant};

use hashlink::LinkedHashSet;
use rustls::pki_types::ServerName;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::timeout;
use tokio_rustls::TlsConnector;

use super::connection::{Connection, DialError};
use super::handshake::{self, Login, Needs};
use crate::config::{Address, ChannelBinding, ServerTls, TlsMode};
use crate::net::{Buffer, ServerAddress, Socket, Stream};
use crate::postgres::wire::backend::CancelKey;
use crate::postgres::wire::{SqlState, startup};

const MIN_STEP_TIMEOUT: Duration = Duration::from_secs(1);
const MAX_STEP_TIMEOUT: Duration = Duration::from_secs(5);
const CANCEL_TIMEOUT: Duration = Duration::from_secs(5);
pub(super) const NO_ANSWER: &str = "it did not answer";

type Lookup = Pin<Box<dyn Future<Output = io::Result<Vec<ServerAddress>>> + Send>>;

pub struct Dialler {
    tls: Option<TlsConnector>,
    settings: ServerTls,
    resolve: Box<dyn Fn(Address) -> Lookup + Send + Sync>,
}

/// How a server was reached, so that a cancel can take the same way.
#[derive(Clone)]
pub struct Peer {
    pub address: ServerAddress,
    tls_name: Option<ServerName<'static>>,
}

/// A socket on which nothing of a login has been sent.
pub(super) struct Opened {
    stream: Stream,
    peer: Peer,
    at: Instant,
}

impl Dialler {
    pub fn new(tls: Option<TlsConnector>, settings: ServerTls) -> Self {
        Self { tls, settings, resolve: Box::new(|server| Box::pin(ServerAddress::resolve(server))) }
    }

    #[cfg(test)]
    pub(super) fn resolving(resolve: impl Fn() -> Vec<ServerAddress> + Send + Sync + 'static) -> Self {
        Self {
            resolve: Box::new(move |_| Box::pin(std::future::ready(Ok(resolve())))),
            ..Self::new(None, ServerTls::default())
        }
    }

    /// Whether a server without TLS will do.
    fn allows_plain(&self) -> bool {
        matches!(self.settings.mode, TlsMode::Disable | TlsMode::Prefer)
    }

    /// At least one address, and none twice.
    pub(super) async fn resolve(&self, server: &Address, login: &Login) -> Result<Vec<ServerAddress>, DialError> {
        let lookup = timeout(step_timeout(login), (self.resolve)(server.clone())).await;
        let addresses = lookup.map_err(|_| DialError::unreachable("looking up its name timed out"))??;
        let addresses: LinkedHashSet<_> = addresses.into_iter().collect();
        match addresses.is_empty() {
            true => Err(DialError::unreachable("its name has no address")),
            false => Ok(addresses.into_iter().collect()),
        }
    }

    pub(super) async fn open(
        &self,
        server: &Address,
        address: ServerAddress,
        login: &Login,
    ) -> Result<Opened, DialError> {
        // As in libpq, a Unix socket has no TLS, whatever the mode.
        let name = self
            .tls
            .as_ref()
            .filter(|_| !address.is_unix())
            .map(|_| ServerName::try_from(server.host.clone()))
            .transpose();
        self.open_peer(Peer { address, tls_name: name.map_err(DialError::unreachable)? }, login).await
    }

    async fn open_peer(&self, mut peer: Peer, login: &Login) -> Result<Opened, DialError> {
        let at = Instant::now();
        let stream = timeout(step_timeout(login), self.connect(&mut peer)).await;
        let stream = stream.map_err(|_| DialError::unreachable(NO_ANSWER))??;
        stream.socket().tune(login.route.keepalive.get())?;
        Ok(Opened { stream, peer, at })
    }

    /// This has no timeout, since a login may wait for a lock on a server that is well.
    pub(super) async fn log_in(&self, opened: Opened, login: &Login, needs: Needs) -> Result<Connection, DialError> {
        let log_in =
            async |Opened { stream, peer, at }| handshake::log_in(stream, peer, at, login, needs, &self.settings).await;
        let plain = Peer { address: opened.peer.address, tls_name: None };
        let must_bind = self.settings.channel_binding == ChannelBinding::Require;
        let may_fall_back = self.allows_plain() && !must_bind && opened.peer.tls_name.is_some();
        match log_in(opened).await {
            // As in libpq, `prefer` tries again in the clear where pg_hba.conf refuses TLS.
            Err(DialError::Refused(error)) if may_fall_back && error.code() == SqlState::INVALID_AUTHORIZATION => {
                log_in(self.open_peer(plain, login).await?).await.map_err(|second| match second {
                    DialError::Refused(second) if second.code() == error.code() => DialError::Refused(error),
                    other => other,
                })
            }
            outcome => outcome,
        }
    }

    /// Opens a socket, with TLS if `peer` asks for it. If that falls back to plain TCP, `peer` is updated.
    async fn connect(&self, peer: &mut Peer) -> Result<Stream, DialError> {
        let mut socket = Socket::connect(peer.address).await?;
        let (Some(connector), Some(name)) = (&self.tls, peer.tls_name.take()) else {
            return Ok(Stream::Plain(socket));
        };
        match request_tls(&mut socket).await? {
            b'S' => match connector.connect(name.clone(), socket).await {
                Ok(stream) => {
                    peer.tls_name = Some(name);
                    Ok(Stream::tls(stream))
                }
                Err(_) if self.allows_plain() => Ok(Stream::Plain(Socket::connect(peer.address).await?)),
                Err(error) => Err(DialError::unreachable(format!("TLS failed: {error}"))),
            },
            b'N' if self.allows_plain() => Ok(Stream::Plain(socket)),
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

/// Whether the server starts a process for a new connection. It answers a request for TLS before it takes any lock.
pub(super) async fn is_answering(address: ServerAddress, login: &Login) -> bool {
    let ask = async { request_tls(&mut Socket::connect(address).await?).await };
    matches!(timeout(step_timeout(login), ask).await, Ok(Ok(_)))
}

/// Reads exactly one byte: anything more that came in the clear must not be taken as encrypted.
async fn request_tls(socket: &mut Socket) -> io::Result<u8> {
    let mut request = Buffer::default();
    startup::ssl_request(&mut request);
    socket.write_all(&request).await?;
    socket.read_u8().await
}

/// A name look-up and an address's first answer get a third of `connect_timeout`, within limits, so that one that
/// hangs leaves time for the next.
pub(super) fn step_timeout(login: &Login) -> Duration {
    let third = |limit: Duration| (limit / 3).clamp(MIN_STEP_TIMEOUT, MAX_STEP_TIMEOUT).min(limit);
    login.route.connect_timeout.get().map_or(MAX_STEP_TIMEOUT, third)
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicBool, Ordering};

    use super::*;
    use crate::config::Route;
    use crate::postgres::auth::Credential;
    use crate::postgres::cluster::Depth;
    use crate::postgres::wire::startup::Startup;

    #[tokio::test]
    async fn a_name_look_up_that_never_returns_times_out_and_the_next_is_used() {
        let address = ServerAddress::Tcp(std::net::SocketAddr::from(([127, 0, 0, 1], 1)));
        let has_hung = AtomicBool::new(false);
        let resolve = move |_| -> Lookup {
            match has_hung.swap(true, Ordering::Relaxed) {
                false => Box::pin(std::future::pending()),
                true => Box::pin(async move { Ok(vec![address, address]) }),
            }
        };
        let dialler = Dialler { resolve: Box::new(resolve), ..Dialler::new(None, ServerTls::default()) };
        let route = Route { connect_timeout: Duration::from_secs(3).into(), ..Route::default() };
        let login = Login { startup: Startup::default(), credential: Credential::None, route, depth: Depth::Nothing };
        let server = Address { host: "db".into(), port: 1 };

        let first = dialler.resolve(&server, &login).await.unwrap_err();
        assert!(matches!(&first, DialError::Unreachable { why, .. } if why == "looking up its name timed out"));
        assert_eq!(dialler.resolve(&server, &login).await.unwrap(), [address]);
    }
}
