//! Finding a broker that answers, among `servers` and their addresses.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use futures_util::future::select_ok;
use parking_lot::Mutex;
use rustls::pki_types::ServerName;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::TlsConnector;

use super::{Error, FrameStream};
use crate::amqp::wire::{Method, PROTOCOL_HEADER};
use crate::config::{Address, ServerTls};
use crate::health::Unreachable;
use crate::net::tls::{self, TlsError};
use crate::net::{self, Socket, Stream};

/// TCP keep-alive, for peers without heartbeats.
pub const KEEPALIVE: Duration = Duration::from_secs(30);
/// For the DNS look-up, and for each address's `connection.start`.
const DIAL_TIMEOUT: Duration = Duration::from_secs(5);
/// A proxy that cannot reach its broker hangs up within this time.
const HANG_UP_WAIT: Duration = Duration::from_millis(100);

type Reason = Box<dyn std::error::Error + Send + Sync>;

pub struct Dialler(Mutex<Arc<Brokers>>);

struct Brokers {
    servers: Vec<Address>,
    tls: Option<TlsConnector>,
    /// The server that answered last is tried first.
    latest: AtomicUsize,
}

impl Dialler {
    pub fn new(servers: Vec<Address>, tls: &ServerTls) -> Result<Self, TlsError> {
        let brokers = Brokers { servers, tls: tls::connector(tls, b"")?, latest: AtomicUsize::new(0) };
        Ok(Self(Mutex::new(Arc::new(brokers))))
    }

    /// Takes over `other`'s servers and TLS settings.
    pub fn replace(&self, other: Self) {
        let (mut old, new) = (self.0.lock(), other.0.into_inner());
        let latest = old.servers.get(old.latest.load(Relaxed));
        new.latest.store(new.servers.iter().position(|it| Some(it) == latest).unwrap_or(0), Relaxed);
        *old = new;
    }

    pub fn servers(&self) -> Vec<Address> {
        self.0.lock().servers.clone()
    }

    /// Tries each server once. The stream's current frame is `connection.start`.
    pub async fn dial(&self) -> Result<(Address, FrameStream), Error> {
        let brokers = self.0.lock().clone();
        let mut failures = Vec::new();
        let servers = brokers.servers.iter().enumerate().cycle();
        for (index, server) in servers.skip(brokers.latest.load(Relaxed)).take(brokers.servers.len()) {
            match brokers.dial_server(server).await {
                Ok(stream) => {
                    brokers.latest.store(index, Relaxed);
                    return Ok((server.clone(), stream));
                }
                Err(why) => failures.push(format!("{server}: {why}")),
            }
        }
        Err(Error::Unreachable(failures.join("; ")))
    }

    /// Checks without a login that `only`, or else any server, answers. A broker logs each connection that sends it
    /// anything, so one that `was_up` is asked for `connection.start` only if it fails a check that sends nothing.
    pub async fn ping(&self, only: Option<Address>, was_up: bool) -> Result<(), Unreachable> {
        let brokers = &*self.0.lock().clone();
        let servers = only.filter(|it| brokers.servers.contains(it)).map_or(brokers.servers.clone(), |it| vec![it]);
        let ping = |server: Address| async move {
            let addresses = net::resolve(server.clone()).await.map_err(|error| error.to_string())?;
            if addresses.is_empty() {
                return Err("its name has no address".to_owned());
            }
            let ping = |address| Box::pin(brokers.ping(&server, address, was_up));
            select_ok(addresses.into_iter().map(ping)).await.map(drop).map_err(|why| why.to_string())
        };
        Unreachable::unless_any(servers.into_iter().map(|server| (server.to_string(), ping(server)))).await
    }
}

impl Brokers {
    async fn ping(&self, server: &Address, address: SocketAddr, was_up: bool) -> Result<(), Reason> {
        if was_up {
            let mut tcp = TcpStream::connect(address).await?;
            if timeout(HANG_UP_WAIT, tcp.read_u8()).await.is_err() && tcp.shutdown().await.is_ok() {
                // The kernel accepts connections for a broker that has stopped, but only the broker closes them.
                let _ = tcp.read_u8().await;
                return Ok(());
            }
        }
        self.connect(server, address).await.map(drop)
    }

    async fn dial_server(&self, server: &Address) -> Result<FrameStream, Reason> {
        let lookup = timeout(DIAL_TIMEOUT, net::resolve(server.clone())).await;
        let mut failure = "its name has no address".into();
        for address in lookup.map_err(|_| "looking up its name timed out")?? {
            failure = match timeout(DIAL_TIMEOUT, self.connect(server, address)).await {
                Ok(Ok(stream)) => return Ok(stream),
                Ok(Err(why)) => why,
                Err(_) => "it did not answer".into(),
            };
        }
        Err(failure)
    }

    async fn connect(&self, server: &Address, address: SocketAddr) -> Result<FrameStream, Reason> {
        let tcp = TcpStream::connect(address).await?;
        net::tune_for_stalls(&tcp, KEEPALIVE)?;
        let stream = match &self.tls {
            None => Stream::Plain(tcp.into()),
            Some(connector) => {
                let secured = connector.connect(ServerName::try_from(server.host.clone())?, Socket::from(tcp)).await;
                Stream::tls(secured.map_err(|error| format!("TLS failed: {error}"))?)
            }
        };
        let mut stream = FrameStream::new(stream);
        stream.output.push(PROTOCOL_HEADER);
        match stream.next_method().await {
            Ok(Method::Start { .. }) => Ok(stream),
            _ => Err("it did not answer in AMQP 0-9-1; check its port, and whether it wants TLS".into()),
        }
    }
}
