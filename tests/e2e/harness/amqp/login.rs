//! Who connects, where and how, and the handshake that follows.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::Arc;

use amq_protocol::protocol::connection;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use rustls::{ClientConfig, RootCertStore};
use tokio::net::TcpSocket;
use tokio_rustls::TlsConnector;

use super::{AMQPValue, Client, Method, User, table};
use crate::harness::{Certificate, Riprap, within};

/// What RabbitMQ's own clients advertise.
const CAPABILITIES: [&str; 5] = [
    "authentication_failure_close",
    "basic.nack",
    "connection.blocked",
    "consumer_cancel_notify",
    "publisher_confirms",
];

#[derive(Clone)]
pub struct Login {
    pub address: SocketAddr,
    pub user: String,
    pub password: String,
    pub virtual_host: String,
    pub frame_max: u32,
    /// In seconds. The client sends heartbeats only when told to.
    pub heartbeat: u16,
    pub capabilities: Vec<&'static str>,
    /// The loopback address that the client comes from.
    pub source: IpAddr,
    pub tls: Option<TlsConnector>,
    /// A PROXY header.
    pub header: Vec<u8>,
}

impl Login {
    pub fn new(address: SocketAddr) -> Self {
        Self {
            address,
            user: User::App.name().into(),
            password: User::App.password(),
            virtual_host: "/".into(),
            frame_max: 128 * 1024,
            heartbeat: 0,
            capabilities: CAPABILITIES.into(),
            source: Ipv4Addr::LOCALHOST.into(),
            tls: None,
            header: Vec::new(),
        }
    }

    pub fn at(&self, address: impl Into<SocketAddr>) -> Self {
        Self { address: address.into(), ..self.clone() }
    }

    pub fn via(&self, riprap: &Riprap) -> Self {
        self.at(riprap.address)
    }

    pub fn user(&self, user: User) -> Self {
        Self { user: user.name().into(), password: user.password(), ..self.clone() }
    }

    /// A client that is never sent `connection.blocked`, which riprap does during an outage, and whenever
    /// the broker takes more than a second to read what was published.
    pub fn without_blocked_notices(&self) -> Self {
        let mut login = self.clone();
        login.capabilities.retain(|capability| *capability != "connection.blocked");
        login
    }

    pub fn trusting(self, certificate: &Certificate) -> Self {
        let mut roots = RootCertStore::empty();
        let authority = CertificateDer::from_pem_slice(certificate.ca_pem.as_bytes());
        roots.add(authority.unwrap()).unwrap();
        #[allow(deprecated, reason = "ring has no post-quantum key exchange, which tests do not need")]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let config = ClientConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_root_certificates(roots)
            .with_no_client_auth();
        Self { tls: Some(Arc::new(config).into()), ..self }
    }

    pub fn url(&self) -> String {
        let host = self.virtual_host.replace('/', "%2F");
        format!("amqp://{}:{}@{}/{host}", self.user, self.password, self.address)
    }

    /// A client that has logged in and opened channel 1.
    pub async fn client(&self) -> Client {
        let attempt = self.attempt().await;
        let mut client = attempt.unwrap_or_else(|close| panic!("login refused: {close:?}"));
        client.open_channel(1).await;
        client
    }

    /// What the server said to a login that must fail, unless it just hung up.
    pub async fn refusal(&self) -> Option<connection::Close> {
        self.attempt().await.err().expect("the login should have been refused")
    }

    pub async fn attempt(&self) -> Result<Client, Option<connection::Close>> {
        let mut client = self.connect().await;
        client.write(&[&self.header[..], b"AMQP\0\0\x09\x01"].concat()).await;
        client.greeting = step(&mut client).await?;
        let offered = self.capabilities.iter().map(|&name| (name, AMQPValue::Boolean(true)));
        client
            .send(connection::StartOk {
                client_properties: table([
                    ("capabilities", AMQPValue::FieldTable(table(offered))),
                    ("connection_name", super::text("tests")),
                ]),
                mechanism: "PLAIN".into(),
                response: format!("\0{}\0{}", self.user, self.password).into(),
                locale: "en_US".into(),
            })
            .await;
        let tune: connection::Tune = step(&mut client).await?;
        client.frame_max = self.frame_max as usize;
        client
            .send(connection::TuneOk {
                channel_max: tune.channel_max,
                frame_max: self.frame_max,
                heartbeat: self.heartbeat,
            })
            .await;
        let virtual_host = self.virtual_host.as_str().into();
        client.send(connection::Open { virtual_host }).await;
        let connection::OpenOk {} = step(&mut client).await?;
        Ok(client)
    }

    /// A client that has sent no AMQP yet.
    pub async fn connect(&self) -> Client {
        let socket = TcpSocket::new_v4().unwrap();
        socket.bind((self.source, 0).into()).unwrap();
        let stream = within("a connection", socket.connect(self.address)).await.unwrap();
        stream.set_nodelay(true).unwrap();
        let Some(tls) = &self.tls else {
            return Client::over(Box::new(stream));
        };
        let handshake = tls.connect(self.address.ip().into(), stream);
        Client::over(Box::new(within("a TLS handshake", handshake).await.unwrap()))
    }
}

async fn step<M: Method>(client: &mut Client) -> Result<M, Option<connection::Close>> {
    let method = client.answer().await.ok_or(None)?;
    M::from_class(&method).ok_or_else(|| {
        let close = connection::Close::from_class(&method);
        Some(close.unwrap_or_else(|| panic!("{method:?} in the handshake")))
    })
}
