//! Asking a client for its password, or for proof of it.

use std::time::Duration;

use tokio::io::AsyncReadExt;
use tokio::task::spawn_blocking;
use zeroize::Zeroizing;

use super::startup::LoginStream;
use crate::config::Secret;
use crate::net::{Buffer, PendingLogin, Socket, tls};
use crate::postgres::auth::scram::{Challenge, Choice, ScramError, Verifier};
use crate::postgres::auth::{Credential, Md5Hash, random};
use crate::postgres::memory::Reservation;
use crate::postgres::signal::{Fault, Signal};
use crate::postgres::wire::backend::{auth, authentication};
use crate::postgres::wire::frontend::PASSWORD;
use crate::postgres::wire::{HEADER, Notice, Reader, SqlState, measure};

/// The server's own limit, which leaves room for tokens.
const MAX_ANSWER: usize = 65_535;

pub(super) enum Proved {
    /// With what riprap can now log in to a server.
    Password(Credential),
    Token(Secret),
}

pub(super) struct AuthExchange {
    pub stream: LoginStream,
    /// Bytes to send with the next authentication request, or with the end of the login.
    pub out: Buffer,
    /// How long the client may take over each answer.
    pub timeout: Duration,
    pub pending: PendingLogin,
    pub memory: Reservation,
}

impl AuthExchange {
    /// Counts `bytes` toward the memory budget until the login ends.
    pub fn reserve(&mut self, bytes: usize) -> Result<(), Signal> {
        self.memory.grow(bytes).then_some(()).ok_or_else(Signal::no_memory_for_login)
    }

    pub fn is_tls(&self) -> bool {
        self.stream.get_ref().is_tls()
    }

    pub fn socket(&self) -> &Socket {
        self.stream.get_ref().socket()
    }

    pub async fn password(&mut self) -> Result<Credential, Fault> {
        match self.ask(auth::CLEARTEXT, &[]).await?.split_last() {
            Some((0, [])) => Err(Notice::fatal(SqlState::INVALID_PASSWORD, "empty password returned by client").into()),
            Some((0, password)) if !password.contains(&0) => Ok(Credential::password(password)),
            _ => Err(Notice::violation("invalid password packet").into()),
        }
    }

    /// Has the client prove the password of `hash`, or else the console's `token`.
    pub async fn md5(&mut self, user: &[u8], hash: Md5Hash, token: Option<Secret>) -> Result<Proved, Fault> {
        let salt: [u8; 4] = random();
        let answer = self.ask(auth::MD5, &salt).await?;
        let is_token =
            |token: &Secret| Md5Hash::new(user, token.expose().trim().as_bytes()).is_answered_by(&salt, &answer);
        match token.filter(is_token) {
            Some(token) => Ok(Proved::Token(token)),
            None if hash.is_answered_by(&salt, &answer) => Ok(Proved::Password(Credential::Md5(hash))),
            None => Err(Notice::wrong_password(user).into()),
        }
    }

    /// As [`Self::md5`]. `tls` is what took this client's handshake, if it made one.
    pub async fn scram(
        &mut self,
        user: &[u8],
        verifier: Verifier,
        tls: Option<&tls::Listener>,
        token: Option<Secret>,
    ) -> Result<Proved, Fault> {
        let failure = |error| match error {
            ScramError::WrongPassword => Notice::wrong_password(user),
            ScramError::Malformed(_) => Notice::violation(error.to_string()),
            ScramError::Downgraded | ScramError::OtherChannel => {
                Notice::fatal(SqlState::INVALID_AUTHORIZATION, error.to_string())
            }
        };
        let end_point = tls.filter(|_| self.is_tls()).and_then(tls::Listener::end_point);
        let plus = end_point.map_or(Vec::new(), |_| [auth::SCRAM_PLUS, b"\0"].concat());
        let answer = self.ask(auth::SASL, &[&plus, auth::SCRAM, b"\0\0"].concat()).await?;
        let mut answer = Reader(&answer);
        let (choice, first) = match (answer.string(), answer.value(), end_point) {
            (Some(auth::SCRAM_PLUS), Some(Some(first)), Some(hash)) => (Choice::Bound(hash), first),
            (Some(auth::SCRAM), Some(Some(first)), Some(_)) => (Choice::Declined, first),
            (Some(auth::SCRAM), Some(Some(first)), None) => (Choice::NotOffered, first),
            _ => return Err(Notice::violation("client selected an invalid SASL authentication mechanism").into()),
        };
        let (challenge, server_first) = Challenge::new(verifier, choice, first, random()).map_err(failure)?;
        let proof = self.ask(auth::SASL_CONTINUE, &server_first).await?;
        if let Some(token) = token
            && let Some(signature) = verify_token(challenge.clone(), &proof, token.clone()).await
        {
            authentication(&mut self.out, auth::SASL_FINAL, &signature);
            return Ok(Proved::Token(token));
        }
        let (keys, signature) = challenge.verify(&proof).map_err(failure)?;
        authentication(&mut self.out, auth::SASL_FINAL, &signature);
        Ok(Proved::Password(Credential::Keys(keys)))
    }

    async fn ask(&mut self, step: i32, data: &[u8]) -> Result<Zeroizing<Vec<u8>>, Fault> {
        authentication(&mut self.out, step, data);
        // libpq hangs up here when it has to prompt for the password.
        let hung_up = |_| Notice::fatal(SqlState::CONNECTION_FAILURE, "the client hung up before it gave a password");
        let ask = async {
            self.stream.get_mut().send(&mut self.out).await.map_err(hung_up)?;
            let mut header = [0; HEADER];
            self.stream.read_exact(&mut header).await.map_err(hung_up)?;
            let Ok(Some((PASSWORD, length @ ..=MAX_ANSWER))) = measure(&header) else {
                return Err(
                    Notice::violation(format!("expected a password message of at most {MAX_ANSWER} bytes")).into()
                );
            };
            if !self.memory.grow(length) {
                return Err(Signal::no_memory_for_login().into());
            }
            let mut body = Zeroizing::new(vec![0; length - HEADER]);
            self.stream.read_exact(&mut body).await.map_err(hung_up)?;
            Ok(body)
        };
        let outcome = self.pending.wait(self.timeout, ask).await;
        outcome.unwrap_or_else(|| Err(Notice::violation("the client took too long to give its password").into()))
    }
}

/// The server's final message, if the client has proved the token under the salt that it was given.
async fn verify_token(challenge: Challenge, proof: &[u8], token: Secret) -> Option<Vec<u8>> {
    let challenge = spawn_blocking(move || challenge.for_password(token.expose().trim().as_bytes())).await.ok()??;
    challenge.verify(proof).ok().map(|(_, signature)| signature)
}
