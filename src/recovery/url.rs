//! `postgres://user:password@host:port/database?sslmode=…`, as libpq reads it. tokio-postgres parses it, once the
//! options that it lacks are taken out. The `url` crate cannot: it refuses lists of hosts, and ends a password at `#`.

use std::str::FromStr;

use percent_encoding::percent_decode_str;
use tokio_postgres::Config;
use tokio_postgres::config::SslMode;

use crate::config::{ServerTls, TlsMode};

/// The options that tokio-postgres reads as libpq does.
const PASSED_ON: [&str; 10] = [
    "host",
    "port",
    "user",
    "password",
    "dbname",
    "options",
    "application_name",
    "connect_timeout",
    "target_session_attrs",
    "channel_binding",
];

pub struct Url {
    pub config: Config,
    pub tls: ServerTls,
    /// The second is tried if the first is refused for its encryption.
    pub ssl_modes: &'static [SslMode],
}

impl FromStr for Url {
    /// It never quotes the URL, which holds a password.
    type Err = String;

    fn from_str(url: &str) -> Result<Self, Self::Err> {
        const SHAPE: &str = "write postgres://USER:PASSWORD@HOST:PORT/DATABASE, \
                             with any / ? or @ inside a part percent-encoded";
        let (scheme, rest) = url.trim_start_matches('\u{feff}').trim().split_once("://").ok_or(SHAPE)?;
        // Otherwise a piece of the password could be taken for a host or a user, which errors quote.
        let account = rest.rsplit_once('@').map_or("", |(account, _)| account);
        if !matches!(scheme, "postgres" | "postgresql") || account.contains(['/', '?', '@']) {
            return Err(SHAPE.into());
        }

        let (base, query) = rest.split_once('?').unwrap_or((rest, ""));
        let (mut mode, mut root, mut passed_on) = (None, None, Vec::new());
        let (mut cert, mut key) = (None, None);
        for option in query.split('&').filter(|option| !option.is_empty()) {
            let (name, value) = option.split_once('=').unwrap_or((option, ""));
            let value = percent_decode_str(value).decode_utf8_lossy();
            match name {
                "sslmode" => mode = Some(value),
                "sslrootcert" => root = Some(value),
                "sslcert" => cert = Some(value.into_owned().into()),
                "sslkey" => key = Some(value.into_owned().into()),
                "channel_binding" if !matches!(&*value, "disable" | "prefer" | "require") => {
                    return Err("channel_binding is one of disable, prefer, require".into());
                }
                _ if PASSED_ON.contains(&name) => passed_on.push(option),
                _ => {
                    return Err(format!(
                        "use only the options sslmode, sslrootcert, sslcert, sslkey, {}",
                        PASSED_ON.join(", ")
                    ));
                }
            }
        }
        let config: Config = format!("{scheme}://{base}?{}", passed_on.join("&")).parse().map_err(|_| SHAPE)?;
        let (hosts, ports) = (config.get_hosts().len(), config.get_ports().len());
        if hosts == 0 || (ports > 1 && ports != hosts) {
            return Err(SHAPE.into());
        }
        let (tls, ssl_modes) = encryption(mode.as_deref(), root.as_deref())?;
        if cert.is_some() != key.is_some() {
            return Err("give both sslcert and sslkey, or neither".into());
        }
        Ok(Self { config, tls: ServerTls { cert, key, ..tls }, ssl_modes })
    }
}

fn encryption(mode: Option<&str>, root: Option<&str>) -> Result<(ServerTls, &'static [SslMode]), &'static str> {
    use SslMode::{Disable, Prefer, Require};
    let (mode, ssl_modes): (_, &[_]) = match (mode, root) {
        (None | Some("verify-full"), Some("system")) => return encryption(Some("verify-full"), None),
        (_, Some("system")) => return Err("sslrootcert=system needs sslmode=verify-full"),
        (Some("disable"), _) => (TlsMode::Disable, &[Disable]),
        (Some("allow"), _) => (TlsMode::Prefer, &[Disable, Require]),
        (None | Some("prefer"), _) => (TlsMode::Prefer, &[Prefer, Disable]),
        (Some("require"), _) => (TlsMode::Require, &[Require]),
        (Some("verify-ca"), None) => return Err("sslmode=verify-ca needs sslrootcert=FILE; add it"),
        (Some("verify-ca"), _) => (TlsMode::VerifyCa, &[Require]),
        (Some("verify-full"), _) => (TlsMode::VerifyFull, &[Require]),
        _ => return Err("sslmode is one of disable, allow, prefer, require, verify-ca, verify-full"),
    };
    Ok((ServerTls::new(mode, root.map(Into::into)), ssl_modes))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parts_are_decoded_and_tls_is_taken_out() {
        let url = "postgresql://a:p%40%2f@[::1]:1,db/app?sslmode=verify-ca&sslrootcert=%2Fca.crt&options=-c%20a%3Db\n";
        let Url { config, tls, .. } = url.parse().unwrap();
        assert_eq!((config.get_password(), config.get_ports()), (Some(&b"p@/"[..]), &[1, 5432][..]));
        assert_eq!((config.get_dbname(), config.get_options()), (Some("app"), Some("-c a=b")));
        assert_eq!((tls.mode, tls.ca), (TlsMode::VerifyCa, Some("/ca.crt".into())));
    }

    #[test]
    fn the_forms_that_only_libpq_has_keep_their_meaning() {
        use tokio_postgres::config::Host;
        let read = |url: &str| url.parse::<Url>().unwrap().config;
        for socket in ["postgres://a@%2Frun%2Fpg/app", "postgres://a@/app?host=/run/pg"] {
            assert_eq!(read(socket).get_hosts(), [Host::Unix("/run/pg".into())], "{socket}");
        }
        assert_eq!(read("postgres://one:1,two:2/app").get_ports(), [1, 2]);
        assert_eq!(read("postgres://a:p#q@db/app").get_password(), Some(&b"p#q"[..]));
        assert_eq!(read("postgres://db/app?password=p+q").get_password(), Some(&b"p+q"[..]));
    }

    #[test]
    fn a_bad_url_is_refused_without_quoting_any_of_it() {
        for (url, fix) in [
            ("postgres://a:x@hunter2@db/app", "percent-encoded"),
            ("postgres://a:1234?hunter2@db/app", "percent-encoded"),
            ("postgres://a:1234?user=hunter2@db/app", "percent-encoded"),
            ("postgres://a:1234/hunter2@db/app", "percent-encoded"),
            ("postgres://db/app?password=hunter2@x", "percent-encoded"),
            ("postgres://a:hunter2/app", "percent-encoded"),
            ("postgres:///hunter2", "HOST"),
            ("host=db password=hunter2", "write postgres://"),
            ("postgres://db?password=x&hunter2=", "only the options"),
            ("postgres://db?sslmode=hunter2", "one of"),
            ("postgres://db?sslmode=verify-ca", "needs sslrootcert"),
            ("postgres://db?sslmode=require&sslrootcert=system", "needs sslmode=verify-full"),
            ("postgres://db?channel_binding=hunter2", "one of"),
            ("postgres://db?sslcert=hunter2", "both sslcert and sslkey"),
        ] {
            let error = url.parse::<Url>().err().expect(url);
            assert!(error.contains(fix) && !error.contains("hunter2"), "{url}: {error}");
        }
    }
}
