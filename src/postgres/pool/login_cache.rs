//! A pool's cache of accepted logins, so that most clients log in without a server.

use std::time::{Duration, Instant};

use hashlink::LruCache;

use crate::postgres::auth::Credential;
use crate::postgres::session::{Reported, Settings};
use crate::postgres::wire::MAX_NAME;
use crate::postgres::wire::startup::Parameter;

/// How many different sets of startup parameters are cached.
const MAX_REPORTS: usize = 256;
/// How long a report lasts while logins keep finding the same fingerprint, which does not cover everything that can
/// make a startup parameter invalid.
const REPORT_LIFETIME: Duration = Duration::from_secs(60);
const APPLICATION_NAME: &[u8] = b"application_name";

pub(super) struct LoginCache {
    cached: Option<CachedCredential>,
    asks_password: bool,
    /// By the startup parameters that affect them.
    reports: LruCache<Vec<Parameter>, Report>,
    /// When a check of the cached credential last found no room on the server.
    full_at: Option<Instant>,
}

/// What the server reported at a login.
struct Report {
    reported: Reported,
    at: Instant,
    trust: Trust,
}

#[derive(PartialEq)]
enum Trust {
    /// It holds for as long as the fingerprint is the same.
    Settled,
    /// The defaults may have changed during its login, so it lasts no longer than that login's credential.
    Unsettled,
    /// It serves only while the server cannot be asked.
    Expired,
}

struct CachedCredential {
    credential: Credential,
    accepted_at: Instant,
    validity: Validity,
}

#[derive(PartialEq)]
enum Validity {
    Valid,
    /// The credential must be checked again, whatever its age.
    Expired,
    Refused,
}

impl Default for LoginCache {
    fn default() -> Self {
        Self { cached: None, asks_password: false, reports: LruCache::new(MAX_REPORTS), full_at: None }
    }
}

impl LoginCache {
    /// The parameters to report to a client with these `settings`, if `offered` is known to be valid. What is known
    /// must have been younger than `max_age` when the client `arrived`, so that one check serves all who waited for it.
    pub fn look_up(
        &mut self,
        offered: &Credential,
        settings: &Settings,
        max_age: Option<Duration>,
        arrived: Instant,
    ) -> Option<Reported> {
        let is_accepted = self.is_cached(offered);
        let cached = self.cached.as_ref().filter(|_| is_accepted)?;
        let report = self.reports.get(&cache_key(settings))?;
        let is_fresh = |max_age: Duration| {
            let lifetime = if report.trust == Trust::Settled { max_age.max(REPORT_LIFETIME) } else { max_age };
            let is_valid = cached.validity == Validity::Valid && arrived < cached.accepted_at + max_age;
            (is_valid && report.trust != Trust::Expired && arrived < report.at + lifetime)
                || self.full_at.is_some_and(|at| arrived < at + max_age)
        };
        let mut reported = max_age.is_none_or(is_fresh).then(|| report.reported.clone())?;
        let name = settings.get(APPLICATION_NAME).filter(|name| is_echoed(name));
        if let Some(name) = name.filter(|name| reported.get(APPLICATION_NAME) != Some(name)) {
            reported.set(APPLICATION_NAME, name);
        }
        Some(reported)
    }

    /// Caches a `credential` that the server has accepted, in place of any other.
    pub fn accept(&mut self, credential: Credential, now: Instant) {
        self.asks_password = credential != Credential::None;
        self.full_at = None;
        self.cached = Some(CachedCredential { credential, accepted_at: now, validity: Validity::Valid });
    }

    pub fn store_reported(&mut self, settings: &Settings, reported: Reported, at: Instant, is_settled: bool) {
        let trust = if is_settled { Trust::Settled } else { Trust::Unsettled };
        self.reports.insert(cache_key(settings), Report { reported, at, trust });
    }

    pub fn expire_reports(&mut self) {
        self.reports.iter_mut().for_each(|(_, report)| report.trust = Trust::Expired);
    }

    /// Admits nobody, even during an outage, until a login has been checked.
    pub fn forget_reports(&mut self) {
        self.reports.clear();
    }

