//! `[[forward]]`: a queue whose messages are posted to an HTTP endpoint.

use std::path::PathBuf;

use super::dependency::ensure_defined;
use super::read::Section;
use super::values::server_url;
use super::{HttpUrl, Secret};

#[derive(Clone, Debug)]
pub struct Forward {
    pub url: Secret,
    pub ca: Option<PathBuf>,
    pub queue: String,
    pub to: HttpUrl,
    pub dependency: Option<String>,
    pub concurrency: usize,
    pub order_by: Option<String>,
}

impl Forward {
    pub(super) fn read(section: &mut Section, dependencies: &[&str]) -> Self {
        let forward = Self {
            url: server_url(section, ["amqp://", "amqps://"]),
            ca: section.optional("ca"),
            queue: section.required("queue"),
            to: section.required("to"),
            dependency: section.optional("dependency"),
            // It becomes a prefetch count, which has 16 bits.
            concurrency: section.within("concurrency", 8, 1..=u16::MAX.into()),
            order_by: section.optional("order_by"),
        };
        if let Some(name) = &forward.dependency {
            ensure_defined(section, "dependency", name, dependencies);
        }
        forward
    }
}
