//! The PROXY protocol. Addresses in 192.0.2.0/24 are only ever written in headers: nothing is sent to them.

use super::{assert_says, libpq, outcome};
use crate::harness::amqp::{self, Broker};
use crate::harness::{Balancer, Certificate, Database, Folder, Riprap, Tls, Wire, run};

const LISTED: &str = "proxy_protocol_from = ['127.0.0.1/32']\n";
const NAMED: &str = "application_name_add_host = true\n";
const REMOTE: &str = "PROXY TCP4 192.0.2.1 192.0.2.2 7 8\r\n";

fn binary(command: u8, family: u8, body: &[u8]) -> Vec<u8> {
    [&b"\r\n\r\n\0\r\nQUIT\n"[..], &[command, family], &(body.len() as u16).to_be_bytes(), body].concat()
}

fn address_of(client: &Wire) -> String {
    client.greeting.parameter("application_name").unwrap()
}

#[tokio::test]
async fn behind_haproxy_both_versions_carry_logins_tls_and_cancels() {
    let (db, folder, certificate) = (Database::shared().await, Folder::new(), Certificate::new("localhost"));
    let [cert, key] =
        [("cert", &certificate.cert_pem), ("key", &certificate.key_pem)].map(|it| folder.write(it.0, it.1));
    let riprap = Riprap::start(&db, &format!("{LISTED}{NAMED}tls = {{ cert = {cert:?}, key = {key:?} }}")).await;
    let versions =
        ["send-proxy check inter 100 fall 999", "send-proxy-v2 proxy-v2-options crc32c check inter 100 fall 999"];
    let balancer = Balancer::start(&versions.map(|options| (riprap.address, options))).await;
    for port in &balancer.ports {
        let login = db.at(port.address()).source([127, 0, 0, 9]);
        for login in
            [login.clone().tls(Tls::Requested, &certificate), login.clone().tls(Tls::Direct, &certificate), login]
        {
            let mut client = login.wire().await;
            assert!(address_of(&client).starts_with("127.0.0.9:"));
            client.start("SELECT pg_sleep(600)").await;
            db.wait_for_sleeper().await;
            login.cancel(&client).await;
            client.reply().await.assert_error("57014");
        }
        let name =
            run(libpq("psql", &db.at(port.address()), "127.0.0.1").args(["-XAtc", "SHOW application_name"])).await;
        assert!(name.starts_with("psql - 127.0.0.1:"), "{name}");
    }
    assert!(!riprap.log().contains("refused"), "a health check is no refusal");

    // psql asks for TLS first, and must still be shown the cause.
    let refusal = async |address| outcome(libpq("psql", &db.at(address), "127.0.0.1").args(["-Xc", ""])).await.1;
    assert_says(&refusal(riprap.address).await, "must begin with a PROXY header");
    assert_eq!(riprap.reload("").await["needs_restart"], serde_json::json!([]));
    for port in &balancer.ports {
        assert_says(&refusal(port.address()).await, "postgres.proxy_protocol_from does not list it");
    }
    db.via(&riprap).wire().await.assert_usable().await;
}

#[tokio::test]
async fn a_header_may_come_in_pieces_or_with_the_startup_packet() {
    let db = Database::shared().await;
    let riprap = Riprap::start(&db, &format!("{LISTED}{NAMED}auth.allow_cleartext = true")).await;
    let (login, ipv4) = (db.via(&riprap), [192, 0, 2, 1, 192, 0, 2, 2, 0, 7, 0, 8]);
    for (header, address) in [
        (REMOTE.into(), "192.0.2.1:7"),
        ("PROXY TCP6 ::ffff:192.0.2.1 ::1 7 8\r\n".into(), "192.0.2.1:7"),
        ("PROXY UNKNOWN\r\n".into(), "127.0.0.1:"),
        (binary(0x21, 0x11, &ipv4), "192.0.2.1:7"),
        (binary(0x21, 0x11, &[&ipv4[..], &[4, 0xea, 0x60], &[0; 60_000]].concat()), "192.0.2.1:7"),
        (binary(0x20, 0x11, &ipv4), "127.0.0.1:"),
    ] {
        let whole = login.clone().behind(header.clone()).wire().await;
        let mut split = Wire::open(riprap.address).await;
        for piece in [&header[..1], &header[1..14], &header[14..]] {
            split.send([piece]).await;
            riprap.wait_until_idle().await;
        }
        for mut client in [whole, login.attempt_on(split).await.unwrap()] {
            assert!(address_of(&client).starts_with(address), "{}", address_of(&client));
            client.assert_usable().await;
        }
    }
}

#[tokio::test]
async fn the_headers_address_is_the_one_for_rules_and_logs_and_nobody_else_is_believed() {
    let db = Database::shared().await;
    let riprap = Riprap::start(&db, LISTED).await;
    let login = db.via(&riprap);
    assert_says(login.clone().behind(REMOTE).refusal().await.assert_fatal("28000").error().message(), "clear text");
    riprap.wait_for_log(&["refused a login", r#""address":"192.0.2.1""#]).await;
    login.clone().source([127, 0, 0, 2]).wire().await.assert_usable().await;
    for (login, words) in [
        (login.clone().source([127, 0, 0, 2]).behind(REMOTE), "takes no PROXY header from 127.0.0.2"),
        (login.clone().behind("PROXY TCP4 192.0.2.1 192.0.2.2 77777 8\r\n"), "invalid TCP port"),
        (login.clone().behind(binary(0x21, 0x12, &[0; 12])), "datagrams"),
        (login, "must begin with a PROXY header"),
    ] {
        assert_says(login.refusal().await.assert_fatal("08P01").error().message(), words);
    }
}

#[tokio::test]
async fn amqp_clients_are_known_by_the_headers_address() {
    let broker = Broker::shared().await;
    let user = broker.login().user;
    let riprap = Riprap::amqp(broker.login().address, &format!("{LISTED}loopback_users = ['{user}']")).await;
    let balancer = Balancer::start(&["send-proxy", "send-proxy-v2"].map(|options| (riprap.address, options))).await;
    let direct = broker.login().via(&riprap);
    for port in &balancer.ports {
        direct.at(port.address()).client().await.sync().await;
    }
    let remote = amqp::Login { header: REMOTE.into(), ..direct.clone() };
    assert_eq!(remote.refusal().await.unwrap().reply_code, 403);
    riprap.wait_for_log(&["amqp.loopback_users", "192.0.2.1"]).await;

    assert_says(direct.refusal().await.unwrap().reply_text.as_str(), "must begin with a PROXY header");
    riprap.reload("").await;
    assert_says(remote.refusal().await.unwrap().reply_text.as_str(), "amqp.proxy_protocol_from does not list it");
    direct.client().await.sync().await;
}
