//! Every open socket to a cluster, so that those to a former primary can be ended at once, whoever holds them.

use std::io;
use std::net::Shutdown;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};

use socket2::{SockRef, Socket};

use super::choice::Identity;
use crate::net::Stream;

/// A second descriptor of a connection's socket. The socket closes only once this is dropped too.
pub struct SocketHandle(Arc<Open>);

pub(super) struct WeakHandle(Weak<Open>);

struct Open {
    socket: Socket,
    server: Identity,
    is_retired: AtomicBool,
}

#[derive(Default)]
pub(super) struct Sockets(Vec<WeakHandle>);

impl SocketHandle {
    pub(super) fn new(stream: &Stream, server: Identity) -> io::Result<Self> {
        let socket = SockRef::from(stream.socket()).try_clone()?;
        Ok(Self(Arc::new(Open { socket, server, is_retired: false.into() })))
    }

    pub fn server(&self) -> &Identity {
        &self.0.server
    }

    /// Whether the connection must serve no further transaction.
    #[inline]
    pub fn is_retired(&self) -> bool {
        self.0.is_retired.load(Ordering::Relaxed)
    }

    pub(super) fn retire(&self) {
        self.0.is_retired.store(true, Ordering::Relaxed);
    }

    /// Whoever holds the connection can send nothing more, and finds it lost.
    pub(super) fn end(&self) {
        // This fails only if the connection has ended already.
        let _ = self.0.socket.shutdown(Shutdown::Both);
    }

    pub(super) fn downgrade(&self) -> WeakHandle {
        WeakHandle(Arc::downgrade(&self.0))
    }
}

impl WeakHandle {
    pub fn upgrade(&self) -> Option<SocketHandle> {
        self.0.upgrade().map(SocketHandle)
    }
}

impl Sockets {
    pub fn add(&mut self, handle: &SocketHandle) {
        self.0.retain(|socket| socket.0.strong_count() > 0);
        self.0.push(handle.downgrade());
    }

    pub fn has_any_to(&self, server: &Identity) -> bool {
        self.0.iter().filter_map(WeakHandle::upgrade).any(|open| open.server().is_same_server(server))
    }

    pub fn end_all_but(&self, primary: &Identity) {
        let open = self.0.iter().filter_map(WeakHandle::upgrade);
        open.filter(|open| !open.server().is_same_server(primary)).for_each(|open| open.end());
    }
}
