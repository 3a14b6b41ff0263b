//! SCRAM-SHA-256-PLUS toward clients and toward servers.

use postgres_protocol::authentication::sasl::{ChannelBinding, ScramSha256};

use super::{EC, Pki, assert_says, listing, psql, stored_hash};
use crate::harness::frontend::{frame, sized, text};
use crate::harness::{Certificate, Database, Folder, Riprap, Tls};

const REQUIRE: &str = "sslmode=require&channel_binding=require";

#[tokio::test]
async fn both_sides_bind_with_the_hash_of_each_certificate_from_its_reload_on() {
    let pki = Pki::new().await;
    let server = pki.server().await;
    let db = server.database().await;
    let common = listing(&db, &stored_hash(&db).await, &pki.0) + "auth.login_cache = 0\n";
    let common = common + "server_tls.channel_binding = 'require'\n";
    let riprap = Riprap::start(&db, &common).await;
    assert_eq!(psql(&db.via(&riprap), REQUIRE).await, Ok(()), "with a self-signed certificate");

    let ecdsa = ["sha224", "sha384", "sha512"].map(|hash| format!("{EC} -{hash}"));
    let rsa = ["rsa:2048 -sha256", "rsa:2048 -sha384 -sigopt rsa_padding_mode:pss"];
    for how in ecdsa.iter().map(String::as_str).chain(rsa) {
        pki.self_sign("own", how).await;
        server.write("server.crt", &pki.read("own.crt"));
        server.write("server.key", &pki.read("own.key"));
        server.reload().await;
        riprap.reload(&format!("{common}[postgres.tls]\n{}", pki.settings("own"))).await;
        assert_eq!(psql(&db.via(&riprap), REQUIRE).await, Ok(()), "{how}");
    }
    assert_says(psql(&db.via(&riprap).password("wrong"), REQUIRE).await, "password authentication failed");
    assert_eq!(psql(&db.via(&riprap), "sslmode=require&channel_binding=disable").await, Ok(()));
}

#[tokio::test]
async fn a_signature_without_a_hash_gives_plain_scram_unless_binding_is_required() {
    let pki = Pki::new().await;
    pki.self_sign("root", "ed25519").await;
    let server = pki.server().await;
    let db = server.database().await;
    let common = listing(&db, &db.password, &pki.0) + "auth.login_cache = 0\n";
    let riprap = Riprap::start(&db, &format!("{common}[postgres.tls]\n{}", pki.settings("root"))).await;
    assert_eq!(psql(&db.via(&riprap), "sslmode=require").await, Ok(()));
    riprap.reload(&format!("{common}server_tls.channel_binding = 'require'")).await;
    assert_says(psql(&db.via(&riprap), "").await, "no channel binding");
}

#[tokio::test]
async fn a_server_that_does_not_bind_gets_no_password_when_binding_is_required() {
    let pki = Pki::new().await;
    let server = pki.server().await;
    let db = server.database().await;
    let riprap = Riprap::start(&db, "server_tls.channel_binding = 'require'\nauth.login_cache = 0").await;
    db.via(&riprap).wire().await.assert_usable().await;
    for method in ["password", "trust"] {
        server.set_hba(&format!("host all all 127.0.0.1/32 {method}")).await;
        assert!(db.via(&riprap).refusal().await.assert_fatal("28000").error().message().contains("no channel binding"));
    }
}

#[tokio::test]
async fn a_client_that_saw_no_offer_or_another_certificate_is_refused() {
    let (db, folder, certificate) = (Database::shared().await, Folder::new(), Certificate::new("localhost"));
    let settings = listing(&db, &db.password, &folder) + &crate::gateway::tls::serving(&certificate, &folder);
    let riprap = Riprap::start(&db, &settings).await;
    let login = db.via(&riprap).tls(Tls::Requested, &certificate);
    for (mechanism, binding, message) in [
        ("SCRAM-SHA-256", ChannelBinding::unrequested(), "negotiation error"),
        ("SCRAM-SHA-256-PLUS", ChannelBinding::tls_server_end_point(vec![0; 32]), "check failed"),
    ] {
        let (mut wire, mut scram) = (login.open().await, ScramSha256::new(db.password.as_bytes(), binding));
        wire.send([login.startup(), frame(b'p', [text(mechanism), sized(scram.message())].concat())]).await;
        assert_eq!(&wire.next().await.unwrap().body[4..], b"SCRAM-SHA-256-PLUS\0SCRAM-SHA-256\0\0");
        let mut answer = wire.next().await.unwrap();
        if answer.tag == 'R' {
            scram.update(&answer.body[4..]).unwrap();
            wire.send([frame(b'p', scram.message())]).await;
            answer = wire.next().await.unwrap();
        }
        assert!(answer.fields().code() == "28000" && answer.fields().message().contains(message), "{answer:?}");
    }
}
