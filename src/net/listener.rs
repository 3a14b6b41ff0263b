//! A listening socket, TCP or Unix, which riprap has bound or has been given.

use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, ready};
use std::{fmt, fs, io};

use serde::{Deserialize, Serialize};
use socket2::{Domain, Type};
use tokio::net::{TcpListener, UnixListener};

use super::socket_file::{self, Access};
use super::{ClientAddress, Socket};

const BACKLOG: i32 = 4096;

pub struct Listener {
    kind: Kind,
    id: ListenerId,
    /// systemd keeps it open when riprap is gone.
    is_from_systemd: bool,
    removes_file: AtomicBool,
}

enum Kind {
    Tcp(TcpListener, SocketAddr),
    Unix(UnixListener, PathBuf),
}

/// The same in every process: a TCP address, or the device and inode of a socket's file, whatever path leads to it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ListenerId(String);

impl ListenerId {
    pub fn of_address(address: SocketAddr) -> Self {
        Self(address.to_string())
    }

    pub fn of_file(path: &Path) -> Option<Self> {
        fs::symlink_metadata(path).ok().map(|file| Self(format!("{}:{}", file.dev(), file.ino())))
    }

    pub(super) fn as_str(&self) -> &str {
        &self.0
    }
}

impl Listener {
    /// With `leaves_ipv4`, an IPv6 wildcard leaves the port's IPv4 clients to another listener.
    pub fn tcp(address: SocketAddr, leaves_ipv4: bool) -> io::Result<Self> {
        let socket = socket2::Socket::new(Domain::for_address(address), Type::STREAM, None)?;
        socket.set_reuse_address(true)?;
        if leaves_ipv4 && address.is_ipv6() {
            socket.set_only_v6(true)?;
        }
        socket.set_tcp_nodelay(true)?;
        socket.bind(&address.into())?;
        socket.listen(BACKLOG)?;
        Self::adopt(socket.into(), None, false)
    }

    pub fn unix(path: &Path, access: Access) -> io::Result<Self> {
        let listener = Self::adopt(socket_file::listen(path, access, BACKLOG)?.into(), None, false)?;
        listener.own_file(true);
        Ok(listener)
    }

    /// Takes a socket that is listening already. `id` is the one that it had when it was bound, if that is known.
    pub(super) fn adopt(socket: OwnedFd, id: Option<ListenerId>, is_from_systemd: bool) -> io::Result<Self> {
        let socket = socket2::Socket::from(socket);
        socket.set_nonblocking(true)?;
        let address = socket.local_addr()?;
        let (found, kind) = if let Some(address) = address.as_socket() {
            // Accepted sockets inherit it, which covers a login until its socket is tuned.
            socket.set_tcp_nodelay(true)?;
            (Some(ListenerId::of_address(address)), Kind::Tcp(TcpListener::from_std(socket.into())?, address))
        } else {
            let path = address.as_pathname().ok_or_else(|| io::Error::other("abstract sockets are not supported"))?;
            (ListenerId::of_file(path), Kind::Unix(UnixListener::from_std(socket.into())?, path.into()))
        };
        let id = id.or(found).unwrap_or_else(|| ListenerId(format!("unlinked:{}", fastrand::u64(..))));
        Ok(Self { kind, id, is_from_systemd, removes_file: false.into() })
    }

    pub fn id(&self) -> &ListenerId {
        &self.id
    }

    pub fn tcp_address(&self) -> Option<SocketAddr> {
        if let Kind::Tcp(_, address) = self.kind { Some(address) } else { None }
    }

    pub fn is_from_systemd(&self) -> bool {
        self.is_from_systemd
    }

    /// Sets whether closing the listener removes its file.
    pub fn own_file(&self, is_owner: bool) {
        self.removes_file.store(is_owner, Ordering::Relaxed);
    }

    pub fn set_access(&self, access: Access) -> io::Result<()> {
        self.file().map_or(Ok(()), |path| access.apply(path))
    }

    /// Its file, unless that is systemd's, or another has taken its place.
    fn file(&self) -> Option<&Path> {
        let Kind::Unix(_, path) = &self.kind else { return None };
        (!self.is_from_systemd && ListenerId::of_file(path).as_ref() == Some(&self.id)).then_some(path)
    }

    /// Only one task may call this.
    pub(super) fn poll_accept(&self, cx: &mut Context<'_>) -> Poll<io::Result<(Socket, ClientAddress)>> {
        Poll::Ready(Ok(match &self.kind {
            Kind::Tcp(listener, _) => {
                let (socket, address) = ready!(listener.poll_accept(cx))?;
                (Socket::Tcp(socket), address.into())
            }
            Kind::Unix(listener, _) => {
                let (socket, _) = ready!(listener.poll_accept(cx))?;
                let uid = socket.peer_cred()?.uid();
                (Socket::Unix(socket), ClientAddress::Unix { uid })
            }
        }))
    }
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        match &self.kind {
            Kind::Tcp(listener, _) => listener.as_fd(),
            Kind::Unix(listener, _) => listener.as_fd(),
        }
    }
}

impl fmt::Display for Listener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.kind {
            Kind::Tcp(_, address) => address.fmt(f),
            Kind::Unix(_, path) => path.display().fmt(f),
        }
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        if self.removes_file.load(Ordering::Relaxed)
            && let Some(path) = self.file()
        {
            // If it stays, the next riprap replaces it.
            let _ = fs::remove_file(path);
        }
    }
}
