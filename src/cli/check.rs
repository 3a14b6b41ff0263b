//! `riprap check`: does all that `run` does short of opening a socket, and shows the result.

use std::io::{self, Write};
use std::num::NonZeroUsize;

use super::failure::Failure;
use super::sources::{Sources, unserved};
use crate::config::{Deployment, Effective, Settings};
use crate::replica::{self, Replica};

/// Sources line up after the settings that are no longer than this.
const SOURCE_COLUMN: usize = 52;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    sources: Sources,
    /// How long clients wait for a statement, to compare with riprap's longest wait
    #[arg(long, value_name = "DURATION")]
    client_timeout: Option<humantime::Duration>,
    /// How many copies of riprap can run at once, surge pods included
    #[arg(long, value_name = "N")]
    replicas: Option<NonZeroUsize>,
}

pub fn check(args: &Args) -> Result<(), Failure> {
    let inputs = args.sources.inputs();
    let settings = replica::load(&inputs).map_err(Failure::settings)?;
    Replica::new(inputs, settings.clone()).map_err(Failure::settings)?;
    let deployment =
        Deployment { client_timeout: args.client_timeout.map(Into::into), replicas: args.replicas.map(Into::into) };
    Failure::of_printing(print(&mut io::stdout().lock(), &settings, deployment))
}

fn print(out: &mut impl Write, settings: &Settings, deployment: Deployment) -> io::Result<()> {
    for Effective { key, value, source, .. } in &settings.effective {
        writeln!(out, "{:SOURCE_COLUMN$} # {source}", format!("{key} = {value}"))?;
    }
    writeln!(out)?;
    if let Some(amqp) = &settings.amqp {
        for schedule in amqp.schedules() {
            writeln!(out, "schedule: {schedule}")?;
        }
        writeln!(out)?;
    }
    for warning in unserved(settings) {
        writeln!(out, "warning: {warning}")?;
    }
    for advice in settings.advice(deployment) {
        writeln!(out, "advice: {advice}")?;
    }
    writeln!(out, "The settings are valid.")
}
