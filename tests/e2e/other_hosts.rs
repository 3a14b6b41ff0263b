//! What riprap refuses only to clients that are not on loopback.

use std::net::SocketAddr;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpSocket;

use crate::admin::http::ask;
use crate::harness::amqp::{Broker, User};
use crate::harness::{Certificate, Database, Folder, Namespace, Postgres, Reply, Riprap, Tls};

const EVERYWHERE: &str = "listen = '0.0.0.0:0'";

#[track_caller]
fn assert_refused_before_any_password(refusal: &Reply, remedy: &str) {
    assert_eq!(refusal.assert_fatal("28000").tags(), "E");
    assert!(refusal.error().message().contains(remedy), "{refusal:?}");
}

#[tokio::test]
async fn a_password_is_not_taken_in_clear_text() {
    Namespace::run(async |namespace| {
        let (db, folder, certificate) = (Database::shared().await, Folder::new(), Certificate::new("localhost"));
        let (cert, key) = (folder.write("crt", &certificate.cert_pem), folder.write("key", &certificate.key_pem));
        let settings = format!("{EVERYWHERE}\ntls = {{ cert = {cert:?}, key = {key:?} }}");
        let riprap = Riprap::start(&db, &settings).await;
        let remote = db.at(namespace.remote(riprap.address));

        assert_refused_before_any_password(&remote.refusal().await, "allow_cleartext");
        db.via(&riprap).wire().await.assert_usable().await;
        remote.clone().tls(Tls::Requested, &certificate).wire().await.assert_usable().await;
        // The password is remembered by now.
        assert_refused_before_any_password(&remote.refusal().await, "allow_cleartext");

        let users = folder.write("users", format!("\"{}\" \"{}\"", db.user, db.password));
        for remedy in ["allow_cleartext = true".into(), format!("method = 'scram'\nusers_file = {users:?}")] {
            riprap.reload(&format!("{settings}\n[postgres.auth]\n{remedy}")).await;
            remote.wire().await.assert_usable().await;
        }
    })
    .await;
}

#[tokio::test]
async fn a_server_that_trusts_riprap_does_not_let_them_in() {
    Namespace::run(async |namespace| {
        let server = Postgres::new().await;
        let db = server.database().await;
        server.set_hba("host all all 127.0.0.1/32 trust").await;
        let riprap = Riprap::start(&db, EVERYWHERE).await;
        let remote = db.at(namespace.remote(riprap.address)).password("");

        assert_refused_before_any_password(&remote.refusal().await, "allow_trust");
        riprap.reload(&format!("{EVERYWHERE}\nauth.allow_trust = true")).await;
        remote.wire().await.assert_usable().await;
        // The pool has a connection by now.
        riprap.reload(EVERYWHERE).await;
        assert_refused_before_any_password(&remote.refusal().await, "allow_trust");
    })
    .await;
}

#[tokio::test]
async fn guest_does_not_pass_for_a_local_user() {
    Namespace::run(async |namespace| {
        let broker = Broker::new().await;
        let riprap = Riprap::amqp(&broker, EVERYWHERE).await;
        let mut remote = broker.login().at(namespace.remote(riprap.address));
        remote.source = remote.address.ip();

        broker.login().via(&riprap).user(User::Guest).client().await.sync().await;
        remote.client().await.sync().await;
        let refusal = remote.user(User::Guest).refusal().await.unwrap();
        assert_eq!(refusal.reply_code, 403, "{refusal:?}");
        riprap.wait_for_log(&["loopback_users", &remote.source.to_string()]).await;

        riprap.reload(&format!("{EVERYWHERE}\nloopback_users = []")).await;
        remote.user(User::Guest).client().await.sync().await;
    })
    .await;
}

#[tokio::test]
async fn the_admin_listener_needs_a_token_for_all_but_health_and_metrics() {
    const GUARDED: [&str; 6] = ["GET /", "GET /status", "GET /clients", "POST /pause", "POST /resume", "POST /reload"];
    Namespace::run(async |namespace| {
        let db = Database::shared().await;
        let riprap = Riprap::start(&db, &format!("[admin]\n{EVERYWHERE}")).await;
        let remote = namespace.remote(riprap.admin);

        for request in ["GET /healthz", "GET /readyz", "GET /metrics"] {
            assert_eq!(ask(remote, request, &[]).await.status, 200, "{request}");
        }
        // A request cannot make itself local by what it says.
        let claims = ["Host: localhost", "X-Forwarded-For: 127.0.0.1"];
        for request in GUARDED.into_iter().chain(["GET /events", "POST /kill?id=1", "POST /peer"]) {
            let answer = ask(remote, request, &claims).await;
            assert!(answer.status == 403 && answer.body.contains("admin.token"), "{request}: {}", answer.body);
        }
        // Nor does a proxy on riprap's host, whether it works on HTTP or, as a sidecar, on TCP.
        let local = SocketAddr::from(([127, 0, 0, 1], remote.port()));
        assert_eq!(ask(local, "POST /pause", &["X-Forwarded-For: 192.0.2.1"]).await.status, 403);
        let (sidecar, mut answer) = (TcpSocket::new_v4().unwrap(), String::new());
        sidecar.bind(([127, 0, 0, 6], 0).into()).unwrap();
        let mut sidecar = sidecar.connect(remote).await.unwrap();
        sidecar.write_all(b"POST /pause HTTP/1.0\r\nHost: localhost\r\n\r\n").await.unwrap();
        sidecar.read_to_string(&mut answer).await.unwrap();
        assert!(answer.contains(" 403 "), "{answer}");
        assert_eq!(riprap.status().await["state"], "serving");

        riprap.reload(&format!("[admin]\n{EVERYWHERE}\ntoken = 'open-sesame'")).await;
        for request in GUARDED {
            assert_eq!(ask(remote, request, &claims).await.status, 401, "{request}");
            assert_eq!(ask(remote, request, &["Authorization: Bearer open-sesame"]).await.status, 200, "{request}");
        }
    })
    .await;
}
