//! The command line: one file for each subcommand.

mod check;
mod failure;
mod logs;
mod run;
mod sources;

use std::process::ExitCode;

use clap::Parser;

/// A resilience proxy for Postgres: every wait is bounded, and every error says what is safe to retry.
#[derive(Parser)]
#[command(version)]
enum Command {
    /// Serve clients until SIGTERM or SIGINT
    Run(run::Args),
    /// Validate the settings, print each with its source, and advise
    Check(check::Args),
}

pub fn main() -> ExitCode {
    let outcome = match Command::parse() {
        Command::Run(args) => run::run(&args),
        Command::Check(args) => check::check(&args),
    };
    outcome.map_or_else(|failure| failure.report(), |()| ExitCode::SUCCESS)
}
