//! `[postgres.auth]`: how clients log in.

use std::path::PathBuf;

use crate::config::read::{Section, choice};
use crate::config::{Secret, Timeout};

const AUTH_QUERY: &str = "SELECT usename, passwd FROM pg_catalog.pg_shadow \
                          WHERE usename = $1 AND (valuntil IS NULL OR valuntil > now())";

#[derive(Clone, Debug)]
pub struct Auth {
    pub method: AuthMethod,
    pub login_cache: Timeout,
    pub allow_cleartext: bool,
    pub allow_trust: bool,
    pub users_file: Option<PathBuf>,
    pub auth_user: Option<String>,
    pub auth_password: Option<Secret>,
    pub auth_query: String,
    /// Where `auth_user` connects, if not to each client's database.
    pub auth_database: Option<String>,
    pub hba: Option<HbaSource>,
    pub ident_file: Option<PathBuf>,
}

#[derive(Clone, Debug)]
pub enum HbaSource {
    File(PathBuf),
    Lines(Vec<String>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AuthMethod {
    Passthrough,
    Scram,
}

choice!(AuthMethod { Passthrough = "passthrough", Scram = "scram" });

impl Auth {
    pub(super) fn read(section: &mut Section) -> Self {
        let auth = Self {
            method: section.or("method", AuthMethod::Passthrough),
            login_cache: section.or("login_cache", Timeout::from_secs(1)),
            allow_cleartext: section.or("allow_cleartext", false),
            allow_trust: section.or("allow_trust", false),
            users_file: section.optional("users_file"),
            auth_user: section.optional("auth_user"),
            auth_password: section.secret("auth_password"),
            auth_query: section.or("auth_query", AUTH_QUERY.to_owned()),
            auth_database: section.optional("auth_database"),
            hba: section.optional("hba_file").map(HbaSource::File).or(section.optional("hba").map(HbaSource::Lines)),
            ident_file: section.optional("ident_file"),
        };
        section.ensure(!(section.has("hba") && section.has("hba_file")), "hba", "hba_file is set too; keep only one");
        section.ensure(
            auth.ident_file.is_none() || section.has("hba_file") || section.has("hba"),
            "ident_file",
            "only an HBA rule can use a map; add hba_file",
        );
        section.ensure(
            auth.method != AuthMethod::Scram || section.has("users_file") || section.has("auth_user"),
            "method",
            "scram needs the users' verifiers; add users_file or auth_user",
        );
        section.ensure(
            auth.auth_password.is_none() || section.has("auth_user"),
            "auth_user",
            "auth_password needs its user; add it",
        );
        section.ensure(auth.auth_query.contains("$1"), "auth_query", "write $1 where the user's name goes");
        auth
    }
}
