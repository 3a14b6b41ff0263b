//! `riprap recover`: runs one sweep now, and says what became of each job.

use std::env;
use std::path::PathBuf;

use super::failure::Failure;
use super::runtime::block_on;
use super::terminal::print;
use crate::config::{Inputs, Settings, Target};
use crate::recovery::{Counts, Fault, Outcome, Plan, Session, Sweep};

#[derive(clap::Args)]
pub struct Args {
    /// The name of a [[recovery]] in the settings
    name: String,
    /// A TOML file of settings
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// List the jobs that would be recovered, and run no fix
    #[arg(long)]
    dry_run: bool,
}

pub fn recover(args: &Args) -> Result<(), Failure> {
    let inputs = Inputs { file: args.config.clone(), environment: env::vars_os().collect(), flags: Vec::new() };
    let plan = args.plan(&Settings::load(&inputs).map_err(Failure::settings)?)?;
    block_on(1, async {
        let session = plan.database.connect(Target::Primary).await.map_err(|why| Failure::runtime("connect", why))?;
        let outcome = args.sweep(&plan, &session).await;
        session.close().await;
        outcome
    })
}

impl Args {
    fn plan(&self, settings: &Settings) -> Result<Plan, Failure> {
        if let Some(recovery) = settings.recovery.iter().find(|recovery| recovery.name == self.name) {
            return Plan::new(recovery, settings).map_err(Failure::settings);
        }
        let names: Vec<_> = settings.recovery.iter().map(|recovery| format!("{:?}", recovery.name)).collect();
        let fix = match &names[..] {
            [] => "pass --config FILE with a [[recovery]] section".to_owned(),
            names => format!("the settings have {}", names.join(", ")),
        };
        Err(Failure::settings(format!("no sweep is called {:?}; {fix}", self.name)))
    }

    async fn sweep(&self, plan: &Plan, session: &Session) -> Result<(), Failure> {
        let failure = |fault: Fault| Failure::runtime("sweep", fault);
        let say = |line: String| print(&(line + "\n"));
        let verb = if self.dry_run { "would recover" } else { "recovered" };

        let mut offset = 0;
        let mut sweep = Sweep::begin(session, &plan.recovery, &mut offset).await.map_err(failure)?.dry(self.dry_run);
        while let Some((job, outcome)) = sweep.next().await.map_err(failure)? {
            say(match outcome {
                Outcome::Recovered => format!("{verb} job {job}"),
                Outcome::Skipped => format!("skipped job {job}: claim gave no row"),
                Outcome::Failed(why) => format!("failed job {job}: {}", why.to_string().replace(char::is_control, " ")),
            })?;
        }
        let Counts { found, recovered, failed } = sweep.counts();
        let skipped = found - recovered - failed;
        let more = if sweep.has_every_job() { "" } else { "; that is the limit, so there may be more" };
        say(format!("{}: found {found}, {verb} {recovered}, skipped {skipped}, failed {failed}{more}", self.name))?;
        match failed {
            0 => Ok(()),
            _ => Err(Failure::runtime("recover every job", format!("{failed} of {found} failed"))),
        }
    }
}
