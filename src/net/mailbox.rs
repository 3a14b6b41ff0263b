//! A slot through which other tasks reach a connection's task, with no allocation per letter.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, Waker};

use parking_lot::Mutex;

pub struct Mailbox<T> {
    letter: Mutex<Option<T>>,
    /// Lets the owner look without taking the lock.
    has_letter: AtomicBool,
    owner: Waker,
}

impl<T> Mailbox<T> {
    /// A mailbox that wakes the calling task.
    pub async fn new() -> Arc<Self> {
        let owner = std::future::poll_fn(|cx: &mut Context<'_>| Poll::Ready(cx.waker().clone())).await;
        Arc::new(Self { letter: Mutex::new(None), has_letter: AtomicBool::new(false), owner })
    }

    /// Replaces any letter that has not been taken.
    pub fn put(&self, letter: T) {
        let unread = self.letter.lock().replace(letter);
        self.has_letter.store(true, Ordering::Release);
        self.owner.wake_by_ref();
        drop(unread);
    }

    /// Has the owner look for news that is kept elsewhere.
    pub fn wake(&self) {
        self.owner.wake_by_ref();
    }

    #[inline]
    pub fn take(&self) -> Option<T> {
        let has_letter = self.has_letter.load(Ordering::Relaxed) && self.has_letter.swap(false, Ordering::Acquire);
        has_letter.then(|| self.letter.lock().take()).flatten()
    }

    /// Only the task that made the mailbox may wait on it.
    pub async fn next(&self) -> T {
        std::future::poll_fn(|_| self.take().map_or(Poll::Pending, Poll::Ready)).await
    }
}
