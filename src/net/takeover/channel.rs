//! A connection between two riprap processes, over an abstract Unix socket.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};

use rustix::io::{FdFlags, fcntl_setfd};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, SendAncillaryBuffer, SendAncillaryMessage,
    SendFlags, recvmsg, sendmsg,
};
use tokio::io::{AsyncReadExt, AsyncWriteExt, Interest};
use tokio::net::{UnixListener, UnixStream};

use super::Reply;
use crate::net::accounts::own_uid;

/// The most that Linux passes in one message.
const MAX_DESCRIPTORS: usize = 253;
const SPACE: usize = rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS));

/// An abstract socket has no file to go stale, and no permissions: see [`check_user`].
pub fn bind(name: &str) -> io::Result<UnixListener> {
    UnixListener::bind(format!("\0{name}"))
}

/// `None` if nothing listens there.
pub async fn connect(name: &str) -> io::Result<Option<UnixStream>> {
    match UnixStream::connect(format!("\0{name}")).await {
        Ok(stream) => check_user(&stream).map(|()| Some(stream)),
        Err(error) if error.kind() == io::ErrorKind::ConnectionRefused => Ok(None),
        Err(error) => Err(error),
    }
}

pub fn check_user(stream: &UnixStream) -> io::Result<()> {
    match (stream.peer_cred()?.uid(), own_uid()) {
        (other, own) if other == own => Ok(()),
        (other, own) => Err(io::Error::new(
            io::ErrorKind::PermissionDenied,
            format!(
                "the other process runs as user {other} and this one as user {own}; both must run as the same user"
            ),
        )),
    }
}

pub fn peer_pid(stream: &UnixStream) -> Option<i32> {
    stream.peer_cred().ok()?.pid()
}

pub async fn send(stream: &mut UnixStream, reply: &Reply, descriptors: &[BorrowedFd<'_>]) -> io::Result<()> {
    let body = serde_json::to_vec(reply)?;
    let length = u16::try_from(body.len()).map_err(io::Error::other)?.to_be_bytes();
    let send = || {
        let mut space = [MaybeUninit::uninit(); SPACE];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if !descriptors.is_empty() && !control.push(SendAncillaryMessage::ScmRights(descriptors)) {
            return Err(io::Error::other("there are too many listeners"));
        }
        Ok(sendmsg(&*stream, &[IoSlice::new(&length)], &mut control, SendFlags::empty())?)
    };
    let sent = stream.async_io(Interest::WRITABLE, send).await?;
    stream.write_all(&[length.get(sent..).unwrap_or_default(), &body].concat()).await
}

pub async fn receive(stream: &mut UnixStream) -> io::Result<(Reply, Vec<OwnedFd>)> {
    let (mut length, mut descriptors) = ([0; 2], Vec::new());
    let receive = || {
        let mut space = [MaybeUninit::uninit(); SPACE];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let received = recvmsg(&*stream, &mut [IoSliceMut::new(&mut length)], &mut control, RecvFlags::empty())?;
        for message in control.drain() {
            if let RecvAncillaryMessage::ScmRights(passed) = message {
                descriptors.extend(passed);
            }
        }
        Ok(received)
    };
    let received = stream.async_io(Interest::READABLE, receive).await?;
    if received.flags.contains(ReturnFlags::CTRUNC) {
        return Err(io::Error::other("the kernel did not pass all the sockets; check the limit on open files"));
    }
    descriptors.iter().try_for_each(|descriptor| fcntl_setfd(descriptor, FdFlags::CLOEXEC))?;
    stream.read_exact(length.get_mut(received.bytes..).unwrap_or_default()).await?;
    let mut body = vec![0; u16::from_be_bytes(length).into()];
    stream.read_exact(&mut body).await?;
    Ok((serde_json::from_slice(&body)?, descriptors))
}
