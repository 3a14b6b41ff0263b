//! Where and as whom to connect, for the raw client, tokio-postgres or a program.

use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::sync::Arc;

use postgres_protocol::authentication::md5_hash;
use postgres_protocol::authentication::sasl::{ChannelBinding, SCRAM_SHA_256, ScramSha256};
use rustls::pki_types::{CertificateDer, pem::PemObject};
use rustls::{ClientConfig, RootCertStore};
use tokio::net::{TcpSocket, UnixStream};
use tokio_rustls::TlsConnector;

use super::frontend::{CANCEL_REQUEST, PROTOCOL_3_0, SSL_REQUEST, frame, opening, sized, text};
use super::{Certificate, Reply, Wire, within};

#[derive(Clone, Copy, Debug)]
pub enum Tls {
    /// After an SSLRequest.
    Requested,
    /// From the first byte.
    Direct,
}

#[derive(Clone)]
pub struct Login {
    pub address: SocketAddr,
    pub user: String,
    pub password: String,
    pub database: String,
    parameters: Vec<(String, String)>,
    version: u32,
    is_direct: bool,
    tls: Option<(Tls, TlsConnector)>,
    socket: Option<PathBuf>,
    source: Option<IpAddr>,
    header: Vec<u8>,
}

impl Login {
    pub fn new(address: SocketAddr, user: &str, password: &str, database: &str) -> Self {
        Self {
            address,
            user: user.into(),
            password: password.into(),
            database: database.into(),
            parameters: Vec::new(),
            version: PROTOCOL_3_0,
            is_direct: false,
            tls: None,
            socket: None,
            source: None,
            header: Vec::new(),
        }
    }

    pub fn user(self, user: &str) -> Self {
        Self { user: user.into(), ..self }
    }

    pub fn password(self, password: &str) -> Self {
        Self { password: password.into(), ..self }
    }

    pub fn database(self, database: &str) -> Self {
        Self { database: database.into(), ..self }
    }

    /// Adds a startup parameter.
    pub fn param(mut self, name: &str, value: &str) -> Self {
        self.parameters.push((name.into(), value.into()));
        self
    }

    pub fn protocol(self, major: u32, minor: u32) -> Self {
        Self { version: major << 16 | minor, ..self }
    }

    /// Uses TLS, and insists on this certificate's authority and the name `localhost`.
    pub fn tls(self, how: Tls, certificate: &Certificate) -> Self {
        let mut roots = RootCertStore::empty();
        roots.add(CertificateDer::from_pem_slice(certificate.ca_pem.as_bytes()).unwrap()).unwrap();
        #[allow(deprecated, reason = "ring has no post-quantum key exchange, which tests do not need")]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let mut config = ClientConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_root_certificates(roots)
            .with_no_client_auth();
        config.alpn_protocols = vec![b"postgresql".into()];
        Self { tls: Some((how, Arc::new(config).into())), ..self }
    }

    /// Connects from this loopback address.
    pub fn source(self, source: impl Into<IpAddr>) -> Self {
        Self { source: Some(source.into()), ..self }
    }

    /// Sends a PROXY header in one write with the startup packet.
    pub fn behind(self, header: impl Into<Vec<u8>>) -> Self {
        Self { header: header.into(), ..self }
    }

    /// Cancels `client`'s statement over a connection like this login's.
    pub async fn cancel(&self, client: &Wire) {
        let mut wire = self.open().await;
        wire.send([&self.header, &opening(CANCEL_REQUEST, &client.greeting.one('K').body)]).await;
        wire.discard_until_closed().await;
    }

    pub fn socket(self, path: PathBuf) -> Self {
        Self { socket: Some(path), ..self }
    }

    /// It reaches the server without riprap.
    pub(super) fn direct(self) -> Self {
        Self { is_direct: true, ..self }
    }

    pub fn url(&self) -> String {
        let Self { user, password, address, database, .. } = self;
        format!("postgres://{user}:{password}@{address}/{database}")
    }

    /// A tokio-postgres connection, without TLS. Startup parameters travel in `options`.
    pub async fn driver(&self) -> tokio_postgres::Client {
        let mut config: tokio_postgres::Config = self.url().parse().unwrap();
        let option = |(name, value): &(String, String)| format!(" -c {name}={}", value.replace(' ', "\\ "));
        if !self.parameters.is_empty() {
            config.options(self.parameters.iter().map(option).collect::<String>());
        }
        let (client, connection) = within("a login", config.connect(tokio_postgres::NoTls)).await.unwrap();
        tokio::spawn(connection);
        client
    }

