//! Listening, and the options that every TCP connection gets.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use socket2::{SockRef, TcpKeepalive};
use tokio::net::{TcpListener, TcpSocket, TcpStream};

const BACKLOG: u32 = 4096;
const PROBES: u32 = 3;

pub fn listen(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = if address.is_ipv4() {
        TcpSocket::new_v4()
    } else {
        TcpSocket::new_v6()
    }?;
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    socket.listen(BACKLOG)
}

/// Sends small writes at once, and gives up on a dead peer after twice `keepalive`: one period of
/// quiet, and one of unanswered probes. Unacknowledged data gets the same time.
pub fn tune(stream: &TcpStream, keepalive: Option<Duration>) -> io::Result<()> {
    stream.set_nodelay(true)?;
    let Some(keepalive) = keepalive else {
        return Ok(());
    };
    // The kernel counts in whole seconds, up to this many.
    let whole = |duration: Duration| Duration::from_secs(duration.as_secs().clamp(1, 32_767));
    let probes = TcpKeepalive::new()
        .with_time(whole(keepalive))
        .with_interval(whole(keepalive / PROBES));
    let socket = SockRef::from(stream);
    socket.set_tcp_keepalive(&probes.with_retries(PROBES))?;
    #[cfg(target_os = "linux")]
    socket.set_tcp_user_timeout(Some(whole(keepalive) * 2))?;
    Ok(())
}
