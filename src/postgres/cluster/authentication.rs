//! Answering a server's request for a password.

use super::connection::{DialError, Exchange, NOT_POSTGRES};
use crate::config::{ChannelBinding, ServerTls};
use crate::net::{Stream, tls};
use crate::postgres::auth::scram::{Attempt, Binding, ClientSecret, ScramError};
use crate::postgres::auth::{Credential, Md5Hash, ServerCheck, random};
use crate::postgres::wire::backend::{AUTHENTICATION, ERROR, auth};
use crate::postgres::wire::frontend::PASSWORD;
use crate::postgres::wire::{Notice, Reader, SqlState, write};

/// One login, with what its connection can prove.
pub(super) struct Authentication<'a> {
    user: &'a [u8],
    credential: &'a Credential,
    /// The hash of the server's certificate, if the channel is to be bound.
    end_point: Option<Vec<u8>>,
    must_bind: bool,
    /// riprap has a certificate, which the server may take in place of a password.
    has_own_identity: bool,
}

impl<'a> Authentication<'a> {
    pub fn new(user: &'a [u8], credential: &'a Credential, stream: &Stream, settings: &ServerTls) -> Self {
        let certificate = stream.peer_certificate().filter(|_| settings.channel_binding != ChannelBinding::Disable);
        Self {
            user,
            credential,
            end_point: certificate.and_then(tls::end_point),
            must_bind: settings.channel_binding == ChannelBinding::Require,
            has_own_identity: stream.is_tls() && settings.cert.is_some(),
        }
    }

    pub async fn run(self, exchange: &mut Exchange<'_>) -> Result<ServerCheck, DialError> {
        let (step, data) = next_step(exchange).await?;
        let offers = |mechanism| step == auth::SASL && data.split(|byte| *byte == 0).any(|name| name == mechanism);
        let binding = match &self.end_point {
            Some(hash) if offers(auth::SCRAM_PLUS) => Binding::EndPoint(hash),
            _ if self.must_bind => {
                return Err(refusal(
                    "the server offers no channel binding, which postgres.server_tls.channel_binding requires",
                    "Have pg_hba.conf ask riprap's address for scram-sha-256 over TLS, with an RSA or ECDSA certificate.",
                ));
            }
            Some(_) => Binding::NotOffered,
            None => Binding::None,
        };
        let has_scram = offers(mechanism(binding));
        match (step, self.credential) {
            (auth::OK, _) => return Ok(if self.has_own_identity { ServerCheck::Riprap } else { ServerCheck::Nothing }),
            (auth::CLEARTEXT | auth::MD5 | auth::SASL, Credential::None) => return Err(DialError::NeedsPassword),
            (auth::CLEARTEXT, Credential::Password(password)) => write(&mut exchange.out, PASSWORD, &[password, b"\0"]),
            (auth::MD5, Credential::Password(password)) => {
                write(&mut exchange.out, PASSWORD, &[&Md5Hash::new(self.user, password).answer(&data)])
            }
            (auth::MD5, Credential::Md5(hash)) => write(&mut exchange.out, PASSWORD, &[&hash.answer(&data)]),
            (_, Credential::Password(password)) if has_scram => {
                self.scram(exchange, binding, ClientSecret::Password(password)).await?
            }
            (_, Credential::Keys(keys)) if has_scram => self.scram(exchange, binding, ClientSecret::Keys(keys)).await?,
            (_, Credential::Md5(_)) => {
                return Err(refusal(
                    "riprap has only an MD5 hash of this user's password, and the server does not ask for MD5",
                    "Copy the user's SCRAM verifier from pg_authid to the users file.",
                ));
            }
            _ => {
                return Err(refusal(
                    &format!("the server asks for authentication method {step}, which riprap cannot answer"),
                    "Have pg_hba.conf ask riprap's address for scram-sha-256.",
                ));
            }
        }
        expect(exchange, auth::OK).await.map(|_| ServerCheck::Password)
    }

    async fn scram(
        &self,
        exchange: &mut Exchange<'_>,
        binding: Binding<'_>,
        secret: ClientSecret<'_>,
    ) -> Result<(), DialError> {
        let failure = |error| match error {
            ScramError::WrongPassword => DialError::Refused(Notice::wrong_password(self.user)),
            _ => DialError::unreachable(error),
        };
        let (attempt, first) = Attempt::new(random(), binding);
        write(&mut exchange.out, PASSWORD, &[mechanism(binding), b"\0", &(first.len() as u32).to_be_bytes(), &first]);
        let (proof, last) = attempt.prove(secret, &expect(exchange, auth::SASL_CONTINUE).await?).map_err(failure)?;
        write(&mut exchange.out, PASSWORD, &[&last]);
        proof.confirm(&expect(exchange, auth::SASL_FINAL).await?).map_err(failure)
    }
}

fn mechanism(binding: Binding<'_>) -> &'static [u8] {
    if let Binding::EndPoint(_) = binding { auth::SCRAM_PLUS } else { auth::SCRAM }
}

fn refusal(message: &str, hint: &str) -> DialError {
    Notice::fatal(SqlState::INVALID_AUTHORIZATION, message).with(Notice::HINT, hint).into()
}

async fn expect(exchange: &mut Exchange<'_>, wanted: i32) -> Result<Vec<u8>, DialError> {
    match next_step(exchange).await? {
        (step, data) if step == wanted => Ok(data),
        (step, _) => Err(DialError::unreachable(format!("it sent authentication step {step} out of turn"))),
    }
}

async fn next_step(exchange: &mut Exchange<'_>) -> Result<(i32, Vec<u8>), DialError> {
    let (tag, body) = exchange.next().await?;
    let mut rest = Reader(&body);
    match (tag, rest.i32()) {
        (AUTHENTICATION, Some(step)) => Ok((step, rest.0.to_vec())),
        (ERROR, _) => Err(Notice::parse(&body).into()),
        _ => Err(DialError::unreachable(NOT_POSTGRES)),
    }
}
