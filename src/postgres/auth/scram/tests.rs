//! Whole exchanges, against RFC 7677's example and verifiers that Postgres made.

use proptest::prelude::*;

use super::{ScramError::*, *};

const NONCE: &str = "rOprNGfwEbeRWgbNEkqO";
const SERVER_NONCE: &str = "%hvYDpWUa2RaTCAfuxFIlj)hNlF$k0";
const CLIENT_FIRST: &str = "n,,n=user,r=rOprNGfwEbeRWgbNEkqO";
const SERVER_FIRST: &str = "r=rOprNGfwEbeRWgbNEkqO%hvYDpWUa2RaTCAfuxFIlj)hNlF$k0,s=W22ZaJ0SNY7soEsUEjb6gQ==,i=4096";
const CLIENT_FINAL: &str = "c=biws,r=rOprNGfwEbeRWgbNEkqO%hvYDpWUa2RaTCAfuxFIlj)hNlF$k0,\
                            p=dHzbZapWIk4jUhN+Ute9ytag9zjfMHgsqmmiz7AndVQ=";
const SERVER_FINAL: &str = "v=6rriTRBi23WpRR/wtup+mMhUZUn/dB5nLTJRsjl95G4=";

fn pencil() -> Verifier {
    Verifier::from_password(b"pencil", &message::decode(b"W22ZaJ0SNY7soEsUEjb6gQ==").unwrap())
}

fn challenge(client_first: &str) -> Result<(Challenge, Vec<u8>), ScramError> {
    Challenge::with_nonce(pencil(), Choice::NotOffered, client_first.as_bytes(), SERVER_NONCE)
}

fn prove(server_first: &str) -> Result<(Proof, Vec<u8>), ScramError> {
    let (attempt, client_first) = Attempt::with_nonce("user", NONCE.into(), Binding::None);
    assert_eq!(client_first, CLIENT_FIRST.as_bytes());
    attempt.prove(ClientSecret::Password(b"pencil"), server_first.as_bytes())
}

fn log_in(verifier: Verifier, knowledge: ClientSecret<'_>) -> Result<Keys, ScramError> {
    log_in_over(Binding::None, Choice::NotOffered, verifier, knowledge)
}

fn log_in_over(
    binding: Binding<'_>,
    choice: Choice<'_>,
    verifier: Verifier,
    knowledge: ClientSecret<'_>,
) -> Result<Keys, ScramError> {
    let (attempt, client_first) = Attempt::new([1; 18], binding);
    let (challenge, server_first) = Challenge::new(verifier, choice, &client_first, [2; 18])?;
    let (proof, client_final) = attempt.prove(knowledge, &server_first)?;
    let (keys, server_final) = challenge.verify(&client_final)?;
    proof.confirm(&server_final).map(|()| keys)
}

#[test]
fn server_follows_rfc_7677() {
    let (challenge, server_first) = challenge(CLIENT_FIRST).unwrap();
    assert_eq!(server_first, SERVER_FIRST.as_bytes());
    assert_eq!(challenge.verify(CLIENT_FINAL.as_bytes()).unwrap().1, SERVER_FINAL.as_bytes());
}

#[test]
fn client_follows_rfc_7677() {
    let (proof, client_final) = prove(SERVER_FIRST).unwrap();
    assert_eq!(client_final, CLIENT_FINAL.as_bytes());
    assert_eq!(proof.confirm(SERVER_FINAL.as_bytes()), Ok(()));
}

#[test]
fn revealed_keys_log_in_until_the_password_is_set_again() {
    let keys = log_in(pencil(), ClientSecret::Password(b"pencil")).unwrap();
    assert_eq!(log_in(pencil(), ClientSecret::Keys(&keys)), Ok(keys.clone()));
    let salted_anew = Verifier::from_password(b"pencil", b"another salt");
    assert_eq!(log_in(salted_anew, ClientSecret::Keys(&keys)), Err(WrongPassword));
}

#[test]
fn unknown_user_fails_like_a_wrong_password() {
    let mock = Verifier::mock(b"nobody", b"secret");
    assert_eq!(log_in(pencil(), ClientSecret::Password(b"pen")), Err(WrongPassword));
    assert_eq!(log_in(mock.clone(), ClientSecret::Password(b"")), Err(WrongPassword));
    assert_eq!(mock, Verifier::mock(b"nobody", b"secret"));
    assert_ne!(mock, Verifier::mock(b"somebody", b"secret"));
    assert_ne!(mock, Verifier::mock(b"nobody", b"other"));
    assert_eq!(mock.kdf().salt.len(), pencil().kdf().salt.len());
}

