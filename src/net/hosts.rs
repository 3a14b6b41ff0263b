//! What this host knows about addresses: its own, and the names of others. A look-up blocks.

use std::io;
use std::net::IpAddr;

use ipnet::IpNet;
use nix::ifaddrs::getifaddrs;
use nix::sys::socket::SockaddrStorage;

/// The name of `address`, if that name resolves back to it. Whoever owns an address can give it any name.
pub fn confirmed_name(address: IpAddr) -> Option<String> {
    let name = dns_lookup::lookup_addr(&address).ok()?;
    let is_confirmed = dns_lookup::lookup_host(&name).ok()?.any(|found| found == address);
    is_confirmed.then_some(name)
}

/// The address of each network interface, with its subnet.
pub fn interfaces() -> io::Result<Vec<IpNet>> {
    let subnets = getifaddrs()?.filter_map(|interface| {
        let address = ip(interface.address?)?;
        let subnet = interface.netmask.and_then(ip).and_then(|mask| IpNet::with_netmask(address, mask).ok());
        // As in Postgres, an interface without a mask stands for its own address alone.
        Some(subnet.filter(|subnet| subnet.prefix_len() > 0).unwrap_or(address.into()))
    });
    Ok(subnets.collect())
}

fn ip(address: SockaddrStorage) -> Option<IpAddr> {
    address.as_sockaddr_in().map(|it| it.ip().into()).or(address.as_sockaddr_in6().map(|it| it.ip().into()))
}
