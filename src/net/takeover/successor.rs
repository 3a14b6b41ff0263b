//! The riprap that takes over, as the running one sees it.

use std::future::poll_fn;
use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use tokio::io::AsyncReadExt;
use tokio::net::{UnixListener, UnixStream};
use tokio::time::sleep;
use tracing::warn;

use super::{Offered, READY, Reply, channel, socket_name};
use crate::net::Listener;

/// After a failure, which any local user can cause.
const PAUSE: Duration = Duration::from_millis(100);

/// Where successors connect.
pub struct TakeoverListener(Vec<UnixListener>);

impl TakeoverListener {
    /// A failure is only logged, because riprap can serve without this.
    pub fn bind(listeners: &[Arc<Listener>]) -> Self {
        let bind = |listener: &Arc<Listener>| {
            let failed = |error: &_| warn!(address = %listener, %error, "--takeover will not find this listener");
            channel::bind(&socket_name(listener.id())).inspect_err(failed).ok()
        };
        Self(listeners.iter().filter_map(bind).collect())
    }

    /// The next process of the same user that asks to take over.
    pub async fn accept(&self) -> Successor {
        loop {
            let accepted =
                poll_fn(|cx| self.0.iter().map(|it| it.poll_accept(cx)).find(Poll::is_ready).unwrap_or(Poll::Pending));
            match accepted.await.and_then(|(stream, _)| channel::check_user(&stream).map(|()| stream)) {
                Ok(stream) => return Successor(stream),
                Err(error) => warn!(%error, "refused a takeover"),
            }
            sleep(PAUSE).await;
        }
    }
}

/// Dropping it after an offer that it took tells it that this process has stopped accepting.
pub struct Successor(UnixStream);

impl Successor {
    pub fn pid(&self) -> Option<i32> {
        channel::peer_pid(&self.0)
    }

    pub async fn refuse(mut self, why: &str) {
        let _ = channel::send(&mut self.0, &Reply::Refusal(why.to_owned()), &[]).await;
    }

    /// Succeeds once the successor is accepting. There is no timeout, since a successor that was only slow would
    /// then serve beside this process for ever.
    pub async fn offer(&mut self, listeners: &[Arc<Listener>], cancel_sockets: Vec<String>) -> io::Result<()> {
        let describe = |it: &Arc<Listener>| Offered { id: it.id().clone(), is_from_systemd: it.is_from_systemd() };
        let offer = Reply::Offer { listeners: listeners.iter().map(describe).collect(), cancel_sockets };
        channel::send(&mut self.0, &offer, &Vec::from_iter(listeners.iter().map(AsFd::as_fd))).await?;
        match self.0.read_u8().await {
            Ok(READY) => Ok(()),
            _ => Err(io::Error::other("the new riprap did not start")),
        }
    }
}
