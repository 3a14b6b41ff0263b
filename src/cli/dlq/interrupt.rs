//! Lets a command settle the messages that it holds before a signal ends it. A quorum queue would count their
//! return toward its delivery limit.

use std::process;
use std::sync::Once;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use tokio::signal::unix::{SignalKind, signal};

/// Whether the next signal is noted, instead of ending the process.
static DEFERS: AtomicBool = AtomicBool::new(false);
static HANDLERS: Once = Once::new();

pub struct Interrupt(());

impl Interrupt {
    /// Until this is dropped, only a second signal ends the process.
    pub fn defer() -> Self {
        DEFERS.store(true, Relaxed);
        HANDLERS.call_once(|| {
            let kinds = [SignalKind::interrupt(), SignalKind::terminate(), SignalKind::hangup()];
            // A signal that cannot be handled keeps its default action.
            for mut signals in kinds.into_iter().flat_map(signal) {
                tokio::spawn(async move {
                    while signals.recv().await.is_some() {
                        if !DEFERS.swap(false, Relaxed) {
                            process::exit(1);
                        }
                    }
                });
            }
        });
        Self(())
    }

    pub fn is_pending(&self) -> bool {
        !DEFERS.load(Relaxed)
    }
}

impl Drop for Interrupt {
    fn drop(&mut self) {
        DEFERS.store(false, Relaxed);
    }
}
