//! AMQP against a real RabbitMQ: the relay, retries, parking, `riprap dlq` and real clients.

mod alarms;
mod bad_input;
mod clients;
mod cluster_soak;
mod command;
mod connections;
mod dependencies;
mod dlq;
mod fixture;
mod forwarding;
mod heartbeats;
mod hostile;
mod kills;
mod limits;
mod metrics;
mod operations;
mod parked_copy;
mod parking;
mod passthrough;
mod payments;
mod poison;
mod prefetch;
mod repeats;
mod replay;
mod restarts;
mod retries;
mod settling;
mod soak;
mod trouble;
mod untouched;

pub use replay::stored_in_format_1;

/// Makes a test of `$check` for each of its cases.
macro_rules! cases {
    ($check:ident: $($test:ident = $case:expr),+ $(,)?) => {
        mod $check {
            #[allow(unused_imports)]
            use super::*;
            $(#[tokio::test]
            async fn $test() {
                super::$check($case).await;
            })+
        }
    };
}
use cases;

macro_rules! on_both_kinds {
    ($check:ident) => {
        crate::amqp::cases!($check:
            classic = crate::harness::amqp::Kind::Classic,
            quorum = crate::harness::amqp::Kind::Quorum);
    };
}
use on_both_kinds;

/// The direct case shows that what `$check` expects is what the broker does.
macro_rules! direct_and_relayed {
    ($check:ident) => {
        crate::amqp::cases!($check:
            direct = &crate::amqp::fixture::Path::direct().await,
            relayed = &crate::amqp::fixture::Path::relayed("").await);
    };
}
use direct_and_relayed;