#[test]
fn passwords_are_normalised_as_postgres_does() {
    // Each was stored by `ALTER ROLE … PASSWORD` on Postgres 15.
    let stored = [
        (
            "I\u{ad}X\u{a0}\u{2168}",
            "SCRAM-SHA-256$4096:fUTwsJFB9I9/KgIEX4VHxw==$\
             xSWAvin5xLGhmKhbyVAQxvFTjwHlsmovbsjqcom2NKs=:WlwUU5VOxONsiJN45AvLs1v3joGQ6Vn+1yanMxmqrRk=",
        ),
        (
            "\u{ad}",
            "SCRAM-SHA-256$4096:Zdn35cV4uuIiqIaBKWIF2Q==$\
             LmRsgJ3GfdcSNdwztIvMPixKPvKAO1Bur3HdN/3TLnU=:OomFZt9clj1LRVA0R67c77JudwpatcI9cXXb0GpzrjY=",
        ),
        (
            "\u{2168}\u{1d2c}",
            "SCRAM-SHA-256$4096:6set4VLKTEiWvtyEoojiUQ==$\
             26JODQ/Z9VzLc1IOd5uOC6Xt28cYcOYbITjDdqtRws0=:gK7DE3SOjd2jDa7M8CNPcTG3nWfZHLsTARu31h2In1I=",
        ),
        (
            "\u{2168}\u{340}",
            "SCRAM-SHA-256$4096:RamcIyDuAosKxFF0sQV4Kw==$\
             FGMZj3flrrljOVq6/I2cumF1FjwolNImjQcsHgSRH64=:+7/3d3HNBfGtxD5SPEmeldDPNmgGAqCTIWfuaF9jFBA=",
        ),
        (
            "\u{627}\u{2168}",
            "SCRAM-SHA-256$4096:KAvs1/AxVId8CQcu7N0Eag==$\
             Ngs857oDTlyZTFdSJdsqcma2mwwbhH7o4bcr68SnL/g=:en4R+g7IMgRYnzAHQAhmOuPlkMBpp0HShQXc60vlKsA=",
        ),
        (
            "\u{5d0}\u{2122}\u{5d0}",
            "SCRAM-SHA-256$4096:4jCzqV2avABiee3reEwJCQ==$\
             QXt9nxdOrug/m/kWy4+/4qXRc704ObmQ0BXZO7GnOTU=:iYvyCh9iXmA+grVPhG9SA/JI+92q8g4UU/pIKe4RmHc=",
        ),
    ];
    for (password, verifier) in stored {
        let verifier = Verifier::parse(verifier.as_bytes()).unwrap();
        let outcome = log_in(verifier, ClientSecret::Password(password.as_bytes()));
        assert!(outcome.is_ok(), "{password:?}");
    }
    assert_eq!(*saslprep::saslprep(b"caf\xe9"), b"caf\xe9");
}

#[test]
fn client_that_could_bind_the_channel_is_accepted() {
    let (challenge, server_first) = challenge(&CLIENT_FIRST.replacen('n', "y", 1)).unwrap();
    let keys = log_in(pencil(), ClientSecret::Password(b"pencil")).unwrap();
    let signed = format!("c=eSws,r={NONCE}{SERVER_NONCE}");
    let transcript = [&CLIENT_FIRST.as_bytes()[3..], &server_first, signed.as_bytes()].join(&b',');
    let proof = keys.proof(&transcript).encode();
    assert_eq!(challenge.verify(format!("{signed},p={proof}").as_bytes()).unwrap().0, keys);
}

#[test]
fn a_bound_exchange_needs_the_same_certificate_on_both_sides_and_cannot_be_downgraded() {
    let over = |binding, choice| log_in_over(binding, choice, pencil(), ClientSecret::Password(b"pencil")).map(drop);
    assert_eq!(over(Binding::EndPoint(b"ours"), Choice::Bound(b"ours")), Ok(()));
    assert_eq!(over(Binding::None, Choice::Declined), Ok(()));
    assert_eq!(over(Binding::EndPoint(b"theirs"), Choice::Bound(b"ours")), Err(OtherChannel));
    assert_eq!(over(Binding::NotOffered, Choice::Declined), Err(Downgraded));
    for (binding, choice) in [
        (Binding::None, Choice::Bound(b"ours")),
        (Binding::NotOffered, Choice::Bound(b"ours")),
        (Binding::EndPoint(b"ours"), Choice::Declined),
    ] {
        assert!(matches!(over(binding, choice), Err(Malformed(_))), "{binding:?} {choice:?}");
    }
}

#[test]
fn server_refuses_malformed_messages() {
    let firsts = ["", "p=tls-server-end-point,,n=,r=a", "n,a=x,n=,r=a", "n,,m=x,n=,r=a", "n,,n=,r=", "n,,n="];
    for first in firsts {
        assert!(matches!(challenge(first), Err(Malformed(_))), "{first}");
    }
    for (from, to) in [("biws", "eSws"), ("k0", "k1"), (",p=", ",q="), ("dVQ=", "")] {
        let changed = CLIENT_FINAL.replace(from, to);
        let outcome = challenge(CLIENT_FIRST).unwrap().0.verify(changed.as_bytes());
        assert!(matches!(outcome, Err(Malformed(_))), "{changed}");
    }
}

#[test]
fn client_refuses_a_server_that_breaks_the_rules() {
    let too_many = (MAX_ITERATIONS + 1).to_string();
    for (from, to) in [("r=r", "r=x"), ("4096", "0"), ("4096", &too_many), ("s=W", "s=!")] {
        let changed = SERVER_FIRST.replace(from, to);
        assert!(matches!(prove(&changed), Err(Malformed(_))), "{changed}");
    }
    let confirm = |last: &str| prove(SERVER_FIRST).unwrap().0.confirm(last.as_bytes());
    assert!(matches!(confirm(&SERVER_FINAL.replace("6r", "7r")), Err(Malformed(_))));
    assert!(matches!(confirm(""), Err(Malformed(_))));
    assert_eq!(confirm("e=invalid-proof"), Err(WrongPassword));
}

#[test]
fn debug_output_holds_no_key() {
    let keys = log_in(pencil(), ClientSecret::Password(b"pencil")).unwrap();
    assert!(format!("{keys:?}").ends_with("client: <secret>, server: <secret> }"));
    assert!(format!("{:?}", pencil()).ends_with("stored: <secret>, server: <secret> }"));
}

proptest! {
    #[test]
    fn no_changed_byte_of_a_proof_is_accepted(at in 0..CLIENT_FINAL.len(), flip in 1..=u8::MAX) {
        let mut changed = CLIENT_FINAL.as_bytes().to_vec();
        changed[at] ^= flip;
        prop_assert!(challenge(CLIENT_FIRST).unwrap().0.verify(&changed).is_err());
    }
}