    /// A raw client that has logged in.
    pub async fn wire(&self) -> Wire {
        let mut wire = self.attempt().await.unwrap_or_else(|reply| panic!("login refused: {reply:?}"));
        if self.is_direct {
            wire.defer_reports();
        }
        wire
    }

    pub async fn wires(&self, count: usize) -> Vec<Wire> {
        let mut clients = Vec::new();
        for _ in 0..count {
            clients.push(self.wire().await);
        }
        clients
    }

    /// All that the server said to a login that must fail.
    pub async fn refusal(&self) -> Reply {
        self.attempt().await.err().expect("the login should have been refused")
    }

    pub async fn attempt(&self) -> Result<Wire, Reply> {
        self.attempt_on(self.open().await).await
    }

    /// Logs in over a connection that is already open.
    pub async fn attempt_on(&self, mut wire: Wire) -> Result<Wire, Reply> {
        wire.send([&self.header, &self.startup()]).await;
        let mut scram = ScramSha256::new(self.password.as_bytes(), ChannelBinding::unsupported());
        while let Some(message) = wire.next().await {
            wire.greeting.0.push(message.clone());
            match message.tag {
                'Z' => return Ok(wire),
                'R' => {
                    let answer = self.answer(message.number(), &message.body[4..], &mut scram);
                    wire.send(answer.map(|body| frame(b'p', body))).await;
                }
                _ => {}
            }
        }
        Err(wire.greeting)
    }

    /// Sends its startup packet, its password in clear and `requests` in one write, and reads nothing.
    pub async fn pipeline(&self, requests: &[Vec<u8>]) -> Wire {
        let mut wire = self.open().await;
        wire.send([self.startup(), frame(b'p', text(&self.password)), requests.concat()]).await;
        wire
    }

    pub fn startup(&self) -> Vec<u8> {
        let mut body = [text("user"), text(&self.user), text("database"), text(&self.database)].concat();
        for (name, value) in &self.parameters {
            body.extend([text(name), text(value)].concat());
        }
        opening(self.version, &text(body))
    }

    /// Whether a server that may not be listening yet lets this login in over its socket.
    pub(super) async fn is_accepted(&self) -> bool {
        match UnixStream::connect(self.socket.as_ref().unwrap()).await {
            Ok(stream) => self.attempt_on(Wire::over(stream, self.address)).await.is_ok(),
            Err(_) => false,
        }
    }

    /// Connects, with TLS if it was asked for, and sends no startup packet yet.
    pub async fn open(&self) -> Wire {
        if let Some(socket) = &self.socket {
            return Wire::over(UnixStream::connect(socket).await.unwrap(), self.address);
        }
        let mut wire = match self.source {
            None => Wire::open(self.address).await,
            Some(source) => {
                let socket = TcpSocket::new_v4().unwrap();
                socket.bind((source, 0).into()).unwrap();
                Wire::over(socket.connect(self.address).await.unwrap(), self.address)
            }
        };
        let Some((how, connector)) = &self.tls else {
            return wire;
        };
        if let Tls::Requested = how {
            wire.send([opening(SSL_REQUEST, &[])]).await;
            assert_eq!(wire.byte().await, 'S', "TLS was refused");
        }
        let handshake = connector.connect("localhost".try_into().unwrap(), wire.stream);
        Wire::over(within("a TLS handshake", handshake).await.unwrap(), self.address)
    }

    fn answer(&self, method: u32, challenge: &[u8], scram: &mut ScramSha256) -> Option<Vec<u8>> {
        let (user, password) = (self.user.as_bytes(), self.password.as_bytes());
        match method {
            0 => None,
            3 => Some(text(password)),
            5 => Some(text(md5_hash(user, password, challenge.try_into().unwrap()))),
            10 => Some([text(SCRAM_SHA_256), sized(scram.message())].concat()),
            11 => {
                scram.update(challenge).unwrap();
                Some(scram.message().into())
            }
            12 => {
                scram.finish(challenge).expect("the server's proof");
                None
            }
            _ => panic!("unknown authentication method {method}"),
        }
    }
}
