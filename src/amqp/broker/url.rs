//! `amqp://user:password@host:port/vhost`, as every client library reads it.

use std::str::FromStr;

use percent_encoding::percent_decode_str;

use super::Login;
use crate::amqp::wire::MAX_NAME;
use crate::config::Address;

pub struct Url {
    pub address: Address,
    pub is_tls: bool,
    pub login: Login,
}

impl FromStr for Url {
    /// It never quotes the URL, which holds a password.
    type Err = &'static str;

    fn from_str(url: &str) -> Result<Self, Self::Err> {
        const SHAPE: &str = "write amqp://USER:PASSWORD@HOST:PORT/VHOST, or amqps://…, \
                             with any / ? or @ inside a part percent-encoded";
        let (is_tls, port, rest) = match url.trim_start_matches('\u{feff}').trim().split_once("://") {
            Some(("amqp", rest)) => (false, 5672, rest),
            Some(("amqps", rest)) => (true, 5671, rest),
            _ => return Err(SHAPE),
        };
        // The query holds other libraries' options.
        let rest = rest.split_once('?').map_or(rest, |(rest, _)| rest);
        let (authority, vhost) = rest.split_once('/').unwrap_or((rest, ""));
        let (account, host) = authority.rsplit_once('@').unwrap_or(("guest:guest", authority));
        let (user, password) = account.split_once(':').unwrap_or((account, ""));
        let decode = |part| percent_decode_str(part).collect::<Vec<u8>>();
        // Otherwise a password with a bare slash would be quoted as a host that cannot be reached.
        if vhost.contains('@') || decode(vhost).len() > MAX_NAME {
            return Err(SHAPE);
        }
        let vhost = if vhost.is_empty() { "/" } else { vhost };
        let address = host.parse().or_else(|_| format!("{host}:{port}").parse());
        Ok(Self {
            address: address.map_err(|_| SHAPE)?,
            is_tls,
            login: Login::plain(&decode(user), &decode(password), &decode(vhost)),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parts_are_decoded_and_missing_ones_take_their_defaults() {
        let read = |url: &str| {
            let Url { address, login, .. } = url.parse().unwrap();
            let account = login.responses[0].escape_ascii().to_string();
            format!("{address} {account} {}", login.vhost.escape_ascii())
        };
        assert_eq!(read("amqp://mq\n"), r"mq:5672 \x00guest\x00guest /");
        assert_eq!(read("amqps://a:b@[::1]/"), r"[::1]:5671 \x00a\x00b /");
        assert_eq!(read("amqp://a:p%40%2f:@mq:1/%2fv?heartbeat=5"), r"mq:1 \x00a\x00p@/: /v");
        for bad in ["mq:5672", "http://mq", "amqp://a:1/2@mq", "amqp://mq:x"] {
            assert!(bad.parse::<Url>().is_err(), "{bad}");
        }
    }
}
