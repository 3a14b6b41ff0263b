//! The client's side: proves a password or keys to a server, and checks that the server knew them.

use super::ScramError::{Malformed, WrongPassword};
use super::keys::{KdfParams, Secret};
use super::message::{encode, take, take_nonce};
use super::{Binding, Keys, ScramError};

/// The most hashing that a server may ask for. It cannot be interrupted, so no deadline bounds it.
pub const MAX_ITERATIONS: u32 = 1_000_000;

/// The secret from which riprap makes its proof.
#[derive(Clone, Copy)]
pub enum ClientSecret<'a> {
    Password(&'a [u8]),
    Keys(&'a Keys),
}

/// An exchange that awaits the server's first message.
#[derive(Debug)]
pub struct Attempt {
    nonce: String,
    bare: String,
    binding: Vec<u8>,
}

impl Attempt {
    /// Starts an exchange, and gives the client's first message.
    pub fn new(nonce: [u8; 18], binding: Binding<'_>) -> (Self, Vec<u8>) {
        // Postgres takes the user from the startup message.
        Self::with_nonce("", encode(&nonce), binding)
    }

    pub(super) fn with_nonce(user: &str, nonce: String, binding: Binding<'_>) -> (Self, Vec<u8>) {
        let bare = format!("n={user},r={nonce}");
        let client_first = format!("{}{bare}", binding.header()).into_bytes();
        (Self { nonce, bare, binding: binding.data() }, client_first)
    }

    /// Answers the server's challenge with the client's final message.
    pub fn prove(self, secret: ClientSecret<'_>, server_first: &[u8]) -> Result<(Proof, Vec<u8>), ScramError> {
        let mut rest = server_first;
        let nonce = take_nonce(&mut rest)
            .filter(|nonce| nonce.starts_with(self.nonce.as_bytes()))
            .ok_or(Malformed("the nonce is not this exchange's"))?;
        let kdf = take(&mut rest, b's')
            .zip(take(&mut rest, b'i'))
            .and_then(|(salt, iterations)| KdfParams::parse(salt, iterations))
            .ok_or(Malformed("the server's salt or iteration count is not valid"))?;

        let keys = match secret {
            ClientSecret::Keys(keys) if *keys.kdf() == kdf => keys.clone(),
            // The password was set again since the keys were learnt.
            ClientSecret::Keys(_) => return Err(WrongPassword),
            ClientSecret::Password(_) if kdf.iterations.get() > MAX_ITERATIONS => {
                return Err(Malformed(
                    "the server asks for over 1,000,000 iterations; \
                     lower scram_iterations and set the password again",
                ));
            }
            ClientSecret::Password(password) => Keys::derive(password, kdf),
        };

        let signed = [format!("c={},r=", encode(&self.binding)).as_bytes(), nonce].concat();
        let transcript = [self.bare.as_bytes(), server_first, &signed].join(&b',');
        let client_final = [&signed, b",p=".as_slice(), keys.proof(&transcript).encode().as_bytes()].concat();
        Ok((Proof { expected: keys.server_signature(&transcript) }, client_final))
    }
}

/// An exchange that awaits the server's final message.
#[derive(Debug)]
pub struct Proof {
    expected: Secret,
}

impl Proof {
    /// Checks that the server holds the verifier, and is not merely saying yes.
    pub fn confirm(self, mut server_final: &[u8]) -> Result<(), ScramError> {
        if take(&mut server_final, b'e').is_some() {
            return Err(WrongPassword);
        }
        match take(&mut server_final, b'v').and_then(Secret::decode) {
            Some(signature) if signature == self.expected => Ok(()),
            _ => Err(Malformed("the server did not prove that it knows the password")),
        }
    }
}
