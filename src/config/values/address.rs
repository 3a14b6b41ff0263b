//! A server's host and port, kept unresolved so that each dial looks the name up again.

use std::fmt;
use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::str::FromStr;

use super::{Listen, SocketPath};
use crate::config::read::{Node, Section, Setting};

const POSTGRES_PORT: u16 = 5432;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Address {
    /// A name or an IP address, without brackets. As in libpq, an absolute path is the folder of a Unix socket.
    pub host: String,
    pub port: u16,
}

impl Address {
    pub fn is_unix(&self) -> bool {
        self.host.starts_with('/')
    }

    /// The path, if this is a Unix socket.
    pub fn socket_path(&self) -> Option<Result<SocketPath, String>> {
        self.is_unix().then(|| SocketPath::new(&self.host, self.port))
    }

    /// Whether dialling this is sure to reach a socket of this machine bound to `listen`.
    fn is(&self, listen: SocketAddr) -> bool {
        let ip = match self.host.as_str() {
            "localhost" => Ok([127, 0, 0, 1].into()),
            host => host.parse::<IpAddr>(),
        };
        self.port == listen.port()
            && ip.is_ok_and(|ip| ip == listen.ip() || ip.is_loopback() && listen.ip().is_unspecified())
    }
}

impl From<SocketAddr> for Address {
    fn from(address: SocketAddr) -> Self {
        Self { host: address.ip().to_string(), port: address.port() }
    }
}

impl FromStr for Address {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const SHAPE: &str = r#"write HOST:PORT, such as "db.internal:5432" or "[::1]:5432""#;
        if text.contains("://") {
            return Err("write only HOST:PORT, not a URL");
        }
        let (host, port) = text.rsplit_once(':').ok_or(SHAPE)?;
        let is_name =
            |host: &str| !host.is_empty() && host.bytes().all(|b| b.is_ascii_alphanumeric() || b"-._".contains(&b));
        let host = match host.strip_prefix('[').and_then(|host| host.strip_suffix(']')) {
            Some(ip) if ip.parse::<Ipv6Addr>().is_ok() => ip,
            None if is_name(host) => host,
            _ => return Err(SHAPE),
        };
        match port.parse() {
            Ok(port @ 1..) => Ok(Self { host: host.to_owned(), port }),
            _ => Err("write a port from 1 to 65535 after the colon"),
        }
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.is_unix() {
            f.write_str(&SocketPath::spell(&self.host, self.port))
        } else if self.host.contains(':') {
            write!(f, "[{}]:{}", self.host, self.port)
        } else {
            write!(f, "{}:{}", self.host, self.port)
        }
    }
}

impl Setting for Address {
    fn parse(node: &Node) -> Result<Self, String> {
        let text = node.string().unwrap_or_default().trim();
        let Some((host, port)) = SocketPath::split(text).transpose()? else { return Ok(text.parse()?) };
        let port = port.unwrap_or(POSTGRES_PORT);
        SocketPath::new(&host, port).map(|_| Self { host, port })
    }

    fn show(&self) -> String {
        self.to_string().show()
    }
}

/// For a setting whose addresses are not those of Postgres servers.
pub fn ensure_tcp(section: &mut Section, key: &str, addresses: &[Address]) {
    section.ensure(!addresses.iter().any(Address::is_unix), key, "write HOST:PORT; only Postgres has Unix sockets");
}

/// Checks the `servers` of a section that listens on `listen`.
pub fn ensure_servers(section: &mut Section, servers: &[Address], listen: &Listen) {
    section.ensure(!servers.is_empty(), "servers", "name at least one server");
    let is_own = |server: &&Address| {
        listen.tcp().any(|own| server.is(own)) || listen.unix(None).any(|own| server.socket_path() == Some(own))
    };
    if let Some(own) = servers.iter().find(is_own) {
        section.reject("servers", format!("riprap itself listens on {own}; name the real server, or change listen"));
    }
}
