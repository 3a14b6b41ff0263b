//! `[[recovery]]`: a sweep that finds stuck jobs, and claims and fixes each.
//!
//! Its SQL and URL are checked by `recovery::Plan`, which has the lexer.

use std::collections::HashSet;
use std::time::Duration;

use super::Secret;
use super::read::Section;
use super::values::server_url;

#[derive(Clone, Debug)]
pub struct Recovery {
    pub name: String,
    pub url: Secret,
    pub every: Duration,
    pub limit: usize,
    pub find: String,
    pub claim: String,
    pub fix: String,
}

impl Recovery {
    pub(super) fn read_all(root: &mut Section) -> Vec<Self> {
        let mut names = HashSet::new();
        root.repeated("recovery", |section| {
            let recovery = Self::read(section);
            section.ensure(
                names.insert(recovery.name.clone()),
                "name",
                "an earlier sweep has that name; choose another",
            );
            recovery
        })
    }

    fn read(section: &mut Section) -> Self {
        Self {
            name: section.required("name"),
            url: server_url(section, ["postgres://", "postgresql://"]),
            every: section.or("every", Duration::from_secs(60)),
            limit: section.positive("limit", 1000),
            find: section.required("find"),
            claim: section.required("claim"),
            fix: section.required("fix"),
        }
    }
}
