//! What a session has under way beside its two sockets: a cancel, the look-up of a lost commit, and signals to other clients.

use std::task::{Context, Poll};

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use tokio::task::JoinHandle;

use super::registry::Done;
use crate::postgres::continuity::Finding;
use crate::postgres::session::Target;

/// It takes memory only while something is under way.
#[derive(Default)]
pub(super) struct Background(Option<Box<Tasks>>);

#[derive(Default)]
struct Tasks {
    cancel: Option<BoxFuture<'static, bool>>,
    /// Whoever asked for the cancel waits until this is dropped.
    cancel_request: Option<Done>,
    look_up: Option<BoxFuture<'static, Finding>>,
    locate: Option<BoxFuture<'static, Vec<Target>>>,
    /// They are spawned, so that they go on if the client leaves.
    signals: Vec<JoinHandle<bool>>,
}

/// The result of something that was under way.
pub(super) enum Finished {
    Cancel { was_delivered: bool },
    LookUp(Finding),
    Locate(Vec<Target>),
}

impl Background {
    #[inline]
    pub fn is_idle(&self) -> bool {
        self.0.is_none()
    }

    pub fn cancel(&mut self, cancel: impl Future<Output = bool> + Send + 'static) {
        self.tasks().cancel = Some(cancel.boxed());
    }

    /// Keeps `request` for as long as a cancel is on its way to the server.
    pub fn hold_until_cancelled(&mut self, request: Done) {
        if let Some(tasks) = self.0.as_mut().filter(|tasks| tasks.cancel.is_some()) {
            tasks.cancel_request = Some(request);
        }
    }

    #[inline]
    pub fn drop_cancel(&mut self) {
        self.0.iter_mut().for_each(|tasks| (tasks.cancel, tasks.cancel_request) = (None, None));
    }

    /// Gives up any earlier look-up.
    pub fn look_up(&mut self, look_up: impl Future<Output = Finding> + Send + 'static) {
        self.tasks().look_up = Some(look_up.boxed());
    }

    pub fn drop_look_up(&mut self) {
        self.0.iter_mut().for_each(|tasks| tasks.look_up = None);
    }

    /// Gives up any earlier search.
    pub fn locate(&mut self, search: impl Future<Output = Vec<Target>> + Send + 'static) {
        self.tasks().locate = Some(search.boxed());
    }

    pub fn signal(&mut self, delivery: impl Future<Output = bool> + Send + 'static) {
        self.tasks().signals.push(tokio::spawn(delivery));
    }

    /// The client must not have its answer while this holds: its signal could still hit what it makes the target do next.
    #[inline]
    pub fn is_signalling(&self) -> bool {
        self.0.as_ref().is_some_and(|tasks| !tasks.signals.is_empty())
    }

    /// The next result, if there is one. Otherwise the task is woken when there is.
    pub fn poll(&mut self, cx: &mut Context<'_>) -> Option<Finished> {
        let tasks = self.0.as_mut()?;
        tasks.signals.retain_mut(|delivery| delivery.poll_unpin(cx).is_pending());
        let finished = take_result(&mut tasks.look_up, cx)
            .map(Finished::LookUp)
            .or_else(|| take_result(&mut tasks.cancel, cx).map(|was_delivered| Finished::Cancel { was_delivered }))
            .or_else(|| take_result(&mut tasks.locate, cx).map(Finished::Locate));
        tasks.cancel_request.take_if(|_| tasks.cancel.is_none());
        self.0
            .take_if(|it| it.cancel.is_none() && it.look_up.is_none() && it.locate.is_none() && it.signals.is_empty());
        finished
    }

    fn tasks(&mut self) -> &mut Tasks {
        self.0.get_or_insert_default()
    }
}

fn take_result<T>(future: &mut Option<BoxFuture<'static, T>>, cx: &mut Context<'_>) -> Option<T> {
    let Poll::Ready(result) = future.as_mut()?.poll_unpin(cx) else { return None };
    *future = None;
    Some(result)
}
