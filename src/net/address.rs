//! Where a client connects from, and where a server is reached.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::{fmt, io};

use serde::{Serialize, Serializer};

use crate::config::{Address, SocketPath};

/// Behind a load balancer that sends a PROXY header, this is the address in the header.
///
/// It is shown as the IP address alone, or as `unix`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ClientAddress {
    /// `ip` is never an IPv4-mapped IPv6 address.
    Ip { ip: IpAddr, port: u16 },
    /// `uid` is the user that the client's process ran as when it connected.
    Unix { uid: u32 },
}

impl ClientAddress {
    pub fn ip(self) -> Option<IpAddr> {
        if let Self::Ip { ip, .. } = self { Some(ip) } else { None }
    }

    pub fn port(self) -> Option<u16> {
        if let Self::Ip { port, .. } = self { Some(port) } else { None }
    }

    pub fn uid(self) -> Option<u32> {
        if let Self::Unix { uid } = self { Some(uid) } else { None }
    }

    /// Whether the client is on loopback or on a Unix socket.
    pub fn is_local(self) -> bool {
        self.host().is_loopback()
    }

    /// The address of the client's host. An application on a Unix socket reaches the AMQP listener from loopback.
    pub fn host(self) -> IpAddr {
        self.ip().unwrap_or(Ipv4Addr::LOCALHOST.into())
    }
}

impl From<SocketAddr> for ClientAddress {
    fn from(address: SocketAddr) -> Self {
        Self::Ip { ip: address.ip().to_canonical(), port: address.port() }
    }
}

impl fmt::Display for ClientAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Ip { ip, .. } => ip.fmt(f),
            Self::Unix { .. } => f.pad("unix"),
        }
    }
}

impl Serialize for ClientAddress {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

/// One of the places to which a server's [`Address`] leads.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum ServerAddress {
    Tcp(SocketAddr),
    Unix(SocketPath),
}

impl ServerAddress {
    pub async fn resolve(server: Address) -> io::Result<Vec<Self>> {
        match server.socket_path() {
            Some(path) => Ok(vec![Self::Unix(path.map_err(io::Error::other)?)]),
            None => Ok(super::resolve(server).await?.into_iter().map(Self::Tcp).collect()),
        }
    }

    pub fn is_unix(&self) -> bool {
        matches!(self, Self::Unix(_))
    }
}

impl From<SocketAddr> for ServerAddress {
    fn from(address: SocketAddr) -> Self {
        Self::Tcp(address)
    }
}

impl fmt::Display for ServerAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tcp(address) => address.fmt(f),
            Self::Unix(path) => path.fmt(f),
        }
    }
}

impl Serialize for ServerAddress {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}
