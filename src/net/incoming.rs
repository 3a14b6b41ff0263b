//! The connections that arrive on all of one service's listeners.

use std::future::poll_fn;
use std::io;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tokio_util::task::task_tracker::TaskTrackerToken;

use super::{ClientAddress, Listener, Socket, tcp};

pub struct Incoming {
    listeners: Vec<Arc<Listener>>,
    /// The listener that is asked first, so that a busy one cannot starve the others.
    first: usize,
    stop: CancellationToken,
    pending_logins: TaskTracker,
}

impl Incoming {
    /// `pending_logins` tracks the tokens of the connections.
    pub fn new(listeners: Vec<Arc<Listener>>, stop: CancellationToken, pending_logins: TaskTracker) -> Self {
        Self { listeners, first: 0, stop, pending_logins }
    }

    /// `None` once it has been told to stop. Connections that it has not accepted stay in the kernel's queue.
    pub async fn next(&mut self) -> Option<io::Result<(Socket, ClientAddress)>> {
        self.first = (self.first + 1).checked_rem(self.listeners.len()).unwrap_or(0);
        let accept = poll_fn(|cx| {
            let listeners = self.listeners.iter().cycle().skip(self.first).take(self.listeners.len());
            listeners.map(|listener| listener.poll_accept(cx)).find(Poll::is_ready).unwrap_or(Poll::Pending)
        });
        self.stop.run_until_cancelled(accept).await
    }

    /// Keeps a riprap that has been taken over from stopping under a connection that has only just arrived.
    pub fn token(&self) -> TaskTrackerToken {
        self.pending_logins.token()
    }

    /// Whether no other host can connect.
    pub fn is_local_only(&self) -> bool {
        self.listeners.iter().filter_map(|it| it.tcp_address()).all(|it| it.ip().to_canonical().is_loopback())
    }

    /// Sets the options that accepted TCP sockets inherit.
    pub fn tune(&self, keepalive: Option<Duration>) -> io::Result<()> {
        self.listeners.iter().filter(|it| it.tcp_address().is_some()).try_for_each(|it| tcp::tune(it, keepalive))
    }
}
