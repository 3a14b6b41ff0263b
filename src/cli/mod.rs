//! The command line: its subcommands, and which file runs each.

mod admin;
mod check;
mod dlq;
mod failure;
mod import;
mod logs;
mod recover;
mod run;
mod runtime;
mod sources;
mod terminal;
mod top;

use std::process::ExitCode;

use clap::{CommandFactory, Parser};
use clap_complete::Shell;
use failure::Failure;
use runtime::block_on;

/// A resilience proxy for Postgres and AMQP: every wait is bounded, every error says what is safe to retry, and failed messages are retried and parked.
#[derive(Parser)]
#[command(version)]
enum Command {
    /// Serve clients until SIGTERM or SIGINT
    Run(run::Args),
    /// Validate the settings, print each with its source, and advise
    Check(check::Args),
    /// Print the settings that take the place of a PgBouncer set-up
    Import(import::Args),
    /// Run one sweep for stuck jobs now
    Recover(recover::Args),
    #[command(flatten)]
    Admin(admin::Action),
    /// Watch pools, waiters, the longest holders, queues and events, on a replica and its peers
    Top(admin::Target),
    /// List, summarise, show, replay, purge, export or import parked messages
    #[command(subcommand)]
    Dlq(dlq::Action),
    /// Print a shell's completion script
    Completions { shell: Shell },
}

pub fn main() -> ExitCode {
    let outcome = match Command::parse() {
        Command::Run(args) => run::run(&args),
        Command::Check(args) => check::check(&args),
        Command::Import(args) => import::import(&args),
        Command::Recover(args) => recover::recover(&args),
        Command::Admin(action) => block_on(1, admin::act(&action)),
        Command::Top(target) => block_on(1, top::top(&target)),
        Command::Dlq(action) => block_on(1, dlq::act(&action)),
        Command::Completions { shell } => print_completions(shell),
    };
    outcome.map_or_else(|failure| failure.report(), |()| ExitCode::SUCCESS)
}

fn print_completions(shell: Shell) -> Result<(), Failure> {
    // Through a buffer, because `generate` panics if it cannot write.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Command::command(), "riprap", &mut script);
    terminal::print(&String::from_utf8_lossy(&script))
}
