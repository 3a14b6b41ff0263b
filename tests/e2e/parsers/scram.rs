//! Neither side of SCRAM is convinced by messages that were made without the password.

use std::sync::LazyLock;

use riprap::postgres::auth::scram::{Attempt, Binding, Challenge, Choice, ClientSecret, Keys, Verifier};

const NONCE: [u8; 18] = [0; 18];

static SECRETS: LazyLock<(Verifier, Keys)> = LazyLock::new(|| {
    let verifier = Verifier::from_password(b"secret", b"salt");
    let (attempt, first) = Attempt::new(NONCE, Binding::None);
    let (challenge, question) = Challenge::new(verifier.clone(), Choice::NotOffered, &first, NONCE).unwrap();
    let (_, proof) = attempt.prove(ClientSecret::Password(b"secret"), &question).unwrap();
    (verifier, challenge.verify(&proof).unwrap().0)
});

/// The input is two messages, with a line feed between.
pub fn check(input: &[u8]) {
    let (verifier, keys) = &*SECRETS;
    let mut messages = input.splitn(2, |byte| *byte == b'\n');
    let (first, last) = (messages.next().unwrap_or_default(), messages.next().unwrap_or_default());
    let _ = Verifier::parse(first);
    for choice in [Choice::NotOffered, Choice::Declined, Choice::Bound(b"hash")] {
        if let Ok((challenge, _)) = Challenge::new(verifier.clone(), choice, first, NONCE) {
            assert!(challenge.verify(last).is_err());
        }
    }
    if let Ok((proof, _)) = Attempt::new(NONCE, Binding::None).0.prove(ClientSecret::Keys(keys), first) {
        assert!(proof.confirm(last).is_err());
    }
}
