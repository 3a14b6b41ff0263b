//! A connected socket, TCP or Unix.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd};
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::FutureExt;
use rustix::net::{RecvFlags, recv};
use socket2::SockRef;
use tokio::io::{AsyncRead, AsyncWrite, Interest, ReadBuf, Ready};
use tokio::net::{TcpStream, UnixStream};
use tokio::time::sleep;

use super::{ServerAddress, tcp};

/// How soon a Unix socket whose accept queue is full is tried again.
const FULL_QUEUE_PAUSE: Duration = Duration::from_millis(10);

#[derive(Debug)]
pub enum Socket {
    Tcp(TcpStream),
    Unix(UnixStream),
}

macro_rules! either {
    ($socket:expr, $inner:ident => $call:expr) => {
        match $socket {
            Socket::Tcp($inner) => $call,
            Socket::Unix($inner) => $call,
        }
    };
}

impl Socket {
    /// The caller must limit the wait.
    pub async fn connect(address: ServerAddress) -> io::Result<Self> {
        match address {
            ServerAddress::Tcp(address) => TcpStream::connect(address).await.map(Self::Tcp),
            ServerAddress::Unix(path) => loop {
                match UnixStream::connect(path).await {
                    // The server is busy, not down. TCP would send its SYN again.
                    Err(error) if error.kind() == io::ErrorKind::WouldBlock => sleep(FULL_QUEUE_PAUSE).await,
                    outcome => return outcome.map(Self::Unix),
                }
            },
        }
    }

    pub fn is_unix(&self) -> bool {
        matches!(self, Self::Unix(_))
    }

    /// Waits for bytes, and copies them without taking them. 0 is the end of the stream.
    pub async fn peek(&self, into: &mut [u8]) -> io::Result<usize> {
        let peek = || Ok(recv(self, &mut *into, RecvFlags::PEEK)?.0);
        either!(self, socket => socket.async_io(Interest::READABLE, peek).await)
    }

    /// Whether the peer has neither sent anything nor hung up. While that holds, this costs no system call.
    #[inline]
    pub fn is_quiet(&self) -> bool {
        let peek = || SockRef::from(self).peek(&mut [MaybeUninit::uninit()]);
        let outcome = either!(self, socket => socket.try_io(Interest::READABLE, peek));
        outcome.is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock)
    }

    /// Whether the peer is known to have closed or reset the connection, even if its last bytes have not been read.
    pub fn has_hung_up(&self) -> bool {
        let readiness = either!(self, socket => socket.ready(Interest::READABLE).now_or_never());
        // A reset that has only just come is not in the readiness yet.
        readiness.is_some_and(|ready| ready.is_ok_and(Ready::is_read_closed))
            || match self {
                Self::Tcp(socket) => socket.peer_addr().is_err(),
                Self::Unix(socket) => {
                    SockRef::from(socket).send(&[]).is_err_and(|it| it.kind() == io::ErrorKind::BrokenPipe)
                }
            }
    }

    /// See [`tcp::tune`]. A Unix socket needs no options, because its peer cannot vanish unnoticed.
    pub fn tune(&self, keepalive: Option<Duration>) -> io::Result<()> {
        self.tcp().map_or(Ok(()), |socket| tcp::tune(socket, keepalive))
    }

    /// As [`Self::tune`], for an accepted socket, which may have inherited the right options.
    pub fn retune(&self, keepalive: Option<Duration>) -> io::Result<()> {
        self.tcp().map_or(Ok(()), |socket| tcp::retune(socket, keepalive))
    }

    pub fn tcp(&self) -> Option<&TcpStream> {
        match self {
            Self::Tcp(socket) => Some(socket),
            Self::Unix(_) => None,
        }
    }
}

impl From<TcpStream> for Socket {
    fn from(socket: TcpStream) -> Self {
        Self::Tcp(socket)
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        either!(self, socket => socket.as_fd())
    }
}

impl AsyncRead for Socket {
    #[inline]
    fn poll_read(self: Pin<&mut Self>, cx: &mut Context<'_>, into: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        either!(self.get_mut(), socket => Pin::new(socket).poll_read(cx, into))
    }
}

impl AsyncWrite for Socket {
    #[inline]
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        either!(self.get_mut(), socket => Pin::new(socket).poll_write(cx, bytes))
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[io::IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        either!(self.get_mut(), socket => Pin::new(socket).poll_write_vectored(cx, slices))
    }

    /// So that TLS sends several records with one system call.
    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        either!(self.get_mut(), socket => Pin::new(socket).poll_shutdown(cx))
    }
}
