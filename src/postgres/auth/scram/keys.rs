//! The secrets that SCRAM derives from a password.

use std::{fmt, num::NonZeroU32};

use ring::{digest, hmac, pbkdf2};
use subtle::ConstantTimeEq;
use zeroize::Zeroizing;

use super::{message, saslprep::saslprep};

/// Postgres's defaults, so that riprap's own verifiers look like the server's.
const ITERATIONS: NonZeroU32 = NonZeroU32::new(4096).expect("4096 is not zero");
const SALT_LEN: usize = 16;

/// A SHA-256 value that is wiped when dropped, compared in constant time and never printed.
#[derive(Clone, Default)]
pub(super) struct Secret(Zeroizing<[u8; 32]>);

impl Secret {
    pub fn decode(base64: &[u8]) -> Option<Self> {
        let bytes = Zeroizing::new(message::decode(base64)?);
        Some(Self(Zeroizing::new(bytes.as_slice().try_into().ok()?)))
    }

    pub fn encode(&self) -> String {
        message::encode(&*self.0)
    }

    fn sign(&self, text: &[u8]) -> Self {
        Self::from_sha256(hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, &*self.0), text))
    }

    fn hash(&self) -> Self {
        Self::from_sha256(digest::digest(&digest::SHA256, &*self.0))
    }

    fn xor(mut self, other: &Self) -> Self {
        self.0.iter_mut().zip(*other.0).for_each(|(a, b)| *a ^= b);
        self
    }

    fn from_sha256(output: impl AsRef<[u8]>) -> Self {
        let mut secret = Self::default();
        secret.0.copy_from_slice(output.as_ref());
        secret
    }
}

impl PartialEq for Secret {
    fn eq(&self, other: &Self) -> bool {
        self.0.ct_eq(&*other.0).into()
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("<secret>")
    }
}

/// The parameters that derive keys from a password. They are not secret.
#[derive(Debug, Clone, PartialEq)]
pub(super) struct KdfParams {
    pub salt: Vec<u8>,
    pub iterations: NonZeroU32,
}

impl KdfParams {
    pub fn parse(salt: &[u8], iterations: &[u8]) -> Option<Self> {
        Some(Self { salt: message::decode(salt)?, iterations: str::from_utf8(iterations).ok()?.parse().ok()? })
    }

    fn standard(salt: &[u8]) -> Self {
        Self { salt: salt.to_vec(), iterations: ITERATIONS }
    }
}

/// Enough to log in to any server that holds the matching [`Verifier`].
#[derive(Debug, Clone, PartialEq)]
pub struct Keys {
    kdf: KdfParams,
    client: Secret,
    server: Secret,
}

impl Keys {
    pub(super) fn derive(password: &[u8], kdf: KdfParams) -> Self {
        let mut salted = Secret::default();
        pbkdf2::derive(pbkdf2::PBKDF2_HMAC_SHA256, kdf.iterations, &kdf.salt, &saslprep(password), &mut *salted.0);
        Self { kdf, client: salted.sign(b"Client Key"), server: salted.sign(b"Server Key") }
    }

    pub(super) fn kdf(&self) -> &KdfParams {
        &self.kdf
    }

    /// The client's proof for an exchange with this `transcript`.
    pub(super) fn proof(&self, transcript: &[u8]) -> Secret {
        self.client.hash().sign(transcript).xor(&self.client)
    }

    /// The signature with which the server ends that exchange.
    pub(super) fn server_signature(&self, transcript: &[u8]) -> Secret {
        self.server.sign(transcript)
    }
}

/// Enough to check a client's proof, but not to make one.
#[derive(Debug, Clone, PartialEq)]
pub struct Verifier {
    kdf: KdfParams,
    stored: Secret,
    server: Secret,
}

impl Verifier {
    /// What every verifier in `pg_authid` starts with.
    pub const PREFIX: &[u8] = b"SCRAM-SHA-256$";

    /// Reads `SCRAM-SHA-256$<iterations>:<salt>$<stored key>:<server key>`.
    pub fn parse(text: &[u8]) -> Option<Self> {
        let (kdf, keys) = message::split_once(text.strip_prefix(Self::PREFIX)?, b'$')?;
        let (iterations, salt) = message::split_once(kdf, b':')?;
        let (stored, server) = message::split_once(keys, b':')?;
        let kdf = KdfParams::parse(salt, iterations)?;
        Some(Self { kdf, stored: Secret::decode(stored)?, server: Secret::decode(server)? })
    }

    pub fn from_password(password: &[u8], salt: &[u8]) -> Self {
        Self::derive(password, KdfParams::standard(salt))
    }

    pub(super) fn derive(password: &[u8], kdf: KdfParams) -> Self {
        let Keys { kdf, client, server } = Keys::derive(password, kdf);
        Self { kdf, stored: client.hash(), server }
    }

    pub(super) fn kdf(&self) -> &KdfParams {
        &self.kdf
    }

    /// The keys that `proof` reveals, if it is right for an exchange with this `transcript`.
    pub(super) fn check(self, proof: Secret, transcript: &[u8]) -> Option<Keys> {
        let Self { kdf, stored, server } = self;
        let client = proof.xor(&stored.sign(transcript));
        (client.hash() == stored).then_some(Keys { kdf, client, server })
    }

    /// Takes the place of the verifier of an unknown user, who must fail exactly like a wrong password.
    ///
    /// No proof matches: it would take a key whose SHA-256 is all zeros.
    pub fn mock(user: &[u8], secret: &[u8]) -> Self {
        Self { kdf: KdfParams::standard(&salt_for(user, secret)), stored: Secret::default(), server: Secret::default() }
    }
}

/// A salt that is the same for a user wherever and whenever `secret` is.
pub fn salt_for(user: &[u8], secret: &[u8]) -> Vec<u8> {
    let tag = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, secret), user);
    tag.as_ref().iter().copied().take(SALT_LEN).collect()
}
