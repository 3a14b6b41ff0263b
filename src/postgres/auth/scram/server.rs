//! The server's side: challenges a client and checks its proof.

use super::ScramError::{Malformed, WrongPassword};
use super::keys::Secret;
use super::message::{decode, encode, take, take_nonce};
use super::{Binding, Keys, MAX_ITERATIONS, ScramError, Verifier};

/// What became of the offer of SCRAM-SHA-256-PLUS.
#[derive(Clone, Copy, Debug)]
pub enum Choice<'a> {
    NotOffered,
    Declined,
    /// With the hash of the certificate that the client was shown.
    Bound(&'a [u8]),
}

/// An exchange that awaits the client's final message.
#[derive(Clone, Debug)]
pub struct Challenge {
    verifier: Verifier,
    binding: Vec<u8>,
    is_bound: bool,
    nonce: Vec<u8>,
    transcript: Vec<u8>,
}

impl Challenge {
    /// Answers the client's first message with the server's.
    pub fn new(
        verifier: Verifier,
        choice: Choice<'_>,
        client_first: &[u8],
        nonce: [u8; 18],
    ) -> Result<(Self, Vec<u8>), ScramError> {
        Self::with_nonce(verifier, choice, client_first, &encode(&nonce))
    }

    pub(super) fn with_nonce(
        verifier: Verifier,
        choice: Choice<'_>,
        first: &[u8],
        nonce: &str,
    ) -> Result<(Self, Vec<u8>), ScramError> {
        let binding = match (first, choice) {
            ([b'p', ..], Choice::Bound(hash)) => Binding::EndPoint(hash),
            (_, Choice::Bound(_)) => return Err(Malformed("SCRAM-SHA-256-PLUS was selected without channel binding")),
            ([b'p', ..], _) => return Err(Malformed("channel binding needs SCRAM-SHA-256-PLUS")),
            ([b'y', ..], Choice::Declined) => return Err(ScramError::Downgraded),
            ([b'y', ..], Choice::NotOffered) => Binding::NotOffered,
            _ => Binding::None,
        };
        let bare = first.strip_prefix(binding.header().as_bytes()).ok_or(match first {
            [b'p', ..] => Malformed("the only channel binding is tls-server-end-point"),
            [b'n' | b'y', b',', b'a', ..] => Malformed("an authorization identity is not supported"),
            _ => Malformed("the first message has no valid header"),
        })?;
        let mut rest = bare;
        // As in Postgres, the name that counts is the startup message's.
        take(&mut rest, b'n').ok_or(Malformed("the first message has no user attribute"))?;
        let theirs = take_nonce(&mut rest).ok_or(Malformed("the client's nonce is not valid"))?;

        let nonce = [theirs, nonce.as_bytes()].concat();
        let kdf = verifier.kdf();
        let kdf = format!(",s={},i={}", encode(&kdf.salt), kdf.iterations);
        let server_first = [b"r=", nonce.as_slice(), kdf.as_bytes()].concat();
        let transcript = [bare, &server_first].join(&b',');
        Ok((
            Self { verifier, binding: binding.data(), is_bound: matches!(choice, Choice::Bound(_)), nonce, transcript },
            server_first,
        ))
    }

    /// The same exchange, in which the client must have proved `password`. This hashes the password, which blocks.
    pub fn for_password(self, password: &[u8]) -> Option<Self> {
        let kdf = self.verifier.kdf().clone();
        (kdf.iterations.get() <= MAX_ITERATIONS).then(|| Self { verifier: Verifier::derive(password, kdf), ..self })
    }

    /// Checks the proof, and gives the keys that it reveals and the server's final message.
    pub fn verify(self, client_final: &[u8]) -> Result<(Keys, Vec<u8>), ScramError> {
        let mut parts = client_final.rsplitn(2, |&byte| byte == b',');
        let proof = parts.next().and_then(|mut last| Secret::decode(take(&mut last, b'p')?));
        let (proof, signed) = proof.zip(parts.next()).ok_or(Malformed("the final message has no valid proof"))?;

        let mut rest = signed;
        if take(&mut rest, b'c').and_then(decode).as_ref() != Some(&self.binding) {
            let differs = Malformed("the channel binding differs from the first message's");
            return Err(if self.is_bound { ScramError::OtherChannel } else { differs });
        }
        if take_nonce(&mut rest) != Some(&self.nonce) {
            return Err(Malformed("the nonce is not this exchange's"));
        }

        let transcript = [&self.transcript, signed].join(&b',');
        let keys = self.verifier.check(proof, &transcript).ok_or(WrongPassword)?;
        let server_final = format!("v={}", keys.server_signature(&transcript).encode());
        Ok((keys, server_final.into_bytes()))
    }
}
