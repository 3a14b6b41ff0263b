//! A connection with or without TLS, and the two ways in which a driver moves its bytes.

use std::cell::RefCell;
use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio_rustls::{TlsAcceptor, TlsStream};

use super::{Buffer, Socket};

const READ_SIZE: usize = 128 * 1024;
/// The default limit of rustls.
const TLS_BUFFER: usize = 64 * 1024;
/// How long a peer gets to take its last bytes, and how much it may send meanwhile.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_CLOSE_BYTES: usize = 1024 * 1024;

thread_local! {
    /// All of a thread's connections read into this, so that an idle one needs no buffer.
    static SCRATCH: RefCell<Box<[u8]>> = RefCell::new(vec![0; READ_SIZE].into());
}

#[derive(Debug)]
pub enum Stream {
    Plain(Socket),
    Tls(Box<TlsStream<Socket>>),
}

impl Stream {
    pub fn tls(stream: impl Into<TlsStream<Socket>>) -> Self {
        Self::Tls(Box::new(stream.into()))
    }

    /// Takes the client's TLS handshake, unless there has been one.
    pub async fn accept_tls(self, acceptor: &TlsAcceptor) -> io::Result<Self> {
        let Self::Plain(socket) = self else { return Ok(self) };
        acceptor.accept(socket).await.map(Self::tls)
    }

    pub fn is_tls(&self) -> bool {
        matches!(self, Self::Tls(_))
    }

    /// The certificate that the other side presented, in DER. A resumed session has that of its first handshake.
    pub fn peer_certificate(&self) -> Option<&[u8]> {
        let Self::Tls(stream) = self else { return None };
        Some(stream.get_ref().1.peer_certificates()?.first()?)
    }

    #[inline]
    pub fn socket(&self) -> &Socket {
        match self {
            Self::Plain(stream) => stream,
            Self::Tls(stream) => stream.get_ref().0,
        }
    }

    /// At most how many bytes have been written, and wait in the TLS layer.
    #[inline]
    pub fn unsent_size(&self) -> usize {
        if matches!(self, Self::Tls(stream) if stream.get_ref().1.wants_write()) { TLS_BUFFER } else { 0 }
    }

    /// Reads once and lends the bytes to `take`. The end of the stream is an error.
    #[inline]
    pub fn poll_receive(&mut self, cx: &mut Context<'_>, take: impl FnOnce(&[u8])) -> Poll<io::Result<()>> {
        SCRATCH.with_borrow_mut(|scratch| {
            let mut read = ReadBuf::new(scratch);
            ready!(Pin::new(self).poll_read(cx, &mut read))?;
            if read.filled().is_empty() {
                return Poll::Ready(Err(io::ErrorKind::UnexpectedEof.into()));
            }
            take(read.filled());
            Poll::Ready(Ok(()))
        })
    }

    /// Writes as much of `pending` as the peer takes, and is ready once all of it has left.
    #[inline]
    pub fn poll_send(&mut self, cx: &mut Context<'_>, pending: &mut Buffer) -> Poll<io::Result<()>> {
        // Drivers call this on every turn of their loop, mostly with nothing to send.
        let is_flushed = !matches!(self, Self::Tls(stream) if stream.get_ref().1.wants_write());
        if pending.is_empty() && is_flushed { Poll::Ready(Ok(())) } else { self.poll_write_all(cx, pending) }
    }

    fn poll_write_all(&mut self, cx: &mut Context<'_>, pending: &mut Buffer) -> Poll<io::Result<()>> {
        while !pending.is_empty() {
            match ready!(Pin::new(&mut *self).poll_write(cx, pending))? {
                0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                written => pending.consume(written),
            }
        }
        match self {
            Self::Tls(stream) if stream.get_ref().1.wants_write() => Pin::new(stream).poll_flush(cx),
            _ => Poll::Ready(Ok(())),
        }
    }

    pub async fn send(&mut self, pending: &mut Buffer) -> io::Result<()> {
        std::future::poll_fn(|cx| self.poll_send(cx, pending)).await
    }

    pub async fn receive(&mut self, into: &mut Buffer) -> io::Result<()> {
        std::future::poll_fn(|cx| self.poll_receive(cx, |bytes| into.push(bytes))).await
    }

    /// Sends `unsent` and closes the connection, within [`CLOSE_TIMEOUT`].
    pub async fn close(mut self, mut unsent: Buffer) {
        let close = async {
            if self.send(&mut unsent).await.is_ok() {
                self.linger(MAX_CLOSE_BYTES).await;
            }
        };
        let _ = tokio::time::timeout(CLOSE_TIMEOUT, close).await;
    }

    /// Says that nothing more will be sent, and discards up to `limit` bytes while the peer hangs up.
    /// Closing with unread input would reset the connection and could destroy what was last sent.
    pub async fn linger(&mut self, limit: usize) {
        let mut seen = 0;
        let mut open = tokio::io::AsyncWriteExt::shutdown(self).await.is_ok();
        while open && seen <= limit {
            open = std::future::poll_fn(|cx| self.poll_receive(cx, |bytes| seen += bytes.len())).await.is_ok();
        }
    }
}

macro_rules! either {
    ($self:ident.$method:ident($($argument:expr),*)) => {
        match $self.get_mut() {
            Stream::Plain(stream) => Pin::new(stream).$method($($argument),*),
            Stream::Tls(stream) => Pin::new(stream).$method($($argument),*),
        }
    };
}

impl AsyncRead for Stream {
    #[inline]
    fn poll_read(self: Pin<&mut Self>, cx: &mut Context<'_>, into: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        either!(self.poll_read(cx, into))
    }
}

impl AsyncWrite for Stream {
    #[inline]
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        either!(self.poll_write(cx, bytes))
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[io::IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        either!(self.poll_write_vectored(cx, slices))
    }

    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        either!(self.poll_flush(cx))
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        either!(self.poll_shutdown(cx))
    }
}
