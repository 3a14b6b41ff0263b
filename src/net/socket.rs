//! Listening, looking names up, and the options that every TCP connection gets.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use socket2::{SockRef, TcpKeepalive};
use tokio::net::{TcpListener, TcpSocket, TcpStream};

use crate::config::Address;

const BACKLOG: u32 = 4096;
const PROBES: u32 = 3;

pub fn listen(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    // Accepted sockets inherit it, which covers a login until its socket is tuned.
    socket.set_nodelay(true)?;
    socket.bind(address)?;
    socket.listen(BACKLOG)
}

pub async fn resolve(server: Address) -> io::Result<Vec<SocketAddr>> {
    Ok(tokio::net::lookup_host((server.host, server.port)).await?.collect())
}

/// Sends small writes at once, and gives up on a dead peer after twice `keepalive`: one period of
/// quiet, and one of unanswered probes. Unacknowledged data gets the same time.
pub fn tune(stream: &TcpStream, keepalive: Option<Duration>) -> io::Result<()> {
    let Some(keepalive) = keepalive else {
        return stream.set_nodelay(true);
    };
    #[cfg(target_os = "linux")]
    SockRef::from(stream).set_tcp_user_timeout(Some(whole(keepalive) * 2))?;
    tune_for_stalls(stream, keepalive)
}

/// As [`tune`], for a peer that may rightly read nothing for a long time: unsent data has no deadline.
pub fn tune_for_stalls(stream: &TcpStream, keepalive: Duration) -> io::Result<()> {
    stream.set_nodelay(true)?;
    let probes = TcpKeepalive::new().with_time(whole(keepalive)).with_interval(whole(keepalive / PROBES));
    SockRef::from(stream).set_tcp_keepalive(&probes.with_retries(PROBES))
}

/// The kernel counts in whole seconds, up to a limit.
fn whole(duration: Duration) -> Duration {
    Duration::from_secs(duration.as_secs().clamp(1, 32_767))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn an_accepted_socket_sends_small_writes_at_once() {
        let listener = listen(([127, 0, 0, 1], 0).into()).unwrap();
        let _client = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
        assert!(listener.accept().await.unwrap().0.nodelay().unwrap());
    }
}
