//! The listening sockets that systemd passes to a service, as sd_listen_fds(3) describes.

use std::os::fd::OwnedFd;
use std::{env, io};

use listenfd::ListenFd;

use super::Listener;

pub struct Activated {
    /// Its `FileDescriptorName=`.
    pub name: String,
    socket: OwnedFd,
}

impl Activated {
    /// Changes the environment, so it must be called before any thread is started.
    pub fn take_all() -> io::Result<Vec<Self>> {
        let (mut passed, names) = (ListenFd::from_env(), env::var("LISTEN_FDNAMES").unwrap_or_default());
        let count = passed.len();
        let take = |index| {
            let socket = match passed.take_tcp_listener(index) {
                Ok(listener) => listener.map(OwnedFd::from),
                Err(_) => passed.take_unix_listener(index).ok().flatten().map(OwnedFd::from),
            };
            let is_listening = |socket: &OwnedFd| rustix::net::sockopt::socket_acceptconn(socket).unwrap_or(false);
            let fix =
                || format!("socket {} is not a listening stream socket; use ListenStream= and Accept=no", index + 1);
            let socket = socket.filter(is_listening).ok_or_else(|| io::Error::other(fix()))?;
            Ok(Self { name: names.split(':').nth(index).unwrap_or_default().to_owned(), socket })
        };
        (0..count).map(take).collect()
    }

    pub fn into_listener(self) -> io::Result<Listener> {
        Listener::adopt(self.socket, None, true)
    }
}
