//! Cancel requests arrive at the listeners, and so at the successor. It passes on those for its predecessors' clients.
//!
//! A request is a process id and a secret. The answer is one byte, which says whether the client was there.

use std::convert::Infallible;
use std::io::{self, ErrorKind::PermissionDenied};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixListener;
use tokio::time::{sleep, timeout};

use super::channel;

/// Longer than a server gets to act on a cancel.
const TIMEOUT: Duration = Duration::from_secs(6);
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);
const POLL_INTERVAL: Duration = Duration::from_millis(50);
const MAX_PREDECESSORS: usize = 16;

/// The predecessors' sockets, the latest first.
#[derive(Default)]
pub struct CancelSockets(Mutex<Vec<String>>);

impl CancelSockets {
    pub fn set(&self, names: &[String]) {
        *self.0.lock() = names.iter().take(MAX_PREDECESSORS).cloned().collect();
    }

    pub fn names(&self) -> Vec<String> {
        self.0.lock().clone()
    }

    /// Waits until every predecessor has exited, which closes its socket.
    pub async fn until_closed(&self) {
        for name in self.names() {
            // Once a name is free, another user may take it.
            while channel::connect(&name).await.map_or_else(|it| it.kind() != PermissionDenied, |it| it.is_some()) {
                sleep(POLL_INTERVAL).await;
            }
            self.forget(&name);
        }
    }

    fn forget(&self, name: &str) {
        self.0.lock().retain(|other| other != name);
    }

    /// Says whether a predecessor had the client.
    pub async fn cancel(&self, pid: i32, secret: i32) -> bool {
        for name in self.names() {
            let ask = async {
                let Some(mut stream) = channel::connect(&name).await? else {
                    self.forget(&name);
                    return Ok(false);
                };
                stream.write_all(&[pid.to_be_bytes(), secret.to_be_bytes()].concat()).await?;
                stream.read_u8().await.map(|was_there| was_there == 1)
            };
            if let Ok(Ok(true)) = timeout(TIMEOUT, ask).await {
                return true;
            }
        }
        false
    }
}

/// Where a riprap that has been taken over gets the cancels for its clients.
pub struct CancelListener {
    listener: UnixListener,
    name: String,
}

impl CancelListener {
    pub fn bind() -> io::Result<Self> {
        let name = format!("riprap/cancel/{:032x}", fastrand::u128(..));
        Ok(Self { listener: channel::bind(&name)?, name })
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub async fn serve<Cancel>(self, cancel: impl Fn(i32, i32) -> Cancel + Clone + Send + 'static) -> Infallible
    where
        Cancel: Future<Output = bool> + Send,
    {
        loop {
            let Ok((mut stream, _)) = self.listener.accept().await else {
                sleep(ACCEPT_PAUSE).await;
                continue;
            };
            let cancel = cancel.clone();
            tokio::spawn(timeout(TIMEOUT, async move {
                channel::check_user(&stream)?;
                let (pid, secret) = (stream.read_i32().await?, stream.read_i32().await?);
                let cancelling = cancel(pid, secret);
                stream.write_u8(cancelling.await.into()).await
            }));
        }
    }
}
