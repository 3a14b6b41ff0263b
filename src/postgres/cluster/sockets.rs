//! Every open socket to a cluster, so that those to a former primary can be ended at once, whoever holds them.

use std::io;
use std::net::Shutdown;
use std::sync::{Arc, Weak};

use socket2::{SockRef, Socket};

use super::choice::Identity;
use crate::net::Stream;

/// A second descriptor of a connection's socket. The socket closes only once this is dropped too.
pub struct SocketHandle(Arc<(Socket, Identity)>);

#[derive(Default)]
pub(super) struct Sockets(Vec<Weak<(Socket, Identity)>>);

impl SocketHandle {
    pub(super) fn new(stream: &Stream, server: Identity) -> io::Result<Self> {
        Ok(Self(Arc::new((SockRef::from(stream.socket()).try_clone()?, server))))
    }

    pub fn server(&self) -> &Identity {
        &self.0.1
    }
}

impl Sockets {
    pub fn add(&mut self, handle: &SocketHandle) {
        self.0.retain(|socket| socket.strong_count() > 0);
        self.0.push(Arc::downgrade(&handle.0));
    }

    pub fn has_any_to(&self, server: &Identity) -> bool {
        self.0.iter().filter_map(Weak::upgrade).any(|open| open.1.is_same_server(server))
    }

    /// Whoever holds a connection to another server can send nothing more, and finds the connection lost.
    pub fn end_all_but(&self, primary: &Identity) {
        for open in self.0.iter().filter_map(Weak::upgrade).filter(|open| !open.1.is_same_server(primary)) {
            // This fails only if the connection has ended already.
            let _ = open.0.shutdown(Shutdown::Both);
        }
    }
}
