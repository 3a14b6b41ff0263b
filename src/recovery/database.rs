//! The database that a URL names, and connecting to it with the timeouts of `[postgres]`.

use std::pin::Pin;
use std::time::Duration;
use std::{fs, io};

use rustls::pki_types::ServerName;
use tokio::net::{TcpStream, UnixStream};
use tokio_postgres::NoTls;
use tokio_postgres::config::{Config, Host, SslMode};
use tokio_postgres::error::SqlState;
use tokio_postgres::tls::{ChannelBinding, TlsConnect, TlsStream};
use tokio_rustls::TlsConnector;

use super::url::Url;
use super::{Fault, Session};
use crate::config::{Address, Route, Settings, Target, fingerprint};
use crate::net::{self, Stream, tls, within};

const DEFAULT_PORT: u16 = 5432;

pub struct Database {
    config: Config,
    tls: Option<TlsConnector>,
    ssl_modes: &'static [SslMode],
    route: Route,
    fingerprint: u64,
}

impl Database {
    /// Reads the certificates that `url` names, and opens no socket. The error says what to write instead.
    pub fn new(url: &str, settings: &Settings) -> Result<Self, String> {
        let Url { mut config, tls, ssl_modes } = url.parse()?;
        let (user, name) = (config.get_user().unwrap_or_default(), name_in(&config));
        let route = settings.postgres.as_ref().map(|it| it.route(user.as_bytes(), name.as_bytes()).clone());
        let route = route.unwrap_or_default();

        let mut options: Vec<_> = (route.bounds().into_iter().map(|bound| (bound.name, bound.timeout)))
            .filter_map(|(name, bound)| Some(format!("-c {name}={}", bound.get()?.as_millis())))
            .collect();
        // Last, so that the URL's own options win.
        options.extend(config.get_options().map(String::from));
        config.options(options.join(" "));
        if config.get_application_name().is_none() {
            config.application_name("riprap");
        }
        let trusted = [&tls.ca, &tls.cert].map(|file| fs::read(file.as_ref()?).ok());
        let fingerprint = fingerprint((options, route.connect_timeout.get(), route.keepalive.get(), trusted));
        let tls = tls::connector(&tls, b"postgresql").map_err(|error| error.to_string())?;
        Ok(Self { config, tls, ssl_modes, route, fingerprint })
    }

    /// A hash of what comes from outside the URL: the timeouts, and the certificates in `sslrootcert` and `sslcert`.
    pub(super) fn fingerprint(&self) -> u64 {
        self.fingerprint
    }

    pub(super) fn name(&self) -> &str {
        name_in(&self.config)
    }

    /// Uses this password, unless the URL has one.
    pub fn or_password(mut self, password: Option<String>) -> Self {
        if let (None, Some(password)) = (self.config.get_password(), password) {
            self.config.password(password);
        }
        self
    }

    /// Connects to the first of the URL's hosts that answers and matches `target`.
    pub async fn connect(&self, target: Target) -> Result<Session, Fault> {
        let (hosts, ports) = (self.config.get_hosts(), self.config.get_ports());
        // Each host has its share, so that a silent one leaves time for the next.
        let share = |budget: Duration| budget.div_f64(hosts.len() as f64);
        let budget = self.config.get_connect_timeout().copied().or(self.route.connect_timeout.get().map(share));
        let mut faults = Vec::new();
        for (index, host) in hosts.iter().enumerate() {
            let port = ports.get(index).or(ports.first()).copied().unwrap_or(DEFAULT_PORT);
            let attempt = within(budget, self.dial(host, port)).await;
            let fault = match attempt {
                Some(Ok(session)) if target == Target::Primary && session.is_standby() => {
                    Fault::lost("it is a standby, and a sweep needs the primary")
                }
                Some(Ok(session)) => return Ok(session),
                Some(Err(fault)) => fault,
                None => Fault::lost("it did not answer within connect_timeout"),
            };
            faults.push(match host {
                Host::Tcp(host) => fault.during(Address { host: host.clone(), port }),
                Host::Unix(folder) => fault.during(folder.display()),
            });
        }
        Err(Fault::all(faults))
    }

    async fn dial(&self, host: &Host, port: u16) -> Result<Session, Fault> {
        let mut config = self.config.clone();
        let host = match host {
            Host::Tcp(host) => host,
            Host::Unix(folder) => {
                let socket = UnixStream::connect(folder.join(format!(".s.PGSQL.{port}"))).await.map_err(Fault::lost)?;
                return Session::new(config.ssl_mode(SslMode::Disable).connect_raw(socket, NoTls).await?).await;
            }
        };
        let mut faults = Vec::new();
        for &mode in self.ssl_modes {
            let socket = TcpStream::connect((&**host, port)).await.map_err(Fault::lost)?;
            net::tune(&socket, self.route.keepalive.get()).map_err(Fault::lost)?;
            let handshake = Handshake { connector: self.tls.clone(), host: host.clone() };
            let error = match config.ssl_mode(mode).connect_raw(socket, handshake).await {
                Ok(opened) => return Session::new(opened).await,
                Err(error) => error,
            };
            // Either TLS itself failed, or pg_hba.conf wants the other way.
            let is_final = error.code().is_some_and(|code| *code != SqlState::INVALID_AUTHORIZATION_SPECIFICATION);
            faults.push(error.into());
            if is_final {
                break;
            }
        }
        Err(Fault::all(faults))
    }
}

/// As in libpq, a URL without a database names that of its user.
fn name_in(config: &Config) -> &str {
    config.get_dbname().or(config.get_user()).unwrap_or_default()
}

/// riprap's TLS set-up, in the shape that tokio-postgres asks for.
struct Handshake {
    connector: Option<TlsConnector>,
    host: String,
}

impl TlsConnect<TcpStream> for Handshake {
    type Stream = Stream;
    type Error = io::Error;
    type Future = Pin<Box<dyn Future<Output = io::Result<Stream>> + Send>>;

    fn connect(self, socket: TcpStream) -> Self::Future {
        Box::pin(async move {
            let connector = self.connector.ok_or(io::ErrorKind::Unsupported)?;
            let name = ServerName::try_from(self.host).map_err(io::Error::other)?;
            Ok(Stream::tls(connector.connect(name, net::Socket::from(socket)).await?))
        })
    }
}

impl TlsStream for Stream {
    fn channel_binding(&self) -> ChannelBinding {
        self.peer_certificate()
            .and_then(tls::end_point)
            .map_or_else(ChannelBinding::none, ChannelBinding::tls_server_end_point)
    }
}
