//! Translates a PgBouncer set-up into riprap's settings, with a note on everything that does not carry over.
//!
//! Any value may be a password, or part of one on a broken line. So notes and errors name places and keys, never values.

mod connection_string;
mod databases;
mod document;
mod dropped;
mod entry;
mod ini;
mod limits;
mod listen;
mod logins;
mod machine;
mod notes;
mod parameters;
mod routes;
mod tls;

use std::path::{Path, PathBuf};

use databases::Databases;
use document::Document;
pub use entry::Error;
use ini::Sections;
use limits::Limits;
use logins::Logins;
use machine::Paths;
pub use machine::{Machine, ThisMachine};
pub use notes::Note;
use notes::Notes;
use routes::Routes;

use crate::config::{Secret, Settings};

pub struct Import {
    pub toml: String,
    pub notes: Vec<Note>,
    /// The files that `toml` expects, each with its password.
    pub secrets: Vec<(PathBuf, Secret)>,
}

/// `secrets` is the folder for the passwords that only the ini file has.
pub fn import(path: &Path, secrets: Option<&Path>, machine: &dyn Machine) -> Result<Import, Error> {
    let (mut notes, paths) = (Notes::default(), Paths::new(path, machine));
    let Sections { mut general, databases, users } = Sections::read(path, &paths, &mut notes)?;
    let mut document = Document::default();
    let socket_folder = listen::translate(&mut general, &paths, &mut document.postgres, &mut notes)?;
    let limits = Limits::translate(&mut general, &mut document.postgres, &mut notes)?;
    let mut databases = Databases::new(databases, socket_folder.as_deref(), &mut notes)?;
    let logins = Logins::translate(&mut general, &mut databases, &paths, &mut document, &mut notes)?;
    tls::translate(&mut general, logins.checks_certificates(), &paths, &mut document, &mut notes)?;
    let secrets = Routes::new(&limits, &logins, secrets, &mut notes).translate(databases, users, &mut document)?;
    dropped::note(&general, &mut notes);

    let settings = Settings::parse("proxy.toml".as_ref(), &document.without("server_password_file").to_string());
    logins::check(
        &settings.map_err(|error| Error::new(format!("the settings would not be valid:\n{error}")))?,
        machine,
    )?;
    Ok(Import { toml: document.to_string(), notes: notes.into_sorted(), secrets })
}
