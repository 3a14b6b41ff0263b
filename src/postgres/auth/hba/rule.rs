//! One line of `pg_hba.conf`.

use super::client::{Client, Missing, any};
use super::hosts::Hosts;
use super::method::{CertificateCheck, Requirement};
use super::names::{Database, User};
use super::tokens::{Field, HbaError, Line, Place, Token};

#[derive(Debug)]
pub struct Rule {
    place: Place,
    source: Source,
    databases: Vec<Database>,
    users: Vec<User>,
    requirement: Requirement,
}

#[derive(Debug)]
enum Source {
    Local,
    Host(Encryption, Hosts),
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Encryption {
    Any,
    Tls,
    NoTls,
    /// riprap declines GSS encryption, so no client has it.
    Gss,
    NoGss,
}

impl Rule {
    pub(super) fn parse(Line { place, fields }: Line) -> Result<Self, HbaError> {
        Self::from_fields(place.clone(), fields.into_iter()).map_err(|cause| place.error(cause))
    }

    fn from_fields(place: Place, mut fields: impl Iterator<Item = Field>) -> Result<Self, String> {
        let encryption = match &*single(fields.next(), "connection type")?.text() {
            "local" => None,
            "host" => Some(Encryption::Any),
            "hostssl" => Some(Encryption::Tls),
            "hostnossl" => Some(Encryption::NoTls),
            "hostgssenc" => Some(Encryption::Gss),
            "hostnogssenc" => Some(Encryption::NoGss),
            "include" | "include_if_exists" | "include_dir" => {
                return Err("an include takes one path; put it in double quotes if it has spaces".into());
            }
            other => {
                let known = "local, host, hostssl or hostnossl";
                return Err(format!("invalid connection type {other:?}; write {known}, in lower case"));
            }
        };
        let databases = list(fields.next(), "database")?.iter().map(Database::parse).collect::<Result<_, _>>()?;
        let users = list(fields.next(), "user")?.iter().map(User::parse).collect::<Result<_, _>>()?;
        let source = match encryption {
            None => Source::Local,
            Some(encryption) => {
                let address = single(fields.next(), "address")?;
                Source::Host(encryption, Hosts::parse(&address, || single(fields.next(), "mask"))?)
            }
        };
        let method = single(fields.next(), "authentication method")?;
        let requirement = Requirement::parse(&method, encryption.is_none(), fields.flatten())?;
        if requirement.certificate != CertificateCheck::None && encryption != Some(Encryption::Tls) {
            return Err("a client certificate can be asked for only on a hostssl line".into());
        }
        Ok(Self { place, source, databases, users, requirement })
    }

    pub fn place(&self) -> &Place {
        &self.place
    }

    pub fn requirement(&self) -> &Requirement {
        &self.requirement
    }

    pub(super) fn matches(&self, client: &Client<'_>) -> Result<bool, Missing> {
        let source = match (&self.source, client.address) {
            (Source::Local, None) => Ok(true),
            (Source::Host(encryption, hosts), Some(address)) if encryption.matches(client.is_tls) => {
                hosts.matches(address, &client.facts)
            }
            _ => Ok(false),
        };
        let database = any(self.databases.iter().map(|database| database.matches(client)));
        let user = any(self.users.iter().map(|user| user.matches(client)));
        let fails = [source, database, user].map(|answer| answer.map(|matches| !matches));
        any(fails).map(|fails| !fails)
    }

    pub(super) fn needs_roles(&self) -> bool {
        self.databases.iter().any(|database| matches!(database, Database::SameRole)) || self.roles().next().is_some()
    }

    pub(super) fn roles(&self) -> impl Iterator<Item = &[u8]> {
        self.users.iter().filter_map(User::role)
    }

    /// False for a rule that PgBouncer skips, or by which it matches nobody.
    pub fn is_read_alike_by_pgbouncer(&self) -> bool {
        let source = match &self.source {
            Source::Local => true,
            Source::Host(Encryption::Gss | Encryption::NoGss, _) => false,
            Source::Host(_, hosts) => hosts.is_read_alike_by_pgbouncer(),
        };
        let has_pattern = self.databases.iter().any(|database| matches!(database, Database::Matching(_)))
            || self.users.iter().any(|user| matches!(user, User::Matching(_)));
        source && !has_pattern && !self.needs_roles() && !self.requirement.has_certificate_option()
    }
}

impl Encryption {
    fn matches(self, is_tls: bool) -> bool {
        match self {
            Self::Any | Self::NoGss => true,
            Self::Tls => is_tls,
            Self::NoTls => !is_tls,
            Self::Gss => false,
        }
    }
}

fn list(field: Option<Field>, what: &str) -> Result<Field, String> {
    field.ok_or_else(|| format!("the line ends before its {what}"))
}

pub(super) fn single(field: Option<Field>, what: &str) -> Result<Token, String> {
    let tokens = <[Token; 1]>::try_from(list(field, what)?);
    tokens.map(|[token]| token).map_err(|_| format!("write exactly one {what} on each line"))
}
