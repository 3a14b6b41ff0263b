//! Where the Postgres gateway listens, and who may open its Unix sockets.

use std::net::SocketAddr;

use super::SocketPath;
use crate::config::read::{Node, Setting};

const DEFAULT_PORT: u16 = 6432;
const MAX_ENTRIES: usize = 32;

/// At least one TCP address or Unix socket, and none twice.
#[derive(Clone, Debug, PartialEq)]
pub struct Listen(Vec<Entry>);

#[derive(Clone, Debug, PartialEq)]
enum Entry {
    Tcp(SocketAddr),
    Unix { folder: String, port: Option<u16> },
}

impl Listen {
    pub fn tcp(&self) -> impl Iterator<Item = SocketAddr> {
        self.0.iter().filter_map(|entry| if let Entry::Tcp(address) = entry { Some(*address) } else { None })
    }

    /// As in Postgres, a socket is named for the TCP port. `bound_port` is that port, once the kernel has chosen it.
    pub fn unix(&self, bound_port: Option<u16>) -> impl Iterator<Item = Result<SocketPath, String>> {
        let tcp_port = bound_port.or(self.tcp().next().map(|address| address.port())).unwrap_or(DEFAULT_PORT);
        self.0.iter().filter_map(move |entry| match entry {
            Entry::Unix { folder, port } => Some(SocketPath::new(folder, port.unwrap_or(tcp_port))),
            Entry::Tcp(_) => None,
        })
    }

    fn validate(&self) -> Result<(), String> {
        if !(1..=MAX_ENTRIES).contains(&self.0.len()) {
            return Err(format!("list from 1 to {MAX_ENTRIES} addresses or folders"));
        }
        let (tcp, unix) = (Vec::from_iter(self.tcp()), self.unix(None).collect::<Result<Vec<_>, _>>()?);
        for (index, address) in tcp.iter().enumerate() {
            let clashes = |other: &&SocketAddr| other.is_ipv4() == address.is_ipv4() && overlap(**other, *address);
            if let Some(other) = tcp.iter().take(index).find(clashes) {
                return Err(format!("{other} and {address} overlap; keep only one"));
            }
        }
        match unix.iter().enumerate().find(|(index, path)| unix.iter().take(*index).any(|other| other == *path)) {
            Some((_, path)) => Err(format!("{path} is listed twice; keep only one")),
            None => Ok(()),
        }
    }
}

/// Whether one listener would keep the other from binding.
pub fn overlap(one: SocketAddr, other: SocketAddr) -> bool {
    let shares_address = one.ip() == other.ip() || one.ip().is_unspecified() || other.ip().is_unspecified();
    shares_address && one.port() == other.port() && one.port() != 0
}

impl Default for Listen {
    fn default() -> Self {
        SocketAddr::from(([127, 0, 0, 1], DEFAULT_PORT)).into()
    }
}

impl From<SocketAddr> for Listen {
    fn from(address: SocketAddr) -> Self {
        Self(vec![Entry::Tcp(address)])
    }
}

impl Setting for Listen {
    fn parse(node: &Node) -> Result<Self, String> {
        let listen = Self(super::one_or_more(node)?);
        listen.validate().map(|()| listen)
    }

    fn show(&self) -> String {
        if let [only] = self.0.as_slice() { only.show() } else { self.0.show() }
    }
}

impl Setting for Entry {
    fn parse(node: &Node) -> Result<Self, String> {
        match SocketPath::split(node.string().unwrap_or_default().trim()).transpose()? {
            Some((folder, port)) => Ok(Self::Unix { folder, port }),
            None => <SocketAddr as Setting>::parse(node)
                .map(Self::Tcp)
                .map_err(|fix| format!("{fix}, or the absolute path of a folder for a Unix socket")),
        }
    }

    fn show(&self) -> String {
        match self {
            Self::Tcp(address) => address.show(),
            Self::Unix { folder, port: None } => folder.show(),
            Self::Unix { folder, port: Some(port) } => SocketPath::spell(folder, *port).show(),
        }
    }
}

/// A file's permission bits.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct FileMode(pub u32);

impl Setting for FileMode {
    fn parse(node: &Node) -> Result<Self, String> {
        // A TOML number will not do, because 0o770 and 504 are the same one.
        let digits = node.string().map(|text| text.trim().trim_start_matches("0o"));
        let mode = digits.and_then(|digits| u32::from_str_radix(digits, 8).ok()).filter(|mode| *mode <= 0o777);
        mode.map(Self).ok_or_else(|| r#"write permissions in octal and in quotes, such as "0770""#.into())
    }

    fn show(&self) -> String {
        format!("{:04o}", self.0).show()
    }
}
