//! The messages that a Postgres server sends, kept as bytes and read on demand.

use std::collections::BTreeMap;
use std::fmt;

use bytes::Buf;

#[derive(Clone, PartialEq, Eq)]
pub struct Message {
    pub tag: char,
    pub body: Vec<u8>,
}

impl Message {
    /// The fields of an error or a notice.
    pub fn fields(&self) -> Fields {
        let fields = self.body.split(|&byte| byte == 0).filter_map(<[u8]>::split_first);
        Fields(fields.map(|(&key, value)| (key.into(), lossy(value))).collect())
    }

    /// The columns of a data row, with `NULL` for a null.
    pub fn columns(&self) -> Vec<String> {
        let mut body = &self.body[..];
        (0..body.get_u16())
            .map(|_| match usize::try_from(body.get_i32()) {
                Ok(length) => lossy(&body.copy_to_bytes(length)),
                Err(_) => "NULL".to_owned(),
            })
            .collect()
    }

    /// The body as a list of zero-terminated strings.
    pub fn strings(&self) -> Vec<String> {
        let body = self.body.strip_suffix(&[0]).unwrap_or(&self.body);
        body.split(|&byte| byte == 0).map(lossy).collect()
    }

    /// The number that starts the body: a process id, an authentication method or a version.
    pub fn number(&self) -> u32 {
        (&self.body[..]).get_u32()
    }
}

impl fmt::Debug for Message {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let shown = &self.body[..self.body.len().min(600)];
        write!(f, "{}({})", self.tag, lossy(shown).replace('\0', "·").escape_debug())
    }
}

/// An error's or a notice's fields by their protocol letter. An absent field reads as empty.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Fields(pub BTreeMap<char, String>);

impl Fields {
    pub fn get(&self, key: char) -> &str {
        self.0.get(&key).map_or("", String::as_str)
    }

    pub fn severity(&self) -> &str {
        self.get('S')
    }

    pub fn code(&self) -> &str {
        self.get('C')
    }

    pub fn message(&self) -> &str {
        self.get('M')
    }

    pub fn detail(&self) -> &str {
        self.get('D')
    }

    pub fn hint(&self) -> &str {
        self.get('H')
    }
}

/// Drivers take an error that holds one of these for a dead socket.
const DEAD_SOCKET_PHRASES: [&str; 5] = [
    "terminating connection",
    "closed the connection",
    "connection not open",
    "could not receive data from server",
    "could not send data to server",
];

/// A run of messages, usually all those up to a ReadyForQuery.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Reply(pub Vec<Message>);

impl Reply {
    /// The messages' tags in order, such as `TDCZ`.
    pub fn tags(&self) -> String {
        self.0.iter().map(|message| message.tag).collect()
    }

    pub fn all(&self, tag: char) -> impl Iterator<Item = &Message> {
        self.0.iter().filter(move |message| message.tag == tag)
    }

    #[track_caller]
    pub fn one(&self, tag: char) -> &Message {
        match self.all(tag).collect::<Vec<_>>()[..] {
            [message] => message,
            _ => panic!("expected one {tag:?} in {self:?}"),
        }
    }

    /// Asserts that there was no error.
    #[track_caller]
    pub fn ok(&self) -> &Self {
        assert!(self.code().is_none(), "unexpected error in {self:?}");
        self
    }

    #[track_caller]
    pub fn rows(&self) -> Vec<Vec<String>> {
        self.ok().all('D').map(Message::columns).collect()
    }

    /// The only column of the only row.
    #[track_caller]
    pub fn value(&self) -> String {
        let [value] = self.ok().one('D').columns().try_into().unwrap();
        value
    }

    /// The command tags, such as `INSERT 0 1`.
    pub fn commands(&self) -> Vec<String> {
        self.all('C').flat_map(Message::strings).collect()
    }

    /// The last value that a ParameterStatus gave for `name`.
    pub fn parameter(&self, name: &str) -> Option<String> {
        self.all('S').map(Message::strings).filter(|pair| pair[0] == name).last()?.pop()
    }

    /// The transaction status: `I`, `T` or `E`.
    #[track_caller]
    pub fn status(&self) -> char {
        self.one('Z').body[0].into()
    }

    /// The SQLSTATE, if there was an error.
    pub fn code(&self) -> Option<String> {
        self.all('E').next().map(|error| error.fields().code().to_owned())
    }

    /// The only error.
    #[track_caller]
    pub fn error(&self) -> Fields {
        self.one('E').fields()
    }

    #[track_caller]
    pub fn assert_error(&self, code: &str) -> &Self {
        assert_eq!(self.error().code(), code, "in {self:?}");
        self
    }

    #[track_caller]
    pub fn assert_fatal(&self, code: &str) -> &Self {
        assert_eq!(self.error().severity(), "FATAL", "in {self:?}");
        self.assert_error(code)
    }

    /// Asserts one transient error, worded so that drivers keep a connection that is still usable.
    #[track_caller]
    pub fn assert_signal(&self, code: &str, retry: &str, reason: &str) -> &Self {
        let error = self.assert_error(code).error();
        let marker = format!("[riprap retry={retry} reason={reason}]");
        assert!(error.hint().ends_with(&marker), "expected {marker} in {self:?}");
        if self.tags().ends_with('Z') {
            assert_eq!(error.severity(), "ERROR", "in {self:?}");
            let said = |phrase| error.0.values().any(|field| field.contains(phrase));
            assert!(!DEAD_SOCKET_PHRASES.into_iter().any(said), "sounds dead: {self:?}");
        }
        self
    }

    #[track_caller]
    pub fn assert_status(&self, status: char) -> &Self {
        assert_eq!(self.status(), status, "in {self:?}");
        self
    }
}

fn lossy(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into_owned()
}
