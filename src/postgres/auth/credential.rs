//! What riprap logs in to a server with.

use ring::rand::{SecureRandom, SystemRandom};
use subtle::ConstantTimeEq;
use zeroize::Zeroizing;

use super::scram::Keys;

#[derive(Clone)]
pub enum Credential {
    None,
    Password(Zeroizing<Vec<u8>>),
    /// What a client's SCRAM proof revealed.
    Keys(Keys),
}

impl Credential {
    pub fn password(password: &[u8]) -> Self {
        Self::Password(password.to_vec().into())
    }
}

impl PartialEq for Credential {
    fn eq(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::None, Self::None) => true,
            (Self::Password(one), Self::Password(other)) => one.ct_eq(other).into(),
            (Self::Keys(one), Self::Keys(other)) => one == other,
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
