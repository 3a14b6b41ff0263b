//! What riprap logs in to a server with, and what it checks a password against.

use ring::rand::{SecureRandom, SystemRandom};
use subtle::ConstantTimeEq;
use zeroize::Zeroizing;

use super::Md5Hash;
use super::scram::{Keys, Verifier};
use crate::net::ServerAddress;

#[derive(Clone)]
pub enum Credential {
    None,
    Password(Zeroizing<Vec<u8>>),
    /// What a client's SCRAM proof revealed.
    Keys(Keys),
    Md5(Md5Hash),
}

/// A password as `pg_authid` stores it.
#[derive(Clone)]
pub enum PasswordHash {
    Scram(Verifier),
    Md5(Md5Hash),
}

/// What a server checked before it accepted a login.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum ServerCheck {
    #[default]
    Password,
    /// No password, but perhaps riprap's own certificate or system user, which say nothing about the client.
    Riprap,
    /// Either `Riprap` or `Nothing`: the server on this Unix socket does not say whether its rule was `peer` or `trust`.
    RiprapOrNothing(ServerAddress),
    Nothing,
}

impl PasswordHash {
    pub fn parse(text: &[u8]) -> Option<Self> {
        Verifier::parse(text).map(Self::Scram).or_else(|| Md5Hash::parse(text).map(Self::Md5))
    }
}

impl Credential {
    pub fn password(password: &[u8]) -> Self {
        Self::Password(password.to_vec().into())
    }

    /// From a password or its MD5 hash.
    pub fn from_secret(secret: &[u8]) -> Self {
        Md5Hash::parse(secret).map_or_else(|| Self::password(secret), Self::Md5)
    }
}

impl PartialEq for Credential {
    fn eq(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::None, Self::None) => true,
            (Self::Password(one), Self::Password(other)) => one.ct_eq(other).into(),
            (Self::Keys(one), Self::Keys(other)) => one == other,
            (Self::Md5(one), Self::Md5(other)) => one == other,
            _ => false,
        }
    }
}

/// Bytes that nobody can guess.
pub fn random<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    SystemRandom::new().fill(&mut bytes).expect("the operating system has no randomness to give");
    bytes
}
