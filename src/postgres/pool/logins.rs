//! What a pool remembers of its logins, so that most need no server.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use crate::postgres::auth::Credential;
use crate::postgres::session::{Reported, Settings};

/// How many different sets of startup parameters are remembered.
const MAX_GREETINGS: usize = 64;
const APPLICATION_NAME: &[u8] = b"application_name";

#[derive(Default)]
pub(super) struct Logins {
    remembered: Option<Remembered>,
    /// The server is known to ask for a password.
    pub asks_password: bool,
    /// What the server reported at login, by the startup parameters that it depends on.
    greetings: VecDeque<(Settings, Reported, Instant)>,
}

struct Remembered {
    credential: Credential,
    accepted_at: Instant,
    standing: Standing,
}

#[derive(PartialEq)]
enum Standing {
    Good,
    /// It must be checked again, whatever its age.
    Expired,
    Refused,
}

/// How old a memory may be.
#[derive(Clone, Copy)]
pub(super) enum Freshness {
    Within(Duration),
    /// The server cannot be asked.
    Any,
}

impl Logins {
    /// The greeting for a client with these `settings`, if `offered` is known to be good.
    pub fn recall(
        &self,
        offered: &Credential,
        settings: &Settings,
        freshness: Freshness,
        now: Instant,
    ) -> Option<Reported> {
        let remembered = self.remembered.as_ref().filter(|known| known.standing != Standing::Refused)?;
        let key = greeting_key(settings);
        let (_, greeting, greeted_at) = self.greetings.iter().find(|greeting| greeting.0 == key)?;
        let is_fresh = match freshness {
            Freshness::Within(age) => remembered.standing == Standing::Good && now < *greeted_at + age,
            Freshness::Any => true,
        };
        let mut greeting =
            (is_fresh && (self.is_trusted() || remembered.credential == *offered)).then(|| greeting.clone())?;
        if let Some(name) = settings
            .get(APPLICATION_NAME)
            .filter(|name| is_echoed(name) && greeting.get(APPLICATION_NAME) != Some(name))
        {
            greeting.set(APPLICATION_NAME, name);
        }
        Some(greeting)
    }

    /// The server has accepted `credential`, which takes over from any other.
    pub fn accept(&mut self, credential: Credential, now: Instant) {
        self.asks_password = credential != Credential::None;
        self.remembered = Some(Remembered { credential, accepted_at: now, standing: Standing::Good });
    }

    pub fn greeted(&mut self, settings: &Settings, greeting: Reported, now: Instant) {
        let key = greeting_key(settings);
        self.greetings.retain(|greeting| greeting.0 != key);
        self.greetings.push_front((key, greeting, now));
        self.greetings.truncate(MAX_GREETINGS);
    }

    /// The server has refused `credential`. If that is the remembered one, says whether this is news.
    pub fn refuse(&mut self, credential: &Credential) -> Option<bool> {
        let remembered = self.remembered.as_mut().filter(|known| known.credential == *credential)?;
        Some(std::mem::replace(&mut remembered.standing, Standing::Refused) != Standing::Refused)
    }

    /// Has `credential` checked again, if it is the remembered one.
    pub fn doubt(&mut self, credential: &Credential) {
        if self.credential() == *credential {
            self.expire();
        }
    }

    pub fn expire(&mut self) {
        if let Some(remembered) = self.remembered.as_mut().filter(|known| known.standing == Standing::Good) {
            remembered.standing = Standing::Expired;
        }
    }

    /// Whether the server has accepted `offered`, however long ago, and not refused it since.
    pub fn remembers(&self, offered: &Credential) -> bool {
        self.accepted_at().is_some() && (self.is_trusted() || self.credential() == *offered)
    }

    /// The server asks riprap for no password.
    pub fn is_trusted(&self) -> bool {
        self.remembered.as_ref().is_some_and(|known| known.credential == Credential::None)
    }

    pub fn credential(&self) -> Credential {
        self.remembered.as_ref().map_or(Credential::None, |known| known.credential.clone())
    }

    /// When the remembered credential was last accepted, unless it has been refused since.
    pub fn accepted_at(&self) -> Option<Instant> {
        self.remembered.as_ref().filter(|known| known.standing != Standing::Refused).map(|known| known.accepted_at)
    }
}

/// The startup parameters that the server could refuse or report differently. Custom settings and
/// a plain application name are neither, and may differ for every client.
fn greeting_key(settings: &Settings) -> Settings {
    Settings::new(settings.iter().filter(|(name, _)| !name.contains(&b'.')).map(|(name, value)| match &**name {
        APPLICATION_NAME if is_echoed(value) => (name.clone(), Box::default()),
        _ => (name.clone(), value.clone()),
    }))
}

/// Whether the server keeps an application name as it is.
fn is_echoed(name: &[u8]) -> bool {
    name.len() <= crate::postgres::wire::MAX_NAME && name.iter().all(|byte| (b' '..=b'~').contains(byte))
}

#[cfg(test)]
mod tests {
    use super::*;

    const MINUTE: Duration = Duration::from_secs(60);

    fn named(application: &str) -> Settings {
        Settings::new([(APPLICATION_NAME.into(), application.as_bytes().into())])
    }

    #[test]
    fn a_password_is_recalled_until_it_is_old_replaced_or_refused() {
        let (mut logins, start) = (Logins::default(), Instant::now());
        let (old, new) = (Credential::password(b"old"), Credential::password(b"new"));
        logins.accept(old.clone(), start);
        logins.greeted(&named("a"), Reported::default(), start);
        let fresh = Freshness::Within(MINUTE);

        let greeting = logins.recall(&old, &named("b"), fresh, start).unwrap();
        assert_eq!(greeting.get(APPLICATION_NAME), Some(&b"b"[..]));
        assert!(logins.recall(&new, &named("a"), Freshness::Any, start).is_none());
        assert!(logins.recall(&Credential::None, &named("a"), Freshness::Any, start).is_none());
        assert!(logins.recall(&old, &named("a"), fresh, start + MINUTE).is_none());
        assert!(logins.recall(&old, &named("a"), Freshness::Any, start + MINUTE).is_some());

        assert_eq!(logins.refuse(&new), None, "a wrong guess changes nothing");
        logins.accept(new.clone(), start);
        assert!(logins.recall(&old, &named("a"), fresh, start).is_none());
        assert_eq!((logins.refuse(&new), logins.refuse(&new)), (Some(true), Some(false)));
        assert!(logins.recall(&new, &named("a"), Freshness::Any, start).is_none());
    }
}
