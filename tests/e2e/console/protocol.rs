//! Both query protocols, and what a client can get wrong in them.

use super::Fixture;
use crate::harness::frontend::*;

#[tokio::test]
async fn a_query_may_have_comments_and_several_statements_and_runs_none_if_one_is_invalid() {
    let fixture = Fixture::new("").await;
    let mut console = fixture.login().pipeline(&[query("/* early */ sHoW \"version\"; -- and\n;select 1;")]).await;
    console.reply().await;
    assert_eq!(console.reply().await.commands(), ["SHOW", "SELECT 1"]);
    assert_eq!(console.query("; -- ping").await.tags(), "IZ");
    console.run("BEGIN; SET application_name = 'a;b'; SET SESSION TIME ZONE 'UTC'").await.assert_status('T');
    let refused = console.query("PAUSE; SHOW nonsense").await;
    assert!(refused.assert_error("42601").assert_status('T').error().hint().contains("SHOW HELP"));
    assert_eq!(console.run("SHOW STATE").await.rows()[1], ["paused", "no"]);
    console.run("ROLLBACK").await.assert_status('I');
    for unsupported in ["SET max_client_conn = 1", "SHUTDOWN", "KILL db"] {
        console.query(unsupported).await.assert_error("0A000");
    }
}

#[tokio::test]
async fn the_extended_protocol_fetches_in_parts_and_skips_to_the_sync_after_an_error() {
    let fixture = Fixture::new("").await;
    let mut console = fixture.console().await;
    let portal = [parse("s", "SHOW STATE"), describe_statement("s"), bind("p", "s", &[])];
    let reply = console.request([portal.concat(), fetch("p", 2), fetch("p", i32::MAX as u32), sync()]).await;
    assert_eq!(reply.tags(), "1tT2DDsDCZ");
    assert_eq!(console.request([bind("", "s", &[]), fetch("", u32::MAX), sync()]).await.rows().len(), 3);
    // Two result formats for the four columns.
    let short = frame(b'B', b"\0\0\0\0\0\0\0\x02\0\0\0\0");
    console.request([parse("", "SHOW CONFIG"), short, describe_portal(""), execute(""), sync()]).await.ok();
    for (mistake, code) in [
        (parse("", "SHOW STATE; PAUSE"), "42601"),
        (parse(&"n".repeat(300), "SHOW STATE"), "54000"),
        (bind("", "s", &["1"]), "08P01"),
        (bind("", "unknown", &[]), "26000"),
    ] {
        let reply = console.request([mistake, statement("PAUSE"), query("PAUSE"), sync()]).await;
        assert_eq!(reply.assert_error(code).tags(), "EZ");
    }
}

#[tokio::test]
async fn statements_and_messages_are_bounded() {
    let fixture = Fixture::new("").await;
    let mut console = fixture.console().await;
    let parses = (0..1025).map(|n| [parse(&n.to_string(), "SHOW VERSION"), bind("", "0", &[])].concat());
    console.request(parses.chain([sync()])).await.ok();
    console.request([bind("", "0", &[]), bind("", "1024", &[]), sync()]).await.ok();
    console.request([bind("", "1", &[]), sync()]).await.assert_error("26000");

    console.start(" ".repeat(200_000)).await;
    console.until_closed().await.assert_fatal("54000");
    for garbage in [frame(b'?', ""), frame(b'B', "\0"), b"Q\0\0\0\0".into()] {
        let mut console = fixture.console().await;
        console.send([garbage]).await;
        console.until_closed().await.assert_fatal("08P01");
    }
}
