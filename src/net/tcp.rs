//! Looking names up, and the options that every TCP connection gets.

use std::io;
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::time::Duration;

use socket2::{SockRef, TcpKeepalive};
use tokio::net::TcpStream;

use crate::config::Address;

const PROBES: u32 = 3;

pub async fn resolve(server: Address) -> io::Result<Vec<SocketAddr>> {
    Ok(tokio::net::lookup_host((server.host, server.port)).await?.collect())
}

/// Sends small writes at once, and gives up on a dead peer after twice `keepalive`: one period of
/// quiet, and one of unanswered probes. Unacknowledged data gets the same time.
/// A listener hands all of this down to the sockets that it accepts.
pub fn tune(socket: &impl AsFd, keepalive: Option<Duration>) -> io::Result<()> {
    let options = SockRef::from(socket);
    #[cfg(target_os = "linux")]
    options.set_tcp_user_timeout(user_timeout(keepalive))?;
    match keepalive {
        Some(keepalive) => tune_for_stalls(socket, keepalive),
        None => options.set_tcp_nodelay(true).and(options.set_keepalive(false)),
    }
}

/// As [`tune`], for an accepted socket. If it inherited the right options, this is one system call, not six.
pub fn retune(stream: &TcpStream, keepalive: Option<Duration>) -> io::Result<()> {
    #[cfg(target_os = "linux")]
    if SockRef::from(stream).tcp_user_timeout()? == user_timeout(keepalive) {
        return Ok(());
    }
    tune(stream, keepalive)
}

/// As [`tune`], for a peer that may rightly read nothing for a long time: unsent data has no deadline.
pub fn tune_for_stalls(socket: &impl AsFd, keepalive: Duration) -> io::Result<()> {
    let options = SockRef::from(socket);
    options.set_tcp_nodelay(true)?;
    let probes = TcpKeepalive::new().with_time(whole(keepalive)).with_interval(whole(keepalive / PROBES));
    options.set_tcp_keepalive(&probes.with_retries(PROBES))
}

#[cfg(target_os = "linux")]
fn user_timeout(keepalive: Option<Duration>) -> Option<Duration> {
    keepalive.map(|keepalive| whole(keepalive) * 2)
}

/// The kernel counts in whole seconds, up to a limit.
fn whole(duration: Duration) -> Duration {
    Duration::from_secs(duration.as_secs().clamp(1, 32_767))
}

#[cfg(test)]
mod tests {
    use std::future::poll_fn;

    use super::*;
    use crate::net::{Listener, Socket};

    fn listen() -> Listener {
        Listener::tcp(([127, 0, 0, 1], 0).into(), false).unwrap()
    }

    async fn accept(listener: &Listener) -> TcpStream {
        let Ok((Socket::Tcp(socket), _)) = poll_fn(|cx| listener.poll_accept(cx)).await else { panic!() };
        socket
    }

    #[tokio::test]
    async fn an_accepted_socket_sends_small_writes_at_once() {
        let listener = listen();
        let _client = TcpStream::connect(listener.tcp_address().unwrap()).await.unwrap();
        assert!(accept(&listener).await.nodelay().unwrap());
    }

    #[cfg(target_os = "linux")]
    #[tokio::test]
    async fn an_accepted_socket_ends_up_as_asked_whatever_it_inherited() {
        let periods = [None, Some(Duration::from_secs(30)), Some(Duration::from_secs(600))];
        for (inherited, wanted) in periods.iter().flat_map(|&first| periods.map(|second| (first, second))) {
            let listener = listen();
            tune(&listener, inherited).unwrap();
            let _client = TcpStream::connect(listener.tcp_address().unwrap()).await.unwrap();
            let accepted = accept(&listener).await;
            retune(&accepted, wanted).unwrap();

            let options = SockRef::from(&accepted);
            let probes = options.keepalive().unwrap().then(|| {
                let (quiet, apart) = (options.tcp_keepalive_time(), options.tcp_keepalive_interval());
                (quiet.unwrap(), apart.unwrap() * options.tcp_keepalive_retries().unwrap())
            });
            assert_eq!(probes, wanted.map(|period| (period, period)), "after {inherited:?}");
            assert_eq!(options.tcp_user_timeout().unwrap(), wanted.map(|period| period * 2));
        }
    }
}
