//! A set of IP address ranges.

use std::net::IpAddr;
use std::sync::Arc;

use ipnet::{IpNet, Ipv4Net};

use crate::config::read::{Node, Setting};

/// Cheap to clone.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Ranges(Arc<[IpNet]>);

impl Ranges {
    pub fn contains(&self, ip: IpAddr) -> bool {
        self.0.iter().any(|range| range.contains(&ip.to_canonical()))
    }
}

impl Setting for Ranges {
    fn parse(node: &Node) -> Result<Self, String> {
        super::one_or_more(node).map(|ranges| Self(ranges.into()))
    }

    fn show(&self) -> String {
        self.0.to_vec().show()
    }
}

impl Setting for IpNet {
    fn parse(node: &Node) -> Result<Self, String> {
        let text = node.string().unwrap_or_default().trim();
        let range = text.parse().ok().or_else(|| text.parse::<IpAddr>().ok().map(Self::from));
        let range = range.ok_or(r#"write an IP address or a range, such as "10.0.0.7", "10.0.0.0/8" or "fd00::/8""#)?;
        // Clients' addresses are never IPv4-mapped, so such a range would match nobody.
        Ok(match (range, range.addr().to_canonical(), range.prefix_len().checked_sub(96)) {
            (Self::V6(_), IpAddr::V4(ip), Some(length)) => Ipv4Net::new(ip, length).map_or(range, Self::V4),
            _ => range,
        })
    }

    fn show(&self) -> String {
        self.to_string().show()
    }
}
