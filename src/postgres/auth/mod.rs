//! Who may log in, and how riprap proves it to the server.

mod credential;
pub mod hba;
mod md5;
pub mod scram;
pub mod users_file;

pub use credential::{Credential, PasswordHash, ServerCheck, random};
pub use md5::Md5Hash;
