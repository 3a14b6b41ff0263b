//! Quiet connections on both sides are probed by TCP keep-alive.

use std::net::SocketAddr;

use crate::harness::{Database, Relay, Riprap, wait_until};

/// The columns of `/proc/net/tcp`.
const LOCAL: usize = 1;
const REMOTE: usize = 2;
const STATE: usize = 3;
const TIMER: usize = 5;

/// Seconds until the next probe of the connection with `address` in `column`, if one is planned.
fn next_probe(column: usize, address: SocketAddr) -> Option<u64> {
    let end = format!("0100007F:{:04X}", address.port());
    let table = std::fs::read_to_string("/proc/net/tcp").unwrap();
    table.lines().find_map(|line| {
        let row: Vec<_> = line.split_whitespace().collect();
        let is_it = row[column] == end && row[STATE] == "01";
        let hundredths = row[TIMER].strip_prefix("02:").filter(|_| is_it)?;
        Some(u64::from_str_radix(hundredths, 16).unwrap() / 100)
    })
}

#[tokio::test]
async fn both_sides_are_probed_as_often_as_the_setting_says() {
    let db = Database::shared().await;
    let relay = Relay::to(&db).await;
    let riprap = Riprap::start(&relay, "keepalive = '10m'").await;
    let mut client = db.via(&riprap).wire().await;
    client.assert_usable().await;
    for (column, address) in [(LOCAL, riprap.address), (REMOTE, relay.address)] {
        let is_planned = || next_probe(column, address).is_some_and(|due| (500..=600).contains(&due));
        wait_until("a keep-alive timer", async || is_planned()).await;
    }
}
