//! The untagged packets that open a connection.

use super::backend::{CancelKey, NEGOTIATE_VERSION};
use super::{Notice, Reader, SqlState, clip, text, write};
use crate::net::Buffer;

/// The server's own limit.
pub const MAX_PACKET: usize = 10_004;
pub const ALPN: &[u8] = b"postgresql";
/// The first byte of a TLS handshake, which no packet of an allowed length starts with.
pub const TLS_HANDSHAKE: u8 = 0x16;

const VERSION: i32 = 3 << 16;
const CANCEL: i32 = 80_877_102;
const SSL: i32 = 80_877_103;
const GSS: i32 = 80_877_104;

/// A lower-case name and its value.
pub type Parameter = (Box<[u8]>, Box<[u8]>);

#[derive(Debug, PartialEq)]
pub enum Packet {
    Ssl,
    Gss,
    Cancel(CancelKey),
    Startup(Startup),
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Startup {
    pub user: Box<[u8]>,
    pub database: Box<[u8]>,
    /// The value of `replication`, unless it is off.
    pub replication: Option<Box<[u8]>>,
    /// In the order in which the server applies them: those in `options` first.
    pub settings: Vec<Parameter>,
    /// Set if the client asked for more than protocol 3.0: the extensions that it named.
    pub declined: Option<Vec<Box<[u8]>>>,
}

impl Packet {
    /// `body` is the packet after its length.
    pub fn parse(body: &[u8]) -> Result<Self, Notice> {
        let mut body = Reader(body);
        match body.i32().ok_or_else(bad_layout)? {
            SSL => Ok(Self::Ssl),
            GSS => Ok(Self::Gss),
            CANCEL => CancelKey::parse(body.0).map(Self::Cancel).ok_or_else(bad_layout),
            version if version >> 16 == 3 => Startup::parse(body, version != VERSION).map(Self::Startup),
            version => Err(Notice::fatal(
                SqlState::FEATURE_NOT_SUPPORTED,
                format!("unsupported frontend protocol {}.{}: riprap speaks 3.0", version >> 16, version & 0xffff),
            )),
        }
    }
}

impl Startup {
    fn parse(mut body: Reader<'_>, newer: bool) -> Result<Self, Notice> {
        let mut startup = Self { declined: newer.then(Vec::new), ..Self::default() };
        let mut options: &[u8] = &[];
        while let name @ [_, ..] = body.string().ok_or_else(bad_layout)? {
            let value = body.string().ok_or_else(bad_layout)?;
            match name {
                b"user" => startup.user = clip(value).into(),
                b"database" => startup.database = clip(value).into(),
                b"options" => options = value,
                b"replication" => startup.replication = (!is_off(value)).then(|| value.into()),
                _ if name.starts_with(b"_pq_.") => startup.declined.get_or_insert_default().push(name.into()),
                _ => startup.settings.push((name.to_ascii_lowercase().into(), value.into())),
            }
        }
        if !body.0.is_empty() {
            return Err(bad_layout());
        }
        if startup.user.is_empty() {
            let message = "no PostgreSQL user name specified in startup packet";
            return Err(Notice::fatal(SqlState::INVALID_AUTHORIZATION, message));
        }
        if startup.database.is_empty() {
            startup.database = startup.user.clone();
        }
        startup.settings.splice(..0, settings_in(options)?);
        // Settings are passed on as startup parameters, where these would choose another session.
        let is_reserved = |name: &[u8]| {
            matches!(name, b"user" | b"database" | b"options" | b"replication") || name.starts_with(b"_pq_.")
        };
        if let Some((name, _)) = startup.settings.iter().find(|(name, _)| is_reserved(name)) {
            let message = format!("unrecognized configuration parameter \"{}\"", text(name));
            return Err(Notice::fatal(SqlState::UNDEFINED_OBJECT, message));
        }
        Ok(startup)
    }

    pub fn write(&self, out: &mut Buffer) {
        let mut body = Vec::new();
        let mut add = |name: &[u8], value: &[u8]| body.extend([name, b"\0", value, b"\0"].concat());
        add(b"user", &self.user);
        add(b"database", &self.database);
        self.replication.iter().for_each(|value| add(b"replication", value));
        self.settings.iter().for_each(|(name, value)| add(name, value));
        body.push(0);
        packet(out, VERSION, &body);
    }

