//! Who may log in, and how riprap proves it to the server.

pub mod scram;
pub mod users_file;
