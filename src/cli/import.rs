//! `riprap import`: prints the settings that take the place of a PgBouncer set-up.

use std::fs::{DirBuilder, OpenOptions, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt};
use std::path::{self, Path, PathBuf};

use super::failure::Failure;
use super::terminal;
use crate::config::Secret;
use crate::import::{self, ThisMachine};

#[derive(clap::Args)]
pub struct Args {
    /// PgBouncer's settings file
    #[arg(value_name = "PGBOUNCER_INI")]
    file: PathBuf,
    /// Write each password= of [databases] to a file in this folder, and name that file in the settings
    #[arg(long, value_name = "FOLDER")]
    secrets: Option<PathBuf>,
}

pub fn import(args: &Args) -> Result<(), Failure> {
    let folder = args.secrets.as_deref().map(path::absolute).transpose();
    let folder = folder.map_err(|cause| Failure::settings(format!("--secrets: {cause}")))?;
    let import = import::import(&args.file, folder.as_deref(), &ThisMachine).map_err(|error| {
        Failure::settings(error.to_string().lines().map(terminal::escape).collect::<Vec<_>>().join("\n"))
    })?;
    for (path, secret) in &import.secrets {
        write_secret(path, secret).map_err(|cause| Failure::runtime(format!("write {}", path.display()), cause))?;
    }
    terminal::print(&terminal::escape_json(&import.toml))?;
    import.notes.iter().for_each(|note| terminal::note(&format!("{}\n", terminal::escape(&note.to_string()))));
    Ok(())
}

fn write_secret(path: &Path, secret: &Secret) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path.with_file_name(""))?;
    let mut file = OpenOptions::new().write(true).create(true).truncate(true).mode(0o600).open(path)?;
    file.set_permissions(Permissions::from_mode(0o600))?;
    file.write_all(secret.expose().as_bytes())
}
