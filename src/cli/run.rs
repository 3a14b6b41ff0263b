//! `riprap run`: starts a replica, and tells it of signals.

use std::convert::Infallible;
use std::hint::black_box;
use std::num::NonZeroUsize;
use std::pin::pin;
use std::sync::Arc;
use std::thread;

use tokio::signal::unix::{Signal, SignalKind};
use tokio::task::{JoinSet, spawn_blocking};
use tracing::{info, warn};

use super::failure::Failure;
use super::logs;
use super::runtime::{block_on, signal};
use super::sources::Sources;
use crate::admin::{self, Metrics};
use crate::console;
use crate::net::Activated;
use crate::replica::{self, Listeners, Replica};

/// Room for a prefetch or confirm window of large messages.
const KEPT_HEAP: usize = 16 << 20;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    sources: Sources,
    /// Take over the listeners of the riprap that runs on the same addresses, which then finishes its work and exits
    #[arg(long)]
    takeover: bool,
}

pub fn run(args: &Args) -> Result<(), Failure> {
    let activated = Activated::take_all().map_err(|error| Failure::runtime("use systemd's sockets", error))?;
    let inputs = args.sources.inputs();
    // Early, because a metric registered before the recorder exists records nothing for ever.
    let metrics = Metrics::install().map_err(|error| Failure::runtime("set up metrics", error))?;
    let settings = replica::load(&inputs).map_err(Failure::settings)?;
    logs::install(settings.runtime.log_format);
    let replica = Replica::new(inputs, settings.clone()).map_err(Failure::settings)?;

    let workers = NonZeroUsize::new(settings.runtime.workers)
        .or_else(|| thread::available_parallelism().ok())
        .map_or(1, NonZeroUsize::get);
    let open_files = rlimit::increase_nofile_limit(u64::MAX)
        .map_err(|error| Failure::runtime("raise the limit on open files", error))?;
    info!(version = env!("CARGO_PKG_VERSION"), workers, open_files, "starting");
    replica.log_warnings();

    keep_freed_memory();
    block_on(workers, serve(replica, metrics, activated, args.takeover))
}

/// glibc returns freed memory to the kernel at once, and faulting it in again doubles the cost of a large message. It
/// keeps twice the largest block that it has unmapped (see mallopt(3)), so this frees one untouched block.
fn keep_freed_memory() {
    drop(black_box(Vec::<u8>::with_capacity(KEPT_HEAP / 2)));
}

async fn serve(
    replica: Arc<Replica>,
    metrics: Metrics,
    activated: Vec<Activated>,
    takes_over: bool,
) -> Result<(), Failure> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    let hang_up = signal(SignalKind::hangup())?;

    let settings = replica.settings();
    let listeners = Listeners::open(&settings, activated, takes_over).await;
    let listeners = listeners.map_err(|error| Failure::runtime(error.action, error.cause))?;
    let admin = settings.admin.as_ref().map(|_| replica.admin_connections(&listeners));
    let mut serving = pin!(replica.clone().serve(listeners));
    let mut services = JoinSet::new();
    services.spawn(reload_on(hang_up, replica.clone()));
    services.spawn(console::serve(replica.clone()));
    // Last, so that `/readyz` answers only once clients can connect.
    if let Some(admin) = admin {
        services.spawn(admin::serve(admin, metrics, replica.clone()));
    }

    let failure = |panic| Failure::runtime("go on serving", panic);
    loop {
        let signal = tokio::select! {
            _ = terminate.recv() => "SIGTERM",
            _ = interrupt.recv() => "SIGINT",
            outcome = &mut serving => return outcome.map_err(failure).inspect(|()| info!("stopped")),
            Some(Err(panic)) = services.join_next() => return Err(failure(panic)),
        };
        if replica.is_stopping() {
            warn!(signal, "stopping at once");
            return Ok(());
        }
        replica.stop();
        info!(signal, "stopping");
    }
}

async fn reload_on(mut signal: Signal, replica: Arc<Replica>) -> Infallible {
    while signal.recv().await.is_some() {
        let replica = replica.clone();
        // The reload logs its own outcome.
        let _ = spawn_blocking(move || replica.reload()).await;
    }
    std::future::pending().await
}
