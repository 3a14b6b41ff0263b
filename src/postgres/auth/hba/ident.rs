//! One line of `pg_ident.conf`: which users a system user or a certificate's name may log in as.

use memchr::memmem;

use super::client::{Client, Missing};
use super::names::User;
use super::pattern::Pattern;
use super::rule::single;
use super::tokens::{Field, HbaError, Line, Place};

const CAPTURE: &[u8] = br"\1";

#[derive(Debug)]
pub struct Mapping {
    place: Place,
    map: Vec<u8>,
    identity: Identity,
    user: User,
}

#[derive(Debug)]
enum Identity {
    Named(Vec<u8>),
    Matching(Pattern),
}

impl Mapping {
    pub fn parse(Line { place, fields }: Line) -> Result<Self, HbaError> {
        Self::from_fields(place.clone(), fields.into_iter()).map_err(|cause| place.error(cause))
    }

    fn from_fields(place: Place, mut fields: impl Iterator<Item = Field>) -> Result<Self, String> {
        let map = single(fields.next(), "map name")?.bytes().into();
        let identity = match single(fields.next(), "system user")?.bytes() {
            [b'/', source @ ..] => Identity::Matching(Pattern::new(source)?),
            name => Identity::Named(name.into()),
        };
        let user = User::parse(&single(fields.next(), "database user")?)?;
        if fields.next().is_some() {
            return Err("the line has over three fields; put a name with spaces in double quotes".into());
        }
        let mapping = Self { place, map, identity, user };
        match mapping.template() {
            Some((pattern, ..)) if !pattern.has_group() => {
                Err(r"\1 needs parentheses in the regular expression".into())
            }
            _ => Ok(mapping),
        }
    }

    pub fn place(&self) -> &Place {
        &self.place
    }

    pub fn is_in(&self, map: &[u8]) -> bool {
        self.map == map
    }

    pub fn role(&self) -> Option<&[u8]> {
        self.user.role()
    }

    pub fn allows(&self, identity: &[u8], client: &Client<'_>) -> Result<bool, Missing> {
        if let Some((pattern, before, after)) = self.template() {
            return Ok(pattern.capture(identity).is_some_and(|name| [before, &name, after].concat() == client.user));
        }
        match &self.identity {
            Identity::Named(name) if name == identity => self.user.matches(client),
            Identity::Matching(pattern) if pattern.matches(identity) => self.user.matches(client),
            _ => Ok(false),
        }
    }

    /// If the user's name has `\1`: the pattern that fills it in, and the name before and after it.
    fn template(&self) -> Option<(&Pattern, &[u8], &[u8])> {
        let (Identity::Matching(pattern), User::Named(name)) = (&self.identity, &self.user) else { return None };
        let (before, rest) = name.split_at_checked(memmem::find(name, CAPTURE)?)?;
        Some((pattern, before, rest.strip_prefix(CAPTURE)?))
    }
}
