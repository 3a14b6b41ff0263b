//! The file of a listening Unix socket: making it, replacing a stale one, and setting who may open it.

use std::fs::{self, File, Permissions, TryLockError};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{FileTypeExt, PermissionsExt, lchown};
use std::path::Path;
use std::thread::sleep;
use std::time::Duration;

use socket2::{Domain, SockAddr, Socket, Type};

use super::accounts;

const LOCK_TRIES: usize = 50;
const LOCK_PAUSE: Duration = Duration::from_millis(10);

/// Who may connect.
#[derive(Clone, Copy)]
pub struct Access {
    mode: u32,
    group: Option<u32>,
}

impl Access {
    pub fn new(mode: u32, group: Option<&str>) -> io::Result<Self> {
        let look_up =
            |name| accounts::group_id(name)?.ok_or_else(|| io::Error::other(format!("there is no group {name:?}")));
        Ok(Self { mode, group: group.map(look_up).transpose()? })
    }

    pub(super) fn apply(self, path: &Path) -> io::Result<()> {
        if self.group.is_some() {
            lchown(path, None, self.group).map_err(|error| explain(error, "cannot give it that group"))?;
        }
        fs::set_permissions(path, Permissions::from_mode(self.mode))
    }
}

pub(super) fn listen(path: &Path, access: Access, backlog: i32) -> io::Result<Socket> {
    let (socket, address) = (Socket::new(Domain::UNIX, Type::STREAM, None)?, SockAddr::unix(path)?);
    let _lock = path.parent().and_then(lock);
    remove_stale(path, &address)?;
    socket.bind(&address).map_err(|error| match error.kind() {
        ErrorKind::NotFound => explain(error, "its folder does not exist"),
        _ => error,
    })?;
    // Nobody can connect before `listen`, so the permissions hold from the first moment.
    access.apply(path).and_then(|()| socket.listen(backlog)).inspect_err(|_| _ = fs::remove_file(path))?;
    Ok(socket)
}

/// Keeps another riprap from taking a socket for stale between its `bind` and its `listen`. Any program may lock a
/// shared folder, so this does not wait for long.
fn lock(folder: &Path) -> Option<File> {
    let folder = File::open(folder).ok()?;
    for _ in 0..LOCK_TRIES {
        match folder.try_lock() {
            Err(TryLockError::WouldBlock) => sleep(LOCK_PAUSE),
            _ => break,
        }
    }
    Some(folder)
}

fn remove_stale(path: &Path, address: &SockAddr) -> io::Result<()> {
    let Ok(metadata) = fs::symlink_metadata(path) else { return Ok(()) };
    if !metadata.file_type().is_socket() {
        return Err(io::Error::other("a file that is not a socket has that name; move it away"));
    }
    let probe = Socket::new(Domain::UNIX, Type::STREAM, None)?;
    probe.set_nonblocking(true)?;
    match probe.connect(address) {
        Err(error) if error.kind() == ErrorKind::ConnectionRefused => {
            fs::remove_file(path).map_err(|error| explain(error, "cannot remove the stale socket there"))
        }
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        Err(error) if error.kind() != ErrorKind::WouldBlock => {
            Err(explain(error, "cannot tell whether the socket there is in use"))
        }
        _ => Err(rustix::io::Errno::ADDRINUSE.into()),
    }
}

fn explain(error: io::Error, what: &str) -> io::Error {
    io::Error::new(error.kind(), format!("{what}: {error}"))
}
