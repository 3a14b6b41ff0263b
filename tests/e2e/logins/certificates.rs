//! The certificates of clients, and riprap's own toward the server.

use super::{EC, Pki, assert_says, listing, psql};
use crate::cli::{finish, riprap};
use crate::harness::{Database, Riprap};

const MISSING: &str = "connection requires a valid client certificate";
const MISNAMED: &str = "certificate authentication failed";

#[tokio::test]
async fn every_client_can_be_made_to_show_a_certificate() {
    let (db, pki) = (Database::shared().await, Pki::new().await);
    let subject = format!("/CN={}", db.user);
    pki.issue("own", &subject, "").await;
    pki.issue("other", "/CN=other", &format!("extendedKeyUsage=clientAuth\nsubjectAltName=DNS:{}", db.user)).await;
    pki.issue("server", &subject, "extendedKeyUsage=serverAuth").await;
    pki.self_sign(&db.user, EC).await;
    let settings = |ca: &str, more| format!("tls.client_ca = '{}.crt'\n{more}", pki.path(ca));
    let riprap = Riprap::start(&db, &settings("root", "")).await;
    let login = db.via(&riprap);
    let with = async |name| psql(&login, &pki.options(name)).await;

    assert_eq!((with("own").await, with("other").await), (Ok(()), Ok(())));
    assert_eq!(psql(&login, &(pki.options("own") + "&ssl_max_protocol_version=TLSv1.2")).await, Ok(()));
    assert_says(psql(&login.clone().password("wrong"), &pki.options("own")).await, "password authentication failed");
    assert_says(psql(&login, "sslmode=require").await, MISSING);
    assert_says(psql(&login, "sslmode=disable").await, "requires TLS");
    assert_says(with(&db.user).await, "alert");
    assert_says(with("server").await, "alert");

    riprap.reload(&settings("root", "tls.client_cert = 'verify-full'")).await;
    assert_eq!(with("own").await, Ok(()));
    assert_says(with("other").await, MISNAMED);
    riprap.reload(&settings("root", "tls.client_cert = 'verify-full'\ntls.client_dns_names = true")).await;
    assert_eq!(with("other").await, Ok(()));

    riprap.reload(&settings(&db.user, "")).await;
    assert_eq!(with(&db.user).await, Ok(()));
    assert_says(with("own").await, "alert");
}

#[tokio::test]
async fn a_rule_can_ask_for_a_certificate_beside_a_password_or_in_its_place() {
    let (db, pki) = (Database::shared().await, Pki::new().await);
    pki.issue("own", &format!("/CN={}", db.user), "").await;
    pki.issue("other", "/DC=example/O=Müller,Inc/CN=other/emailAddress=a@example.com", "").await;
    let maps = format!(
        "dn \"emailAddress=a@example.com,CN=other,O=M\\C3\\BCller\\,Inc,DC=example\" {0}\ncn other {0}",
        db.user
    );
    let common = format!(
        "{}tls = {{ client_ca = '{}', client_cert = 'optional' }}\nauth.ident_file = {:?}\n",
        listing(&db, &db.password, &pki.0),
        pki.path("root.crt"),
        pki.0.write("ident", maps)
    );
    let riprap = Riprap::start(&db, &format!("{common}auth.hba = ['hostssl all all all md5']")).await;
    assert_eq!(psql(&db.via(&riprap), "sslmode=require").await, Ok(()));
    for (method, needs_password, admitted) in [
        ("md5 clientcert=verify-ca", true, &["own", "other"][..]),
        ("md5 clientcert=verify-full", true, &["own"]),
        ("trust clientcert=verify-ca", true, &["own", "other"]),
        ("cert", false, &["own"]),
        ("cert map=cn", false, &["other"]),
        ("cert map=dn clientname=DN", false, &["other"]),
    ] {
        riprap.reload(&format!("{common}auth.hba = ['hostssl all all all {method}']")).await;
        assert_says(psql(&db.via(&riprap), "sslmode=require").await, MISSING);
        for name in ["own", "other"] {
            let outcome = psql(&db.via(&riprap), &pki.options(name)).await;
            if admitted.contains(&name) {
                assert_eq!(outcome, Ok(()), "{method}")
            } else {
                assert_says(outcome, MISNAMED)
            }
        }
        let without_password = psql(&db.via(&riprap).password(""), &pki.options(admitted[0])).await;
        assert_eq!(without_password.is_err(), needs_password, "{method}: {without_password:?}");
    }
}

#[tokio::test]
async fn riprap_presents_its_certificate_on_every_connection() {
    let pki = Pki::new().await;
    pki.issue("riprap", "/CN=first", "").await;
    let server = pki.server().await;
    let db = server.database().await;
    db.alter_role("REPLICATION").await;
    server.set_hba("hostssl all,replication all 127.0.0.1/32 scram-sha-256 clientcert=verify-ca").await;
    let proxy = Riprap::start(&db, "").await;
    db.via(&proxy).refusal().await.assert_fatal("28000");

    let settings = format!("[postgres.server_tls]\n{}", pki.settings("riprap"));
    proxy.reload(&settings).await;
    db.via(&proxy).param("replication", "true").wire().await.run("IDENTIFY_SYSTEM").await;
    let mut client = db.via(&proxy).wire().await;
    client.run("LISTEN news").await;
    client.start("SELECT pg_sleep(600)").await;
    db.wait_for_sleeper().await;
    client.cancel().await;
    client.reply().await.assert_error("57014");

    pki.issue("riprap", "/CN=second", "").await;
    proxy.reload(&settings).await;
    db.terminate_backends().await;
    let shown =
        db.via(&proxy).wire().await.value("SELECT client_dn FROM pg_stat_ssl WHERE pid = pg_backend_pid()").await;
    assert_eq!(shown, "/CN=second");

    // A sweep connects as this does.
    let url = format!("{}?{}&channel_binding=require", db.direct().url(), pki.options("riprap"));
    let (code, output) = finish(&mut riprap(&["check", "--postgres", &db.address.to_string(), "--url", &url])).await;
    assert_eq!(code, 0, "{output}");
}

#[tokio::test]
async fn a_server_that_takes_ripraps_certificate_alone_admits_only_clients_that_prove_who_they_are() {
    let pki = Pki::new().await;
    let server = pki.server().await;
    let db = server.database().await;
    pki.issue("own", &format!("/CN={}", db.user), "").await;
    server.set_hba("hostssl all all 127.0.0.1/32 cert").await;
    let tls = format!("[postgres.server_tls]\n{}", pki.settings("own"));
    let riprap = Riprap::start(&db, &tls).await;
    let (login, without_password) = (db.via(&riprap), db.via(&riprap).password(""));
    assert_says(psql(&login, "").await, "own certificate");

    riprap.reload(&format!("auth.hba = ['host all all all trust']\n{tls}")).await;
    assert_says(psql(&login, "").await, "own certificate");

    riprap.reload(&format!("{}auth.hba = ['host all all all trust']\n{tls}", listing(&db, "listed", &pki.0))).await;
    assert_says(psql(&login, "").await, "password authentication failed");
    assert_eq!(psql(&login.clone().password("listed"), "").await, Ok(()));

    riprap.reload(&format!("tls.client_ca = '{}'\ntls.client_cert = 'verify-full'\n{tls}", pki.path("root.crt"))).await;
    assert_eq!(psql(&without_password, &pki.options("own")).await, Ok(()));

    riprap.reload(&format!("auth.allow_trust = true\n{tls}")).await;
    assert_eq!(psql(&without_password, "").await, Ok(()));
}
