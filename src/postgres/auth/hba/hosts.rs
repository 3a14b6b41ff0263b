//! A rule's address field.

use std::net::IpAddr;

use ipnet::IpNet;

use super::client::{Facts, Missing};
use super::tokens::Token;

#[derive(Debug)]
pub enum Hosts {
    All,
    SameHost,
    SameNet,
    /// Postgres takes any bits for a mask, so this need not be a subnet.
    Masked {
        address: IpAddr,
        mask: IpAddr,
    },
    /// In lower case. A leading dot makes it a suffix.
    Named(String),
}

impl Hosts {
    /// `next` gives the following field, which may be the mask.
    pub fn parse(token: &Token, next: impl FnOnce() -> Result<Token, String>) -> Result<Self, String> {
        match token.unquoted() {
            Some(b"all") => return Ok(Self::All),
            Some(b"samehost") => return Ok(Self::SameHost),
            Some(b"samenet") => return Ok(Self::SameNet),
            _ => {}
        }
        let text = token.text();
        let (host, bits) = text.split_once('/').map_or((&*text, None), |(host, bits)| (host, Some(bits)));
        // Postgres compares no IPv6 zone.
        let address = host.split('%').next().and_then(|address| address.parse().ok());
        match (address, bits) {
            (Some(address), Some(bits)) => {
                let subnet = bits.parse().ok().and_then(|bits| IpNet::new(address, bits).ok());
                let subnet = subnet.ok_or_else(|| format!("invalid CIDR mask in address {text:?}"))?;
                Ok(Self::Masked { address, mask: subnet.netmask() })
            }
            (Some(address), None) => match next().ok().and_then(|mask| mask.text().parse::<IpAddr>().ok()) {
                Some(mask) if mask.is_ipv4() == address.is_ipv4() => Ok(Self::Masked { address, mask }),
                Some(_) => Err("the address and its mask are not both IPv4 or both IPv6".into()),
                None => {
                    Err(format!("the address {text:?} has no valid mask; for one host, write {}", IpNet::from(address)))
                }
            },
            (None, None) if is_host_name(host) => Ok(Self::Named(host.to_ascii_lowercase())),
            (None, _) => Err(format!("invalid address {text:?}; write a range such as 10.0.0.0/8, or a host name")),
        }
    }

    pub fn matches(&self, client: IpAddr, facts: &Facts) -> Result<bool, Missing> {
        let interfaces = || facts.interfaces.as_ref().map(|all| all.iter()).ok_or(Missing::Interfaces);
        Ok(match self {
            Self::All => true,
            Self::SameHost => interfaces()?.any(|interface| interface.addr() == client),
            Self::SameNet => interfaces()?.any(|interface| interface.contains(&client)),
            Self::Masked { address, mask } => {
                address.is_ipv4() == client.is_ipv4() && (bits(*address) ^ bits(client)) & bits(*mask) == 0
            }
            Self::Named(name) => {
                let actual = facts.host_name.as_ref().ok_or(Missing::HostName(client))?;
                let actual = actual.as_deref().map(str::to_ascii_lowercase);
                actual
                    .is_some_and(|actual| if name.starts_with('.') { actual.ends_with(name) } else { actual == *name })
            }
        })
    }

    /// PgBouncer knows no names, and matches nobody if the address has bits outside its mask.
    pub fn is_read_alike_by_pgbouncer(&self) -> bool {
        match self {
            Self::All => true,
            Self::Masked { address, mask } => bits(*address) & !bits(*mask) == 0,
            Self::SameHost | Self::SameNet | Self::Named(_) => false,
        }
    }
}

fn bits(address: IpAddr) -> u128 {
    match address {
        IpAddr::V4(address) => address.to_bits().into(),
        IpAddr::V6(address) => address.to_bits(),
    }
}

/// A mistyped address must not pass for a name, which would never match.
fn is_host_name(text: &str) -> bool {
    text.chars().all(|character| character.is_ascii_alphanumeric() || "-_.".contains(character))
        && text.chars().any(|character| character.is_ascii_alphabetic())
}