    /// Tells a client that asked for more what it gets instead.
    pub fn negotiate(&self, out: &mut Buffer) {
        let Some(declined) = &self.declined else { return };
        let names: Vec<u8> = declined.iter().flat_map(|name| name.iter().copied().chain([0])).collect();
        write(out, NEGOTIATE_VERSION, &[&VERSION.to_be_bytes(), &(declined.len() as u32).to_be_bytes(), &names]);
    }
}

pub fn gss_request(out: &mut Buffer) {
    packet(out, GSS, &[]);
}

pub fn ssl_request(out: &mut Buffer) {
    packet(out, SSL, &[]);
}

pub fn cancel_request(out: &mut Buffer, key: CancelKey) {
    packet(out, CANCEL, &[key.pid.to_be_bytes(), key.secret.to_be_bytes()].concat());
}

fn packet(out: &mut Buffer, code: i32, body: &[u8]) {
    out.push(&(body.len() as u32 + 8).to_be_bytes());
    out.push(&code.to_be_bytes());
    out.push(body);
}

fn bad_layout() -> Notice {
    Notice::violation("invalid startup packet layout")
}

fn is_off(value: &[u8]) -> bool {
    let value = value.to_ascii_lowercase();
    matches!(&value[..], b"0" | b"of" | b"off" | b"n" | b"no") || (!value.is_empty() && b"false".starts_with(&value))
}

/// The settings in `options`, which is a command line for the server.
fn settings_in(options: &[u8]) -> Result<Vec<Parameter>, Notice> {
    let mut words = words(options).into_iter();
    let mut settings = Vec::new();
    while let Some(word) = words.next() {
        let assignment = match &word[..] {
            b"-c" => words.next().unwrap_or_default(),
            b"-e" => b"datestyle=euro".to_vec(),
            [b'-', b'c' | b'-', assignment @ ..] => assignment.to_vec(),
            _ => Vec::new(),
        };
        let mut parts = assignment.splitn(2, |byte| *byte == b'=');
        let (Some(name @ [_, ..]), Some(value)) = (parts.next(), parts.next()) else {
            let message = format!("invalid startup option \"{}\"", text(&word));
            let hint = "Write each as -c name=value, with a backslash before any space in the value.";
            return Err(Notice::fatal(SqlState::SYNTAX_ERROR, message).with(Notice::HINT, hint));
        };
        let name = name.iter().map(|byte| if *byte == b'-' { b'_' } else { byte.to_ascii_lowercase() });
        settings.push((name.collect(), value.into()));
    }
    Ok(settings)
}

/// Splits at white space, which a backslash escapes.
fn words(line: &[u8]) -> Vec<Vec<u8>> {
    let (mut words, mut word) = (Vec::new(), Vec::new());
    let mut bytes = line.iter().copied();
    while let Some(byte) = bytes.next() {
        match byte {
            b'\\' => word.extend(bytes.next()),
            _ if byte.is_ascii_whitespace() => words.push(std::mem::take(&mut word)),
            _ => word.push(byte),
        }
    }
    words.push(word);
    words.retain(|word| !word.is_empty());
    words
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(fields: &[&str]) -> Result<Packet, Notice> {
        Packet::parse(&[&VERSION.to_be_bytes(), fields.join("\0").as_bytes(), b"\0\0"].concat())
    }

    #[test]
    fn options_come_before_the_parameters_that_beat_them() {
        let options = r" -c a=1  -cB=x\ y\\ --lock-timeout=2s=";
        let Ok(Packet::Startup(startup)) = parse(&["A", "2", "user", "u", "options", options]) else { panic!() };
        let settings: Vec<_> = startup.settings.iter().map(|(n, v)| format!("{}:{}", text(n), text(v))).collect();
        assert_eq!(settings, ["a:1", r"b:x y\", "lock_timeout:2s=", "a:2"]);
        assert_eq!(*startup.database, *b"u");
    }

    #[test]
    fn a_setting_cannot_name_another_user() {
        for fields in [["user", "u", "options", "-c user=admin"], ["user", "u", "USER", "admin"]] {
            assert_eq!(parse(&fields).unwrap_err().code(), SqlState::UNDEFINED_OBJECT);
        }
    }

    #[test]
    fn an_option_that_is_no_setting_is_refused_by_name() {
        for options in ["-d5", "-c", "-c a", "--=1"] {
            let refusal = parse(&["user", "u", "options", options]).unwrap_err();
            assert!(refusal.says(&options[..2]), "{refusal}");
        }
    }
}
