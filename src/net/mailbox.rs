//! A slot through which other tasks send a value to a connection's task, without allocating.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, Waker};

use parking_lot::Mutex;

pub struct Mailbox<T> {
    value: Mutex<Option<T>>,
    /// Lets the owner look without taking the lock.
    is_full: AtomicBool,
    owner: Waker,
}

impl<T> Mailbox<T> {
    /// A mailbox that wakes the calling task.
    pub async fn new() -> Arc<Self> {
        let owner = std::future::poll_fn(|cx: &mut Context<'_>| Poll::Ready(cx.waker().clone())).await;
        Arc::new(Self { value: Mutex::new(None), is_full: AtomicBool::new(false), owner })
    }

    /// Replaces any value that has not been taken.
    pub fn put(&self, value: T) {
        let unread = self.value.lock().replace(value);
        self.is_full.store(true, Ordering::Release);
        self.owner.wake_by_ref();
        drop(unread);
    }

    pub fn waker(&self) -> Waker {
        self.owner.clone()
    }

    /// Wakes the owner without sending a value.
    pub fn wake(&self) {
        self.owner.wake_by_ref();
    }

    #[inline]
    pub fn take(&self) -> Option<T> {
        let is_full = self.is_full.load(Ordering::Relaxed) && self.is_full.swap(false, Ordering::Acquire);
        is_full.then(|| self.value.lock().take()).flatten()
    }

    /// Only the task that made the mailbox may wait on it.
    pub async fn next(&self) -> T {
        std::future::poll_fn(|_| self.take().map_or(Poll::Pending, Poll::Ready)).await
    }
}

impl<T> Mailbox<Vec<T>> {
    /// Adds to the values that have not been taken, and drops those that are not `wanted` any more.
    pub fn push(&self, value: T, wanted: impl Fn(&T) -> bool) {
        let mut values = self.value.lock();
        values.get_or_insert_default().retain(wanted);
        values.get_or_insert_default().push(value);
        self.is_full.store(true, Ordering::Release);
        self.owner.wake_by_ref();
    }
}
