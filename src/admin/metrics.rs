//! The process's one metrics recorder, in Prometheus's terms.

use std::convert::Infallible;
use std::time::Duration;

use metrics_exporter_prometheus::{BuildError, Matcher, PrometheusBuilder, PrometheusHandle};

use crate::amqp::parking::DeadLetterStatus;

/// From a statement on loopback to a wait that has run into its bound.
const SECONDS: [f64; 16] =
    [0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1.0, 2.5, 10.0, 30.0, 60.0];

/// Often enough that no pass holds a worker for long.
const UPKEEP_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub struct Metrics(PrometheusHandle);

impl Metrics {
    pub fn install() -> Result<Self, BuildError> {
        PrometheusBuilder::new()
            .set_buckets_for_metric(Matcher::Suffix("_seconds".to_owned()), &SECONDS)?
            .install_recorder()
            .map(Self)
    }

    /// Folds samples into their buckets. Without it they would pile up until the next scrape.
    pub async fn run_upkeep(self) -> Infallible {
        loop {
            tokio::time::sleep(UPKEEP_INTERVAL).await;
            self.0.run_upkeep();
        }
    }

    pub(super) fn render(&self, queues: &[DeadLetterStatus]) -> String {
        // A recorder cannot withdraw a series, and queues come and go. So theirs lasts for one scrape.
        let recorder = PrometheusBuilder::new().build_recorder();
        metrics::with_local_recorder(&recorder, || queues.iter().for_each(DeadLetterStatus::record));
        self.0.render() + &recorder.handle().render()
    }
}
