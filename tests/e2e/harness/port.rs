//! Loopback ports that nothing else takes, even while their server is down.

use std::iter;
use std::net::{Ipv4Addr, SocketAddr, UdpSocket};
use std::ops::Range;

use socket2::{Domain, Socket, Type};

/// Below those that the kernel gives to outgoing connections and to binds of port 0.
const NUMBERS: Range<u16> = 20_000..32_768;

/// A TCP port that refuses connections until a server listens there. Holding the UDP port of the
/// same number keeps other tests off it, also those of another process.
pub struct Port(UdpSocket);

impl Port {
    pub fn reserve() -> Self {
        let claim = |number| {
            let socket = UdpSocket::bind((Ipv4Addr::LOCALHOST, number)).ok()?;
            is_free(socket.local_addr().ok()?).then_some(Self(socket))
        };
        iter::repeat_with(|| fastrand::u16(NUMBERS)).take(1000).find_map(claim).expect("a free port")
    }

    pub fn address(&self) -> SocketAddr {
        self.0.local_addr().unwrap()
    }
}

/// It does not listen: a child forked by another thread would keep the listener until its exec.
fn is_free(address: SocketAddr) -> bool {
    let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
    socket.set_reuse_address(true).unwrap();
    socket.bind(&address.into()).is_ok()
}
