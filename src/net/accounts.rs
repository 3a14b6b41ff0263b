//! The operating system's users and groups. A look-up may ask a directory server, so it blocks.

use std::io;
use std::sync::LazyLock;

use nix::unistd::{Group, Uid, User};

pub fn user_name(uid: u32) -> io::Result<Option<String>> {
    Ok(User::from_uid(Uid::from_raw(uid))?.map(|user| user.name))
}

/// The user that riprap runs as.
pub fn own_uid() -> u32 {
    Uid::effective().as_raw()
}

/// Whether riprap runs as the user of this name. Only the first call looks it up.
pub fn is_own_name(name: &[u8]) -> bool {
    static OWN: LazyLock<Option<String>> = LazyLock::new(|| user_name(own_uid()).ok().flatten());
    OWN.as_ref().is_some_and(|own| own.as_bytes() == name)
}

/// As in Postgres's `unix_socket_group`, a number stands for itself.
pub fn group_id(group: &str) -> io::Result<Option<u32>> {
    match group.parse() {
        Ok(id) => Ok(Some(id)),
        Err(_) => Ok(Group::from_name(group)?.map(|group| group.gid.as_raw())),
    }
}
