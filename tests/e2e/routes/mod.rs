//! Routes that rename a database or a user, read from standbys, or keep a pool warm.

mod aliases;
mod server_user;
mod standbys;
mod warm;
