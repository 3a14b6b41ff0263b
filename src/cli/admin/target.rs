//! Which replica a command talks to, and with what token.

use std::env;
use std::ffi::OsString;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::PathBuf;

use url::Url;

use crate::admin::quote;
use crate::cli::failure::Failure;
use crate::config::{Admin, Flag, Inputs, Settings};
use crate::health::peers::{NoAnswer, Remote};
use crate::net::http;

#[derive(clap::Args, Default)]
#[command(after_help = "The token comes from --token-file, RIPRAP_ADMIN__TOKEN, RIPRAP_ADMIN__TOKEN_FILE or --config.")]
pub struct Target {
    /// The replica's admin listener [default: admin.listen if that is set, or http://127.0.0.1:9930]
    #[arg(long, value_name = "URL")]
    admin: Option<String>,
    /// A file that holds the admin token
    #[arg(long, value_name = "FILE")]
    token_file: Option<String>,
    /// The replica's settings, for its admin token and address
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
}

impl Target {
    pub fn remote(&self) -> Result<Remote, Failure> {
        let settings = self.settings(env::vars_os().collect())?;
        let url = self.url(settings.listen)?;
        let client = http::client(url.starts_with("https:"), None).map_err(Failure::settings)?;
        let client = client.build().map_err(|error| Failure::runtime("set up the HTTP client", error))?;
        Ok(Remote { client, url, token: settings.token, sender: None })
    }

    /// Whether `--admin` was given.
    pub fn has_address(&self) -> bool {
        self.admin.is_some()
    }

    /// The flags with which another command reaches `remote` as this one has.
    pub fn flags(&self, remote: &Remote) -> String {
        let config = self.config.as_ref().map(|file| file.to_string_lossy().into_owned());
        let flags = [("admin", Some(remote.url.clone())), ("token-file", self.token_file.clone()), ("config", config)];
        let given = flags.into_iter().filter_map(|(flag, value)| Some(format!("--{flag}={}", quote(&value?))));
        given.collect::<Vec<_>>().join(" ")
    }

    fn settings(&self, mut environment: Vec<(OsString, OsString)>) -> Result<Admin, Failure> {
        // The variables of other sections may make sense only with the file that they add to.
        environment.retain(|(name, _)| self.config.is_some() || name.to_string_lossy().starts_with("RIPRAP_ADMIN__"));
        let flag = |value| Flag { name: "--token-file", key: &["admin", "token_file"], value };
        let flags = self.token_file.clone().map(flag).into_iter().collect();
        let settings = Settings::load(&Inputs { file: self.config.clone(), environment, flags });
        Ok(settings.map_err(Failure::settings)?.admin.unwrap_or_default())
    }

    /// Not parsed by clap, whose errors quote the value.
    fn url(&self, listen: SocketAddr) -> Result<String, Failure> {
        let url = self.admin.clone().unwrap_or_else(|| dialable(listen).to_string());
        // Checked before parsing, since a password with a bare `/` would be read as a port and a path.
        if url.contains('@') {
            return Err(Failure::settings("--admin: take the token out of the URL, and use --token-file"));
        }
        let url = Url::parse(&if url.contains("://") { url } else { format!("http://{url}") }).ok();
        match url.filter(|url| ["http", "https"].contains(&url.scheme())) {
            Some(url) if url.query().is_none() && url.fragment().is_none() => {
                Ok(url.as_str().trim_end_matches('/').to_owned())
            }
            _ => Err(Failure::settings("--admin: write a URL such as http://127.0.0.1:9930")),
        }
    }
}

fn dialable(listen: SocketAddr) -> SocketAddr {
    match listen.ip() {
        IpAddr::V4(Ipv4Addr::UNSPECIFIED) => (Ipv4Addr::LOCALHOST, listen.port()).into(),
        IpAddr::V6(Ipv6Addr::UNSPECIFIED) => (Ipv6Addr::LOCALHOST, listen.port()).into(),
        _ => listen,
    }
}

/// The replica itself gave no answer.
pub fn unanswered(remote: &Remote, why: NoAnswer) -> Failure {
    let fix = match why {
        NoAnswer::WrongToken => "; give it with --token-file, --config or RIPRAP_ADMIN__TOKEN",
        NoAnswer::Unreachable(_) => "; check that riprap runs there, with [admin] set",
        _ => "",
    };
    Failure::runtime(format!("talk to {}", remote.url), format!("{why}{fix}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn url(admin: Option<&str>, environment: &[(&str, &str)]) -> Option<String> {
        let target = Target { admin: admin.map(Into::into), ..Target::default() };
        let environment = environment.iter().map(|(name, value)| (name.into(), value.into())).collect();
        target.url(target.settings(environment).ok()?.listen).ok()
    }

    #[test]
    fn the_address_comes_from_the_flag_then_the_settings_then_the_default() {
        let listen = [("RIPRAP_ADMIN__LISTEN", "0.0.0.0:7"), ("RIPRAP_POSTGRES__NONSENSE", "1")];
        assert_eq!(url(None, &[]).unwrap(), "http://127.0.0.1:9930");
        assert_eq!(url(None, &listen).unwrap(), "http://127.0.0.1:7");
        assert_eq!(url(Some("riprap:8"), &listen).unwrap(), "http://riprap:8");
        assert_eq!(url(Some("https://ops/riprap/"), &listen).unwrap(), "https://ops/riprap");
    }

    #[test]
    fn a_url_with_a_password_is_refused_whatever_that_contains() {
        for separator in ["", "/", "\\", "?", "#", "@"] {
            assert_eq!(url(Some(&format!("http://user:12{separator}34@riprap:8")), &[]), None, "{separator}");
        }
    }
}
