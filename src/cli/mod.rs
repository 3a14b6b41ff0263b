//! The command line: one file for each subcommand.

mod check;
mod dlq;
mod failure;
mod logs;
mod run;
mod sources;

use std::process::ExitCode;

use clap::Parser;

/// A resilience proxy for Postgres and AMQP: every wait is bounded, every error says what is safe to retry, and failed messages are retried and parked.
#[derive(Parser)]
#[command(version)]
enum Command {
    /// Serve clients until SIGTERM or SIGINT
    Run(run::Args),
    /// Validate the settings, print each with its source, and advise
    Check(check::Args),
    /// Count, show, replay or purge a queue's parked messages
    #[command(subcommand)]
    Dlq(dlq::Action),
}

pub fn main() -> ExitCode {
    let outcome = match Command::parse() {
        Command::Run(args) => run::run(&args),
        Command::Check(args) => check::check(&args),
        Command::Dlq(action) => dlq::dlq(&action),
    };
    outcome.map_or_else(|failure| failure.report(), |()| ExitCode::SUCCESS)
}
