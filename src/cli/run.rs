//! `riprap run`: wires the services together and serves until told to stop.

use std::io;
use std::net::SocketAddr;
use std::num::NonZeroUsize;
use std::thread;

use tokio::net::TcpListener;
use tokio::runtime::{Builder, Runtime};
use tokio::signal::unix::{SignalKind, signal};
use tokio::task::JoinSet;
use tracing::{info, warn};

use super::failure::Failure;
use super::logs;
use super::sources::{Gateways, Sources, unserved};
use crate::admin::{self, Metrics};
use crate::config::{Deployment, Settings};
use crate::net;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    sources: Sources,
}

pub fn run(args: &Args) -> Result<(), Failure> {
    // First, because a metric registered before the recorder exists records nothing for ever.
    let metrics = Metrics::install().map_err(|error| Failure::runtime("set up metrics", error))?;
    let settings = args.sources.load()?;
    logs::install(settings.runtime.log_format);

    let gateways = Gateways::new(&settings)?;

    let workers = NonZeroUsize::new(settings.runtime.workers)
        .or_else(|| thread::available_parallelism().ok())
        .map_or(1, NonZeroUsize::get);
    let open_files = rlimit::increase_nofile_limit(u64::MAX)
        .map_err(|error| Failure::runtime("raise the limit on open files", error))?;
    info!(version = env!("CARGO_PKG_VERSION"), workers, open_files, "starting");
    for warning in unserved(&settings).chain(settings.advice(Deployment::default())) {
        warn!("{warning}");
    }

    let runtime = runtime(workers).map_err(|error| Failure::runtime("start the workers", error))?;
    let outcome = runtime.block_on(serve(&settings, gateways, metrics));
    // Dropping it would wait for name look-ups, which may never return.
    runtime.shutdown_background();
    outcome
}

fn runtime(workers: usize) -> io::Result<Runtime> {
    match workers {
        // With no other thread to steal from or wake, each task costs less.
        1 => Builder::new_current_thread().enable_all().build(),
        _ => Builder::new_multi_thread().worker_threads(workers).enable_all().build(),
    }
}

async fn serve(settings: &Settings, gateways: Gateways, metrics: Metrics) -> Result<(), Failure> {
    let watch = |kind| signal(kind).map_err(|error| Failure::runtime("watch for signals", error));
    let mut terminate = watch(SignalKind::terminate())?;
    let mut interrupt = watch(SignalKind::interrupt())?;

    let mut services = JoinSet::new();
    services.spawn(metrics.clone().keep_up());
    if let Some((postgres, gateway)) = settings.postgres.as_ref().zip(gateways.postgres) {
        services.spawn(gateway.serve(listen("postgres", postgres.listen)?));
    }
    if let Some((amqp, gateway)) = settings.amqp.as_ref().zip(gateways.amqp) {
        services.spawn(gateway.serve(listen("amqp", amqp.listen)?));
    }
    services.spawn(gateways.health.keep_probing());
    for forwarder in gateways.forwarders {
        services.spawn(async {
            forwarder.serve(std::future::pending()).await;
            std::future::pending().await
        });
    }
    // Last, so that `/readyz` answers only once clients can connect.
    if let Some(admin) = &settings.admin {
        services.spawn(admin::serve(listen("admin", admin.listen)?, metrics));
    }

    let signal = tokio::select! {
        _ = terminate.recv() => "SIGTERM",
        _ = interrupt.recv() => "SIGINT",
        Some(Err(panic)) = services.join_next() => return Err(Failure::runtime("go on serving", panic)),
    };
    info!(signal, "stopping");
    Ok(())
}

fn listen(service: &str, address: SocketAddr) -> Result<TcpListener, Failure> {
    let failure = |error| Failure::runtime(format!("listen on {address} ({service}.listen)"), error);
    let listener = net::listen(address).map_err(failure)?;
    let address = listener.local_addr().map_err(failure)?;
    info!(service = %service, %address, "listening");
    Ok(listener)
}
