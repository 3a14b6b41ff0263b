//! Who may connect from where: rules in the syntax of `pg_hba.conf`, with the maps of `pg_ident.conf`.
//!
//! Matching does no I/O. Where it needs a fact about the client, it names that fact, and the caller asks again.

mod client;
mod hosts;
mod ident;
mod method;
mod names;
mod pattern;
mod rule;
#[cfg(test)]
mod tests;
mod tokens;

use std::path::Path;

pub use client::{Client, Facts, Missing, Roles};
use ident::Mapping;
pub use method::{CertificateCheck, Method, Requirement};
pub use rule::Rule;
pub use tokens::HbaError;
use tokens::{Line, Tokenizer};

use crate::config::{self, HbaSource};

/// What errors call the rules that are written in the settings.
const INLINE: &str = "postgres.auth.hba";

#[derive(Debug)]
pub struct Hba {
    rules: Vec<Rule>,
    mappings: Vec<Mapping>,
}

impl Hba {
    /// The rules that `settings` name, if any. It is an error if riprap cannot enforce each under those settings.
    pub fn configured(settings: &config::Postgres) -> Result<Option<Self>, HbaError> {
        let ident_file = settings.auth.ident_file.as_deref();
        let hba = match &settings.auth.hba {
            None => return Ok(None),
            Some(HbaSource::File(path)) => Self::load(path, ident_file)?,
            Some(HbaSource::Lines(lines)) => {
                let lines = Tokenizer::without_files().text(INLINE.as_ref(), lines.join("\n").as_bytes())?;
                Self::new(INLINE.as_ref(), lines, read_ident(ident_file)?)?
            }
        };
        if let Some(rule) = hba.rules.iter().find(|rule| rule.requirement().certificate != CertificateCheck::None)
            && settings.tls.clients.is_none()
        {
            return Err(rule
                .place()
                .error("riprap has no authority to check certificates with; set postgres.tls.client_ca"));
        }
        let rules = hba.rules.iter().filter(|rule| rule.needs_roles()).map(Rule::place);
        let needing_roles =
            rules.chain(hba.mappings.iter().filter(|it| it.role().is_some()).map(Mapping::place)).next();
        if let Some(place) = needing_roles.filter(|_| settings.auth.auth_user.is_none()) {
            return Err(
                place.error("riprap must ask the server who is a member of a role; set postgres.auth.auth_user")
            );
        }
        Ok(Some(hba))
    }

    pub fn load(path: &Path, ident_file: Option<&Path>) -> Result<Self, HbaError> {
        Self::new(path, Tokenizer::new().file(path)?, read_ident(ident_file)?)
    }

    /// Reads no file, so a reference to one is an error.
    pub fn parse(rules: &[u8], maps: &[u8]) -> Result<Self, HbaError> {
        let (name, mut tokenizer) = (Path::new("pg_hba.conf"), Tokenizer::without_files());
        Self::new(name, tokenizer.text(name, rules)?, tokenizer.text("pg_ident.conf".as_ref(), maps)?)
    }

    fn new(name: &Path, rules: Vec<Line>, mappings: Vec<Line>) -> Result<Self, HbaError> {
        let rules: Vec<_> = rules.into_iter().map(Rule::parse).collect::<Result<_, _>>()?;
        let mappings: Vec<_> = mappings.into_iter().map(Mapping::parse).collect::<Result<_, _>>()?;
        if rules.is_empty() {
            return Err(HbaError(format!("{} has no rules, so it would refuse every client", name.display())));
        }
        for rule in &rules {
            if let Some(map) = rule.requirement().map.as_ref().filter(|map| !mappings.iter().any(|it| it.is_in(map))) {
                let map = String::from_utf8_lossy(map);
                return Err(rule.place().error(format!("there is no map {map:?}; add it to postgres.auth.ident_file")));
            }
        }
        Ok(Self { rules, mappings })
    }

    pub fn rules(&self) -> &[Rule] {
        &self.rules
    }

    /// The roles that a `+` names in any rule or map.
    pub fn roles(&self) -> impl Iterator<Item = &[u8]> {
        self.rules.iter().flat_map(Rule::roles).chain(self.mappings.iter().filter_map(Mapping::role))
    }

    pub fn has_trust(&self) -> bool {
        self.rules.iter().any(|rule| rule.requirement().method == Method::Trust)
    }

    /// The first rule that matches `client`.
    pub fn find(&self, client: &Client<'_>) -> Result<Option<&Rule>, Missing> {
        for rule in &self.rules {
            if rule.matches(client)? {
                return Ok(Some(rule));
            }
        }
        Ok(None)
    }

    /// Whether `rule` lets a system user, or the holder of a certificate with this name, log in as `client`'s user.
    pub fn allows(&self, rule: &Rule, identity: &[u8], client: &Client<'_>) -> Result<bool, Missing> {
        let Some(map) = &rule.requirement().map else { return Ok(identity == client.user) };
        client::any(self.mappings.iter().filter(|it| it.is_in(map)).map(|it| it.allows(identity, client)))
    }
}

fn read_ident(path: Option<&Path>) -> Result<Vec<Line>, HbaError> {
    path.map_or(Ok(Vec::new()), |path| Tokenizer::new().file(path))
}
