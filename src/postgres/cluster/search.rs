//! Finding the right server among those of a cluster.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::task::JoinSet;

use super::choice::Change;
use super::{Cluster, Connection, DialError, Login, dial};
use crate::config::Target;
use crate::health::EventKind;
use crate::net::until;

/// Once one server of several will do, how long the others may take to prove better.
const STRAGGLERS: Duration = Duration::from_secs(1);

impl Cluster {
    pub(super) async fn attempt(&self, login: &Arc<Login>) -> Result<Connection, DialError> {
        let _leave = self.leave_to_dial().await;
        let began = Instant::now();
        let outcome = self.find(login, began).await;
        self.outlook.send_if_modified(|outlook| outlook.tried(began));
        let mut view = self.view.lock();
        view.stranded = matches!(outcome, Err(DialError::Unreachable { .. })).then(|| login.clone());
        if outcome.is_ok() {
            // A server that is shutting down takes no connection, so only a session was ended.
            view.announced.take_if(|at| *at <= began);
        }
        outcome
    }

    async fn find(&self, login: &Arc<Login>, began: Instant) -> Result<Connection, DialError> {
        let current = {
            let mut view = self.view.lock();
            view.needs_probe = false;
            view.choice.current().filter(|_| self.servers.len() > 1 && !self.breaker().is_down())
        };
        // riprap stays with the server that it has, unless that has restarted.
        if let Some(index) = current {
            match self.dial(index, login).await {
                Ok(connection)
                    if self.target == Target::Any || self.view.lock().choice.is_current(&connection.identity) =>
                {
                    return Ok(connection);
                }
                Ok(connection) => connection.dismiss(),
                Err(DialError::Unreachable { .. }) => {}
                Err(refusal) => return Err(refusal),
            }
        }
        let (mut found, errors) = self.search(login).await;
        let chosen = self.choose(&mut found, began);
        found.into_iter().for_each(Connection::dismiss);
        match chosen {
            Ok(connection) => {
                self.succeeded();
                Ok(connection)
            }
            Err(outdated) => Err(self.failed(errors, outdated, began)),
        }
    }

    fn dial(&self, index: usize, login: &Arc<Login>) -> impl Future<Output = Result<Connection, DialError>> + use<> {
        let (dialler, server, login) = (self.dialler(), self.servers[index].clone(), login.clone());
        let needs = dial::Needs { index, primary: self.target == Target::Primary, timeline: self.servers.len() > 1 };
        async move { dialler.dial(&server, &login, needs).await }
    }

    /// Dials all servers at once.
    async fn search(&self, login: &Arc<Login>) -> (Vec<Connection>, Vec<(usize, DialError)>) {
        let dial = |index| {
            let dial = self.dial(index, login);
            async move { dial.await.map_err(|error| (index, error)) }
        };
        let mut dials: JoinSet<_> = (0..self.servers.len()).map(dial).collect();
        let (mut found, mut errors, mut deadline) = (Vec::new(), Vec::new(), None);
        while let Some(Some(Ok(outcome))) = until(deadline, dials.join_next()).await {
            match outcome {
                Ok(connection) => {
                    let patience = if self.view.lock().choice.is_promoted(&connection.identity) {
                        Duration::ZERO
                    } else {
                        STRAGGLERS
                    };
                    deadline = deadline.into_iter().chain([Instant::now() + patience]).min();
                    found.push(connection);
                }
                Err(error) => errors.push(error),
            }
        }
        (found, errors)
    }

    /// Takes the best of `found`, or says what is wrong with those that there are.
    fn choose(&self, found: &mut Vec<Connection>, began: Instant) -> Result<Connection, Option<String>> {
        let mut view = self.view.lock();
        let Some(best) = view.choice.best(found.iter().map(|connection| &connection.identity)) else {
            let outdated = found.first().map(|connection| connection.peer.address);
            return Err(outdated
                .map(|address| format!("{address}: it is writable, but another server was promoted in its place")));
        };
        let connection = found.swap_remove(best);
        let change = view.choice.adopt(&connection.identity);
        if self.target == Target::Primary && change != Change::None {
            view.doubted_before = Some(began);
            self.report_shutdown(&mut view, false);
        }
        if let Change::Moved { from } = change
            && (self.target == Target::Primary || self.breaker().is_down() || self.servers.len() > 1)
        {
            self.raise(EventKind::Failover, format!("now using {} in place of {from}", connection.peer.address));
        }
        Ok(connection)
    }
}
