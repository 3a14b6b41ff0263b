//! `[dependencies.NAME]`: an HTTP service that consumers need, and its breaker.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use super::read::Section;
use super::{HttpUrl, Secret, Timeout};
use crate::resilience::Thresholds;

#[derive(Clone, Debug)]
pub struct Dependency {
    pub probe: HttpUrl,
    pub interval: Duration,
    pub timeout: Timeout,
    pub thresholds: Thresholds,
    pub bearer_token: Option<Secret>,
    pub transient_body: Option<String>,
    pub ca: Option<PathBuf>,
}

impl Dependency {
    pub(super) fn read_all(section: &mut Section) -> BTreeMap<String, Self> {
        section.ensure(!section.has("postgres"), "postgres", "that name means riprap's own cluster; choose another");
        section.names().map(|name| (name.to_owned(), section.section(name, Self::read))).collect()
    }

    fn read(section: &mut Section) -> Self {
        let dependency = Self {
            probe: section.required("probe"),
            interval: section.or("interval", Duration::from_secs(5)),
            timeout: section.or("timeout", Timeout::from_secs(5)),
            thresholds: Thresholds {
                window: section.within("window", 20, 1..=10_000),
                min_results: section.positive("min_results", 3),
                failure_ratio: section.within("failure_ratio", 0.5, 0.01..=1.0),
                successes_to_close: section.positive("successes_to_close", 2),
            },
            bearer_token: section.secret("bearer_token"),
            transient_body: section.optional("transient_body"),
            ca: section.optional("ca"),
        };
        section.ensure(
            dependency.thresholds.min_results <= dependency.thresholds.window,
            "min_results",
            "it is over window, so the breaker could never open; lower it",
        );
        dependency
    }
}

pub fn ensure_defined(section: &mut Section, key: &str, name: &str, defined: &[&str]) {
    let fix = match defined {
        _ if name == "postgres" && key == "depends_on" => {
            "postgres means riprap's own clusters, and there are none; add a [postgres] section".to_owned()
        }
        [] => "no dependency is defined; add a [dependencies.NAME] section".to_owned(),
        names => format!("no such dependency; choose from {}", names.join(", ")),
    };
    section.ensure(defined.contains(&name), key, fix);
}
