//! Keeping the workers that the settings name at work. A reload disturbs only those that it changes.

use std::panic::resume_unwind;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::watch;
use tokio::task::JoinSet;

use crate::forward::Forwarder;
use crate::net::until;
use crate::recovery::Sweeper;

pub trait Worker: Clone + Send + Sync + 'static {
    /// Works until `stop`, and then finishes what it has in hand.
    fn work(self, stop: impl Future<Output = ()> + Send) -> impl Future<Output = ()> + Send;
}

impl Worker for Forwarder {
    fn work(self, stop: impl Future<Output = ()> + Send) -> impl Future<Output = ()> + Send {
        self.serve(stop)
    }
}

impl Worker for Sweeper {
    fn work(self, stop: impl Future<Output = ()> + Send) -> impl Future<Output = ()> + Send {
        self.serve(stop)
    }
}

pub struct Hire<W> {
    pub worker: W,
    /// Of all the settings that it was made from.
    pub fingerprint: u64,
}

pub struct Crew<W>(watch::Sender<Roll<W>>);

#[derive(Clone)]
struct Roll<W> {
    hires: Vec<Arc<Hire<W>>>,
    /// How long a worker that is let go may take to finish.
    notice: Option<Duration>,
    is_disbanded: bool,
}

impl<W> Default for Crew<W> {
    fn default() -> Self {
        Self(watch::Sender::new(Roll { hires: Vec::new(), notice: None, is_disbanded: false }))
    }
}

impl<W: Worker> Crew<W> {
    /// A worker whose settings are the same as before stays at work in place of its twin in `hires`.
    pub fn replace(&self, hires: Vec<Hire<W>>, notice: Option<Duration>) {
        self.0.send_modify(|roll| {
            let mut before = std::mem::take(&mut roll.hires);
            let keep_or_take = |hire: Hire<W>| {
                let twin = before.iter().position(|old| old.fingerprint == hire.fingerprint);
                twin.map_or_else(|| Arc::new(hire), |place| before.remove(place))
            };
            (roll.hires, roll.notice) = (hires.into_iter().map(keep_or_take).collect(), notice);
        });
    }

    pub fn disband(&self) {
        self.0.send_modify(|roll| roll.is_disbanded = true);
    }

    pub fn workers(&self) -> Vec<W> {
        self.0.borrow().hires.iter().map(|hire| hire.worker.clone()).collect()
    }

    /// Ends once the crew is disbanded and all have finished.
    pub fn serve(&self) -> impl Future<Output = ()> + use<W> {
        let mut rolls = self.0.subscribe();
        async move {
            let (mut at_work, mut tasks) = (Vec::new(), JoinSet::new());
            loop {
                let roll = rolls.borrow_and_update().clone();
                if roll.is_disbanded && at_work.is_empty() {
                    return;
                }
                // A successor waits for whom it replaces, or an ordered queue would have two consumers.
                if !roll.is_disbanded && at_work.iter().all(|hire| roll.keeps(hire)) {
                    for hire in roll.hires.iter().filter(|hire| !lists(&at_work, hire)) {
                        tasks.spawn(employ(hire.clone(), rolls.clone()));
                    }
                    at_work = roll.hires;
                }
                tokio::select! {
                    Ok(()) = rolls.changed() => {}
                    Some(ended) = tasks.join_next() => {
                        let ended = ended.unwrap_or_else(|panic| resume_unwind(panic.into_panic()));
                        at_work.retain(|hire| !Arc::ptr_eq(hire, &ended));
                    }
                    else => return,
                }
            }
        }
    }
}

impl<W> Roll<W> {
    fn keeps(&self, hire: &Arc<Hire<W>>) -> bool {
        !self.is_disbanded && lists(&self.hires, hire)
    }
}

fn lists<W>(hires: &[Arc<Hire<W>>], hire: &Arc<Hire<W>>) -> bool {
    hires.iter().any(|listed| Arc::ptr_eq(listed, hire))
}

async fn employ<W: Worker>(hire: Arc<Hire<W>>, rolls: watch::Receiver<Roll<W>>) -> Arc<Hire<W>> {
    let let_go = async || rolls.clone().wait_for(|roll| !roll.keeps(&hire)).await.ok().and_then(|roll| roll.notice);
    let notice_ends = async {
        let deadline = let_go().await.map(|notice| Instant::now() + notice);
        until(deadline, std::future::pending::<()>()).await
    };
    tokio::select! {
        () = hire.worker.clone().work(async { _ = let_go().await }) => {}
        _ = notice_ends => {}
    }
    hire
}

#[cfg(test)]
mod tests {
    use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};

    use super::*;

    #[derive(Clone)]
    struct Diarist(&'static str, UnboundedSender<String>);

    impl Worker for Diarist {
        async fn work(self, stop: impl Future<Output = ()> + Send) {
            self.1.send(format!("{} starts", self.0)).unwrap();
            stop.await;
            match self.0 {
                "stuck" => std::future::pending().await,
                _ => tokio::task::yield_now().await,
            }
            self.1.send(format!("{} ends", self.0)).unwrap();
        }
    }

    #[tokio::test]
    async fn only_a_changed_worker_is_replaced_and_only_once_it_has_finished_or_its_notice_has_run_out() {
        let (crew, (diary, mut entries)) = (Crew::default(), unbounded_channel());
        let hire = |(name, fingerprint)| Hire { worker: Diarist(name, diary.clone()), fingerprint };
        let serving = tokio::spawn(crew.serve());
        for (hires, notice, expected) in [
            (vec![("a", 1), ("b", 2)], None, vec!["a starts", "b starts"]),
            (vec![("stuck", 3), ("twin of a", 1)], None, vec!["b ends", "stuck starts"]),
            (vec![("twin of a", 1), ("c", 1)], Some(Duration::from_millis(1)), vec!["c starts"]),
            (vec![("twin of a", 1)], None, vec!["c ends"]),
        ] {
            crew.replace(hires.into_iter().map(hire).collect(), notice);
            for entry in expected {
                assert_eq!(entries.recv().await.unwrap(), entry);
            }
        }
        crew.disband();
        serving.await.unwrap();
        assert_eq!(entries.try_recv().unwrap(), "a ends");
    }
}
