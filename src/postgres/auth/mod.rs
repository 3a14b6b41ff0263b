//! Who may log in, and how riprap proves it to the server.

mod credential;
pub mod scram;
pub mod users_file;

pub use credential::{Credential, random};
