//! `riprap completions`: prints a shell's completion script.

use clap::CommandFactory;
use clap_complete::Shell;

use super::failure::Failure;
use super::{Command, terminal};

#[derive(clap::Args)]
pub struct Args {
    shell: Shell,
}

pub fn completions(args: &Args) -> Result<(), Failure> {
    // Through a buffer, because `generate` panics if it cannot write.
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut Command::command(), "riprap", &mut script);
    terminal::print(&String::from_utf8_lossy(&script))
}
