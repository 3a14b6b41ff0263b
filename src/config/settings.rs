//! All the sections together, and the rules that span them.

use std::collections::{BTreeMap, HashSet};
use std::net::SocketAddr;
use std::path::Path;

use super::read::{self, Section, Table};
use super::values::overlap;
use super::{Admin, Amqp, Dependency, Effective, Error, Forward, Inputs, Postgres, Recovery, Runtime, Secret};

#[derive(Clone, Debug)]
pub struct Settings {
    pub runtime: Runtime,
    pub postgres: Option<Postgres>,
    pub amqp: Option<Amqp>,
    pub dependencies: BTreeMap<String, Dependency>,
    pub forward: Vec<Forward>,
    pub recovery: Vec<Recovery>,
    pub admin: Option<Admin>,
    /// Each of the above that is in force, with its source.
    pub effective: Vec<Effective>,
}

impl Settings {
    pub fn load(inputs: &Inputs) -> Result<Self, Error> {
        Self::from_tree(&inputs.merge()?)
    }

    pub fn admin_token(&self) -> Option<Secret> {
        self.admin.as_ref()?.token.clone()
    }

    /// From `text` alone, as if it were the file at `path`.
    pub fn parse(path: &Path, text: &str) -> Result<Self, Error> {
        Self::from_tree(&read::parse(path, text)?)
    }

    fn from_tree(root: &Table) -> Result<Self, Error> {
        let (settings, effective) = Section::read_root(root, Self::read)?;
        Ok(Self { effective, ..settings })
    }

    fn read(root: &mut Section) -> Self {
        let runtime = root.section("runtime", Runtime::read);
        let postgres = root.optional_section("postgres", Postgres::read);
        let dependencies = root.section("dependencies", Dependency::read_all);
        let mut names: Vec<&str> = dependencies.keys().map(String::as_str).collect();
        let forward = root.repeated("forward", |section| Forward::read(section, &names));
        names.extend(postgres.is_some().then_some("postgres"));
        let amqp = root.optional_section("amqp", |section| {
            let amqp = Amqp::read(section, &names);
            ensure_free(section, amqp.listen, "postgres", postgres.iter().flat_map(|other| other.listen.tcp()));
            amqp
        });
        let mut sweeps = HashSet::new();
        let recovery = root.repeated("recovery", |section| Recovery::read(section, &mut sweeps));
        let admin = root.optional_section("admin", |section| {
            let admin = Admin::read(section);
            ensure_free(section, admin.listen, "postgres", postgres.iter().flat_map(|other| other.listen.tcp()));
            ensure_free(section, admin.listen, "amqp", amqp.as_ref().map(|other| other.listen));
            admin
        });
        Self { runtime, postgres, amqp, dependencies, forward, recovery, admin, effective: Vec::new() }
    }
}

fn ensure_free(section: &mut Section, listen: SocketAddr, owner: &str, taken: impl IntoIterator<Item = SocketAddr>) {
    let clashes = taken.into_iter().any(|taken| overlap(listen, taken));
    section.ensure(!clashes, "listen", format!("{owner}.listen has that port; choose another"));
}
