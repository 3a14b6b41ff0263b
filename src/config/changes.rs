//! How new settings differ from those in force.

use std::collections::{BTreeMap, BTreeSet};

use super::read::fingerprint;
use super::{Effective, Settings};

/// The keys that a reload cannot change.
const FIXED: &[&str] = &[
    "runtime.workers",
    "runtime.log_format",
    "postgres.listen",
    "postgres.socket_mode",
    "postgres.socket_group",
    "amqp.listen",
    "admin.listen",
];

impl Settings {
    pub fn needs_restart(key: &str) -> bool {
        is_under_any(key, FIXED)
    }

    /// The keys that were added, removed or changed, or whose files were.
    pub fn changes_from(&self, before: &Self) -> Vec<String> {
        let [old, new] = [before, self].map(|settings| {
            BTreeMap::from_iter(settings.effective.iter().map(|setting| (&setting.key, setting.fingerprint)))
        });
        let changed = old.keys().chain(new.keys()).filter(|key| old.get(*key) != new.get(*key));
        BTreeSet::from_iter(changed).into_iter().map(|key| key.to_string()).collect()
    }

    /// Copies from `running` the values that only a restart can change, and returns the keys that differed.
    pub fn keep_fixed(&mut self, running: &Self) -> Vec<String> {
        let mut fixed = FIXED.to_vec();
        (self.runtime.workers, self.runtime.log_format) = (running.runtime.workers, running.runtime.log_format);
        let listeners = [
            keep("postgres", &mut self.postgres, &running.postgres, |new, old| {
                (new.listen, new.socket_group) = (old.listen.clone(), old.socket_group.clone());
                new.socket_mode = old.socket_mode;
            }),
            keep("amqp", &mut self.amqp, &running.amqp, |new, old| new.listen = old.listen),
            keep("admin", &mut self.admin, &running.admin, |new, old| new.listen = old.listen),
        ];
        let needs_restart = Vec::from_iter(listeners.into_iter().flatten());
        let keys = (self.changes_from(running).into_iter())
            .filter(|key| is_under_any(key, &fixed) && !is_under_any(key, &needs_restart));
        let named = needs_restart.iter().map(|section| section.to_string()).chain(keys).collect();

        fixed.extend(needs_restart);
        self.effective.retain(|setting| !is_under_any(&setting.key, &fixed));
        self.effective.extend(running.effective.iter().filter(|setting| is_under_any(&setting.key, &fixed)).cloned());
        named
    }

    /// Changes with any key of these sections, and not with the names of the sections.
    pub fn fingerprint(&self, sections: &[String]) -> u64 {
        let keys = |section: &String| {
            let key = |setting: &Effective| Some((within(&setting.key, section)?.to_owned(), setting.fingerprint));
            BTreeMap::from_iter(self.effective.iter().filter_map(key))
        };
        fingerprint(Vec::from_iter(sections.iter().map(keys)))
    }
}

/// Gives `name` if the section was added or removed, and undoes that.
fn keep<'a, T: Clone>(name: &'a str, new: &mut Option<T>, old: &Option<T>, keys: fn(&mut T, &T)) -> Option<&'a str> {
    let needs_restart = new.is_some() != old.is_some();
    match (&mut *new, old) {
        (Some(new), Some(old)) => keys(new, old),
        _ => new.clone_from(old),
    }
    needs_restart.then_some(name)
}

/// The rest of `key`, if it is `path` or lies under it.
fn within<'a>(key: &'a str, path: &str) -> Option<&'a str> {
    key.strip_prefix(path).filter(|rest| rest.is_empty() || rest.starts_with('.'))
}

fn is_under_any(key: &str, paths: &[&str]) -> bool {
    paths.iter().any(|path| within(key, path).is_some())
}
