//! The latest runs of a cluster's servers.

use std::collections::VecDeque;
use std::sync::Arc;

use parking_lot::Mutex;

use super::{Backend, Reading, Run};

/// A run is remembered while it has no connection, and a slow login may report a run that has ended.
const REMEMBERED: usize = 8;

/// Newest first.
#[derive(Default)]
pub struct Runs(Mutex<VecDeque<Arc<Run>>>);

impl Runs {
    /// The backend of the connection that gave `reading`.
    pub fn backend(&self, reading: &Reading) -> Backend {
        let &Reading { pid, backend_started: started, default_isolation_holds_snapshot, is_standby, .. } = reading;
        let run = if is_standby { Arc::new(Run::new(reading.start)) } else { self.run(reading) };
        Backend { pid, started, run, default_isolation_holds_snapshot, is_standby }
    }

    fn run(&self, reading: &Reading) -> Arc<Run> {
        let mut runs = self.0.lock();
        let known = runs.iter().find(|run| run.start().is_same_run(&reading.start)).cloned();
        let run = known.unwrap_or_else(|| {
            runs.iter().for_each(|run| run.note_other_run(&reading.start));
            let run = Arc::new(Run::new(reading.start));
            if runs.iter().any(|earlier| earlier.start().system == reading.start.system) {
                run.note_earlier_run();
            }
            runs.truncate(REMEMBERED - 1);
            runs.push_front(run.clone());
            run
        });
        run.note_login(reading);
        run
    }
}
