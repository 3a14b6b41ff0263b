//! Both sides of Postgres's MD5 challenge, for a user of whom riprap knows only an MD5 hash.

use md5::{Digest, Md5};
use subtle::ConstantTimeEq;
use zeroize::Zeroizing;

/// The hash of a password and its user, in hex. It is enough to answer a challenge.
#[derive(Clone)]
pub struct Md5Hash(Zeroizing<[u8; 32]>);

impl Md5Hash {
    pub fn new(user: &[u8], password: &[u8]) -> Self {
        let mut digits = Zeroizing::new([0; 32]);
        let digest = Md5::new().chain_update(password).chain_update(user).finalize();
        hex::encode_to_slice(digest, &mut *digits).expect("an MD5 hash has 32 digits");
        Self(digits)
    }

    /// Reads it as `pg_authid` has it.
    pub fn parse(text: &[u8]) -> Option<Self> {
        let digits = <[u8; 32]>::try_from(text.strip_prefix(b"md5")?).ok()?;
        digits.iter().all(|digit| matches!(digit, b'0'..=b'9' | b'a'..=b'f')).then(|| Self(digits.into()))
    }

    /// The body of the password message that answers `salt`.
    pub fn answer(&self, salt: &[u8]) -> Vec<u8> {
        format!("md5{}\0", hex::encode(Md5::new().chain_update(*self.0).chain_update(salt).finalize())).into_bytes()
    }

    pub fn is_answered_by(&self, salt: &[u8], answer: &[u8]) -> bool {
        self.answer(salt).ct_eq(answer).into()
    }
}

impl PartialEq for Md5Hash {
    fn eq(&self, other: &Self) -> bool {
        self.0.ct_eq(&*other.0).into()
    }
}