    /// Records that the server had no room to check `credential`, so that not every client asks it again.
    pub fn note_full(&mut self, credential: &Credential, now: Instant) {
        if self.is_cached(credential) {
            self.full_at = Some(now);
        }
    }

    /// Records that the server refused `credential`. If it is the cached one, says whether this is the first refusal.
    pub fn refuse(&mut self, credential: &Credential) -> Option<bool> {
        let cached = self.cached.as_mut().filter(|known| known.credential == *credential)?;
        Some(std::mem::replace(&mut cached.validity, Validity::Refused) != Validity::Refused)
    }

    pub fn expire_if(&mut self, credential: &Credential) {
        if self.credential() == *credential {
            self.expire();
        }
    }

    pub fn expire(&mut self) {
        if let Some(cached) = self.cached.as_mut().filter(|known| known.validity == Validity::Valid) {
            cached.validity = Validity::Expired;
        }
    }

    /// Whether the server has accepted `offered`, however long ago, and not refused it since.
    pub fn is_cached(&self, offered: &Credential) -> bool {
        self.accepted_at().is_some() && (self.is_trusted() || self.credential() == *offered)
    }

    /// Whether the server is known to ask for a password.
    pub fn asks_password(&self) -> bool {
        self.asks_password
    }

    pub fn note_asks_password(&mut self) {
        self.asks_password = true;
    }

    /// The server asks riprap for no password.
    pub fn is_trusted(&self) -> bool {
        self.cached.as_ref().is_some_and(|known| known.credential == Credential::None)
    }

    pub fn credential(&self) -> Credential {
        self.cached.as_ref().map_or(Credential::None, |known| known.credential.clone())
    }

    /// When the cached credential was last accepted, unless it has been refused since.
    pub fn accepted_at(&self) -> Option<Instant> {
        self.cached.as_ref().filter(|known| known.validity != Validity::Refused).map(|known| known.accepted_at)
    }
}

/// The startup parameters that the server could refuse or report differently. That leaves out custom settings and a
/// plain application name, which may differ for every client.
fn cache_key(settings: &Settings) -> Vec<Parameter> {
    let key = |(name, value): &Parameter| match &**name {
        APPLICATION_NAME if is_echoed(value) => (name.clone(), Box::default()),
        _ => (name.clone(), value.clone()),
    };
    settings.iter().filter(|(name, _)| !name.contains(&b'.')).map(key).collect()
}

/// Whether the server keeps an application name as it is.
fn is_echoed(name: &[u8]) -> bool {
    name.len() <= MAX_NAME && name.iter().all(|byte| (b' '..=b'~').contains(byte))
}

#[cfg(test)]
mod tests {
    use super::*;

    const MINUTE: Duration = Duration::from_secs(60);

    fn named(application: &str) -> Settings {
        Settings::new([(APPLICATION_NAME.into(), application.as_bytes().into())])
    }

    #[test]
    fn a_password_is_cached_until_it_is_old_replaced_or_refused() {
        let (mut logins, start) = (LoginCache::default(), Instant::now());
        let (old, new) = (Credential::password(b"old"), Credential::password(b"new"));
        logins.accept(old.clone(), start);
        logins.store_reported(&named("a"), Reported::default(), start, true);
        let fresh = Some(MINUTE);

        let reported = logins.look_up(&old, &named("b"), fresh, start).unwrap();
        assert_eq!(reported.get(APPLICATION_NAME), Some(&b"b"[..]));
        assert!(logins.look_up(&new, &named("a"), None, start).is_none());
        assert!(logins.look_up(&Credential::None, &named("a"), None, start).is_none());
        assert!(logins.look_up(&old, &named("a"), fresh, start + MINUTE).is_none());
        assert!(logins.look_up(&old, &named("a"), None, start + MINUTE).is_some());

        assert_eq!(logins.refuse(&new), None, "a wrong guess changes nothing");
        logins.accept(new.clone(), start);
        assert!(logins.look_up(&old, &named("a"), fresh, start).is_none());
        assert_eq!((logins.refuse(&new), logins.refuse(&new)), (Some(true), Some(false)));
        assert!(logins.look_up(&new, &named("a"), None, start).is_none());
    }
}
