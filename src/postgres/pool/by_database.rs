//! What the pools of one database share, whatever their users.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

/// Each value lasts for as long as a pool holds it.
pub(super) struct ByDatabase<T>(Mutex<HashMap<Box<[u8]>, Weak<T>>>);

impl<T> Default for ByDatabase<T> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<T> ByDatabase<T> {
    pub fn get_or_insert_with(&self, database: &[u8], new: impl FnOnce() -> T) -> Arc<T> {
        let mut values = self.0.lock();
        values.get(database).and_then(Weak::upgrade).unwrap_or_else(|| {
            values.retain(|_, value| value.strong_count() > 0);
            let value = Arc::new(new());
            values.insert(database.into(), Arc::downgrade(&value));
            value
        })
    }

    pub fn all(&self) -> Vec<(Box<[u8]>, Arc<T>)> {
        self.0.lock().iter().filter_map(|(database, value)| Some((database.clone(), value.upgrade()?))).collect()
    }
}
