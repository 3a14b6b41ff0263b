//! TLS toward clients and toward servers.

use std::process::Command;

use crate::harness::frontend::*;
use crate::harness::{Certificate, Database, Folder, Postgres, Riprap, Tls, Wire, pg_program, run};

const IS_ENCRYPTED: &str = "SELECT ssl FROM pg_stat_ssl WHERE pid = pg_backend_pid()";

pub fn serving(certificate: &Certificate, folder: &Folder) -> String {
    let cert = folder.write("server.crt", &certificate.cert_pem);
    let key = folder.write("server.key", &certificate.key_pem);
    format!("[postgres.tls]\ncert = {cert:?}\nkey = {key:?}\n")
}

/// Whether riprap's connection is encrypted, or `None` if it lets no client in.
async fn encrypts(db: &Database, mode: &str, authority: Option<&Certificate>) -> Option<bool> {
    let folder = Folder::new();
    let ca = authority.map(|certificate| format!("ca = {:?}", folder.write("ca.crt", &certificate.ca_pem)));
    let settings =
        format!("outage_timeout = '100ms'\n[postgres.server_tls]\nmode = '{mode}'\n{}", ca.unwrap_or_default());
    let riprap = Riprap::start(db, &settings).await;
    match db.via(&riprap).attempt().await {
        Ok(mut client) => Some(client.value(IS_ENCRYPTED).await == "t"),
        Err(refusal) => {
            let said = format!("{:?}", refusal.assert_fatal("57P03"));
            assert!(said.contains("TLS") || said.contains("certificate"), "no cause in {said}");
            None
        }
    }
}

#[tokio::test]
async fn a_client_gets_tls_by_request_or_direct() {
    let (db, folder) = (Database::shared().await, Folder::new());
    let certificate = Certificate::new("localhost");
    let riprap = Riprap::start(&db, &serving(&certificate, &folder)).await;
    for how in [Tls::Requested, Tls::Direct] {
        let mut client = db.via(&riprap).tls(how, &certificate).wire().await;
        let large = "x".repeat(3_000_000);
        let echo = [parse("", "SELECT $1::text"), bind("", "", &[&large]), execute(""), sync()];
        assert!(client.request(echo).await.value() == large, "{how:?}");
    }
}

#[tokio::test]
async fn with_no_certificate_libpq_still_gets_tls() {
    let db = Database::shared().await;
    let riprap = Riprap::start(&db, "tls.require = true").await;
    for mode in ["prefer", "require"] {
        let url = format!("{}?sslmode={mode}", db.via(&riprap).url());
        let output = run(Command::new(pg_program("psql")).args(["-XAtc", "SELECT 6 * 7", &url])).await;
        assert_eq!(output, "42\n");
    }
}

#[tokio::test]
async fn required_tls_refuses_a_plain_client_before_asking_for_its_password() {
    let db = Database::shared().await;
    let riprap = Riprap::start(&db, "tls.require = true").await;
    let refusal = db.via(&riprap).refusal().await;
    assert_eq!(refusal.assert_fatal("28000").tags(), "E");
    assert!(refusal.error().message().contains("TLS"), "{refusal:?}");
}

#[tokio::test]
async fn plain_text_behind_a_tls_request_is_never_taken_as_encrypted() {
    let db = Database::shared().await;
    let riprap = Riprap::start(&db, "connect_timeout = '5m'").await;
    let mut client = Wire::open(riprap.address).await;
    client.send([opening(SSL_REQUEST, &[]), db.via(&riprap).startup()]).await;
    let refusal = client.until_closed().await;
    assert_eq!(refusal.assert_fatal("08P01").tags(), "E");
    assert!(refusal.error().message().contains("unencrypted"), "{refusal:?}");
}

#[tokio::test]
async fn server_modes_that_do_not_verify_are_libpqs() {
    let server = Postgres::with_tls(&Certificate::new("elsewhere.test")).await;
    let (secure, plain) = (server.database().await, Database::shared().await);
    assert_eq!(encrypts(&secure, "disable", None).await, Some(false));
    assert_eq!(encrypts(&secure, "prefer", None).await, Some(true));
    assert_eq!(encrypts(&secure, "require", None).await, Some(true));
    assert_eq!(encrypts(&plain, "prefer", None).await, Some(false));
    assert_eq!(encrypts(&plain, "require", None).await, None);
}

#[tokio::test]
async fn verify_ca_checks_the_authority_and_verify_full_the_name_too() {
    let (right, misnamed) = (Certificate::new("127.0.0.1"), Certificate::new("elsewhere.test"));
    let servers = (Postgres::with_tls(&right).await, Postgres::with_tls(&misnamed).await);
    let (db, misnamed_db) = (servers.0.database().await, servers.1.database().await);
    assert_eq!(encrypts(&db, "verify-full", Some(&right)).await, Some(true));
    assert_eq!(encrypts(&db, "verify-ca", Some(&misnamed)).await, None);
    assert_eq!(encrypts(&misnamed_db, "verify-ca", Some(&misnamed)).await, Some(true));
    assert_eq!(encrypts(&misnamed_db, "verify-full", Some(&misnamed)).await, None);
}

#[tokio::test]
async fn large_rows_and_cancels_work_with_tls_on_both_sides() {
    let (certificate, folder) = (Certificate::new("localhost"), Folder::new());
    let server = Postgres::with_tls(&certificate).await;
    server.set_hba("hostssl all all 127.0.0.1/32 scram-sha-256").await;
    let db = server.database().await;
    let riprap = Riprap::start(&db, &(serving(&certificate, &folder) + "require = true")).await;
    let mut client = db.via(&riprap).tls(Tls::Requested, &certificate).wire().await;
    let large = "x".repeat(8_000_000);
    let echo = [parse("", "SELECT $1::text"), bind("", "", &[&large]), execute(""), sync()];
    assert!(client.request(echo).await.value() == large);

    client.start("SELECT pg_sleep(600)").await;
    db.wait_for_sleeper().await;
    // In plain text, as libpq before 17 sends it.
    client.cancel().await;
    assert!(client.reply().await.error().message().contains("user request"));
}
