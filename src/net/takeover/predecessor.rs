//! The running riprap, as the one that takes over sees it.

use std::io::{self, ErrorKind};
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::time::timeout;

use super::{READY, Reply, channel, socket_name};
use crate::net::{Listener, ListenerId};

const ANSWER_TIMEOUT: Duration = Duration::from_secs(10);

/// Dropping it leaves the predecessor serving.
pub struct Predecessor {
    stream: UnixStream,
    listeners: Vec<Listener>,
    cancel_sockets: Vec<String>,
}

impl Predecessor {
    /// The riprap that has any of these listeners, with copies of all of its listeners.
    pub async fn find(ids: &[ListenerId]) -> io::Result<Option<Self>> {
        for id in ids {
            if let Some(stream) = channel::connect(&socket_name(id)).await? {
                return Self::read_offer(stream).await.map(Some);
            }
        }
        Ok(None)
    }

    async fn read_offer(mut stream: UnixStream) -> io::Result<Self> {
        let silent = |_| io::Error::other("it did not answer; it may be stopped, or busy with another takeover");
        let reply = timeout(ANSWER_TIMEOUT, channel::receive(&mut stream)).await.map_err(silent)?;
        let (reply, descriptors) = reply.map_err(|error| match error.kind() {
            ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset => {
                io::Error::other("it is stopping, or another riprap has just taken over; try again")
            }
            _ => error,
        })?;
        match reply {
            Reply::Refusal(why) => Err(io::Error::other(why)),
            Reply::Offer { listeners, cancel_sockets } => {
                let listeners = descriptors.into_iter().zip(listeners);
                let listeners = listeners.map(|(socket, it)| Listener::adopt(socket, Some(it.id), it.is_from_systemd));
                Ok(Self { stream, listeners: listeners.collect::<Result<_, _>>()?, cancel_sockets })
            }
        }
    }

    pub fn pid(&self) -> Option<i32> {
        channel::peer_pid(&self.stream)
    }

    pub fn cancel_sockets(&self) -> &[String] {
        &self.cancel_sockets
    }

    pub fn take_listener(&mut self, id: &ListenerId) -> Option<Listener> {
        self.listeners.extract_if(.., |listener| listener.id() == id).next()
    }

    /// Tells it to stop accepting, and waits until it has. Gives the listeners that were not taken.
    pub async fn retire(mut self) -> Vec<Listener> {
        // An error means that it has exited, which serves as well.
        let _ = self.stream.write_u8(READY).await;
        let _ = self.stream.read_u8().await;
        self.listeners
    }
}
