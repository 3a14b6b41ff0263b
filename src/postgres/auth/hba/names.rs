//! The entries of a rule's database and user fields.

use super::client::{Client, Missing};
use super::pattern::Pattern;
use super::tokens::Token;

#[derive(Debug)]
pub enum Database {
    All,
    SameUser,
    SameRole,
    Replication,
    Matching(Pattern),
    Named(Vec<u8>),
}

#[derive(Debug)]
pub enum User {
    All,
    MemberOf(Vec<u8>),
    Matching(Pattern),
    Named(Vec<u8>),
}

impl Database {
    /// Quotes make a keyword a name, but as in Postgres they leave a regular expression one.
    pub fn parse(token: &Token) -> Result<Self, String> {
        Ok(match (token.unquoted(), token.bytes()) {
            (Some(b"all"), _) => Self::All,
            (Some(b"sameuser"), _) => Self::SameUser,
            (Some(b"samerole" | b"samegroup"), _) => Self::SameRole,
            (Some(b"replication"), _) => Self::Replication,
            (_, [b'/', source @ ..]) => Self::Matching(Pattern::new(source)?),
            (_, name) => Self::Named(name.into()),
        })
    }

    pub fn matches(&self, client: &Client<'_>) -> Result<bool, Missing> {
        let Some(database) = client.database else { return Ok(matches!(self, Self::Replication)) };
        match self {
            Self::All => Ok(true),
            Self::SameUser => Ok(database == client.user),
            Self::SameRole => client.is_member_of(database),
            Self::Replication => Ok(false),
            Self::Matching(pattern) => Ok(pattern.matches(database)),
            Self::Named(name) => Ok(name == database),
        }
    }
}

impl User {
    pub fn parse(token: &Token) -> Result<Self, String> {
        Ok(match (token.unquoted(), token.bytes()) {
            (Some(b"all"), _) => Self::All,
            (Some([b'+', role @ ..]), _) => Self::MemberOf(role.into()),
            (_, [b'/', source @ ..]) => Self::Matching(Pattern::new(source)?),
            (_, name) => Self::Named(name.into()),
        })
    }

    pub fn role(&self) -> Option<&[u8]> {
        if let Self::MemberOf(role) = self { Some(role) } else { None }
    }

    pub fn matches(&self, client: &Client<'_>) -> Result<bool, Missing> {
        match self {
            Self::All => Ok(true),
            Self::MemberOf(role) => client.is_member_of(role),
            Self::Matching(pattern) => Ok(pattern.matches(client.user)),
            Self::Named(name) => Ok(name == client.user),
        }
    }
}
