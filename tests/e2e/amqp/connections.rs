//! Logins, TLS, the cap on clients, and the ways that channels and connections end.

use super::fixture::{Fixture, Path};
use super::{cases, direct_and_relayed};
use crate::harness::amqp::{
    Broker, Kind, Login, Message, Method, OTHER_HOST, Property, Queue, Settlement, User, basic, channel, unique,
};
use crate::harness::{Certificate, Folder, eventually};

#[tokio::test]
async fn each_client_has_one_broker_connection_and_sees_the_brokers_greeting() {
    let (fixture, relay) = Fixture::with_relay("").await;
    let (first, mut second) = (fixture.client().await, fixture.client().await);
    let before = relay.arrivals().len();
    second.open_channel(2).await;
    let _third = fixture.client().await;
    assert_eq!(relay.arrivals().len(), before + 1);
    let direct = fixture.queue.login.client().await;
    assert_eq!(first.greeting.server_properties, direct.greeting.server_properties);
}

direct_and_relayed!(a_client_acts_as_its_own_user_in_its_own_virtual_host);
async fn a_client_acts_as_its_own_user_in_its_own_virtual_host(path: &Path) {
    let in_other_host = |login: &Login| Login { virtual_host: OTHER_HOST.into(), ..login.user(User::Other) };
    let queue = Queue::named(in_other_host(&Broker::shared().await.login()), &unique("orders"));
    let mut client = in_other_host(&path.login).client().await;
    client.declare(queue.declaration.clone()).await;
    let signed = |user: User| Message::bare(user.name()).with(Property::UserId, user.name());
    client.publish(&queue.name, signed(User::Other)).await;
    queue.assert_holds(["other"]).await;
    client.publish(&queue.name, signed(User::App)).await;
    assert_eq!(client.channel_error().await.reply_code, 406);
}

direct_and_relayed!(a_refused_login_says_why);
async fn a_refused_login_says_why(path: &Path) {
    let login = || path.login.clone();
    let wrong = Login { password: "wrong".into(), ..login() };
    assert_eq!(wrong.refusal().await.unwrap().reply_code, 403);
    let lost = Login { virtual_host: "missing".into(), ..login() };
    assert_eq!(lost.refusal().await.unwrap().reply_code, 530);
    // A client that has not asked for the reason only sees the socket close.
    assert_eq!(Login { capabilities: vec![], ..wrong }.refusal().await, None);
}

#[tokio::test]
async fn no_password_reaches_the_log() {
    let fixture = Fixture::new("").await;
    let wrong = Login { password: "secret-but-wrong".into(), ..fixture.login.clone() };
    assert_eq!(wrong.refusal().await.unwrap().reply_code, 403);
    fixture.queue.put(["poison"]).await;
    let mut client = fixture.consumer(1).await;
    client.take(Settlement::Reject).await;
    fixture.only_parked(client).await;
    assert!(!fixture.riprap.log().contains("secret-"));
}

direct_and_relayed!(a_connection_error_passes_through);
async fn a_connection_error_passes_through(path: &Path) {
    let mut client = path.login.client().await;
    client.publish_with(basic::Publish { immediate: true, ..Default::default() }, "now").await;
    assert_eq!(client.until_closed().await.unwrap().reply_code, 540);
}

#[tokio::test]
async fn a_client_past_max_clients_is_refused_until_another_leaves() {
    let fixture = Fixture::new("max_clients = 2").await;
    let (first, mut second) = (fixture.client().await, fixture.client().await);
    let close = fixture.login.refusal().await.unwrap();
    assert!(close.reply_code == 530 && close.reply_text.as_str().contains("max_clients"), "{close:?}");
    second.sync().await;
    first.close().await;
    eventually("a free place", async || fixture.login.attempt().await.ok()).await;
}

cases!(tls_works_on_both_sides_and_for_parking: in_one_frame = 100_000, in_many = 1 << 20);
async fn tls_works_on_both_sides_and_for_parking(size: usize) {
    let (broker, ours, folder) = (Broker::shared().await, Certificate::new("127.0.0.1"), Folder::new());
    let settings = format!(
        "tls = {{ cert = {:?}, key = {:?} }}\nserver_tls = {{ mode = 'verify-full', ca = {:?} }}",
        folder.write("server.crt", &ours.cert_pem),
        folder.write("server.key", &ours.key_pem),
        folder.write("ca.crt", &broker.certificate.ca_pem),
    );
    let mut fixture = Fixture::through(broker.tls_address(), Queue::new(Kind::Classic).await, &settings).await;
    fixture.login = fixture.login.trusting(&ours);
    let mut client = fixture.consumer(1).await;
    let message = Message::persistent(Vec::from_iter((0..251).cycle().take(size)));
    client.publish(&fixture.queue.name, message.clone()).await;
    client.take_many(4, Settlement::Requeue).await;
    assert_eq!(fixture.only_parked(client).await.without_riprap_headers(), message);
}

#[tokio::test]
async fn a_broker_with_an_untrusted_certificate_is_not_used() {
    let (broker, folder) = (Broker::shared().await, Folder::new());
    let untrusted = folder.write("ca.crt", Certificate::new("127.0.0.1").ca_pem);
    let settings = format!("outage_timeout = '100ms'\nserver_tls = {{ mode = 'verify-full', ca = {untrusted:?} }}");
    let fixture = Fixture::through(broker.tls_address(), Queue::new(Kind::Classic).await, &settings).await;
    assert_eq!(fixture.login.refusal().await.unwrap().reply_code, 320);
    fixture.riprap.wait_for_log(&["certificate"]).await;
}

direct_and_relayed!(a_client_that_closes_a_channel_and_hangs_up_disturbs_nobody);
async fn a_client_that_closes_a_channel_and_hangs_up_disturbs_nobody(path: &Path) {
    let queue = Queue::new(Kind::Classic).await;
    queue.put(["held"]).await;
    let (mut leaving, mut other_client) = (path.login.client().await, path.login.client().await);
    leaving.consume(&queue.name).await;
    leaving.delivery().await;
    other_client.consume(&queue.name).await;
    leaving.send(channel::Close::default()).await;
    drop(leaving);
    let delivery = other_client.take(Settlement::Ack).await;
    assert_eq!((delivery.body(), delivery.redelivered), ("held", true));
    other_client.close().await;
}

direct_and_relayed!(closes_that_cross_are_each_answered_once);
async fn closes_that_cross_are_each_answered_once(path: &Path) {
    let mut client = path.login.client().await;
    let failing = || basic::Get { queue: unique("missing").into(), no_ack: false };

    client.open_channel(2).await;
    client.write(&[failing().frame(2), channel::Close::default().frame(2)].concat()).await;
    assert_eq!(client.expect::<channel::Close>().await.reply_code, 404);
    // RabbitMQ 4 sometimes drops its close-ok if the client's comes first, so the client waits.
    let channel::CloseOk {} = client.expect().await;
    client.send(channel::CloseOk {}).await;

    client.open_channel(3).await;
    assert_eq!(client.call::<channel::Close>(failing()).await.reply_code, 404);
    client.close_channel().await;
    client.send(channel::CloseOk {}).await;

    // A second answer would come ahead of one of these.
    for number in [2, 3] {
        client.open_channel(number).await;
        client.sync().await;
    }
    client.channel = 1;
    client.sync().await;
}
