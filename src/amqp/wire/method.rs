//! The methods that riprap reads or writes. All others pass as bytes.

use super::fields::{Reader, Writer};
use super::{Frame, FrameSink, Kind, MAX_NAME, Malformed, Table, code, frame};

macro_rules! field {
    (name) => { &'a [u8] };
    (bytes) => { &'a [u8] };
    (table) => { Table<'a> };
    ($plain:ident) => { $plain };
}

/// Each field's kind is the name of the method that reads it and of the one that writes it.
macro_rules! methods {
    ($($class:literal $id:literal $name:ident $({ $($field:ident: $kind:ident),* })?;)*) => {
        /// Not `Debug`, since some hold passwords.
        #[derive(Clone, Copy, PartialEq, Eq)]
        pub enum Method<'a> {
            $($name $({ $($field: field!($kind)),* })?,)*
            Other { class: u16, id: u16, fields: &'a [u8] },
        }

        impl<'a> Method<'a> {
            #[inline]
            pub fn parse(payload: &'a [u8]) -> Result<Self, Malformed> {
                let mut reader = Reader(payload);
                let method = match (reader.u16()?, reader.u16()?) {
                    $(($class, $id) => Self::$name $({ $($field: reader.$kind()?),* })?,)*
                    (class, id) => return Ok(Self::Other { class, id, fields: reader.0 }),
                };
                reader.end()?;
                Ok(method)
            }

            /// Its class id and method id.
            fn id(self) -> (u16, u16) {
                match self {
                    $(Self::$name { .. } => ($class, $id),)*
                    Self::Other { class, id, .. } => (class, id),
                }
            }

            #[inline]
            fn encode(self, writer: &mut Writer) {
                let (class, id) = self.id();
                writer.u16(class);
                writer.u16(id);
                match self {
                    $(Self::$name $({ $($field),* })? => {
                        $($(writer.$kind($field);)*)?
                    })*
                    Self::Other { fields, .. } => writer.raw(fields),
                }
            }
        }
    };
}

methods! {
    10 10 Start { major: u8, minor: u8, properties: table, mechanisms: bytes, locales: bytes };
    10 11 StartOk { properties: table, mechanism: name, response: bytes, locale: name };
    10 20 Secure { challenge: bytes };
    10 21 SecureOk { response: bytes };
    10 30 Tune { channel_max: u16, frame_max: u32, heartbeat: u16 };
    10 31 TuneOk { channel_max: u16, frame_max: u32, heartbeat: u16 };
    10 40 Open { vhost: name, reserved: name, insist: bool };
    10 41 OpenOk { reserved: name };
    10 50 Close { code: u16, text: name, class: u16, id: u16 };
    10 51 CloseOk;
    10 60 Blocked { reason: name };
    10 61 Unblocked;
    10 70 UpdateSecret { secret: bytes, reason: name };

    20 10 ChannelOpen { reserved: name };
    20 11 ChannelOpenOk { reserved: bytes };
    20 40 ChannelClose { code: u16, text: name, class: u16, id: u16 };
    20 41 ChannelCloseOk;

    40 10 ExchangeDeclare { ticket: u16, exchange: name, kind: name, flags: u8, arguments: table };
    40 20 ExchangeDelete { ticket: u16, exchange: name, flags: u8 };
    40 30 ExchangeBind { ticket: u16, destination: name, source: name, routing_key: name, no_wait: bool, arguments: table };
    40 40 ExchangeUnbind { ticket: u16, destination: name, source: name, routing_key: name, no_wait: bool, arguments: table };

    50 10 Declare { ticket: u16, queue: name, flags: u8, arguments: table };
    50 11 DeclareOk { queue: name, messages: u32, consumers: u32 };
    50 20 Bind { ticket: u16, queue: name, exchange: name, routing_key: name, no_wait: bool, arguments: table };
    50 30 Purge { ticket: u16, queue: name, no_wait: bool };
    50 31 PurgeOk { messages: u32 };
    50 40 Delete { ticket: u16, queue: name, flags: u8 };
    50 41 DeleteOk { messages: u32 };
    50 50 Unbind { ticket: u16, queue: name, exchange: name, routing_key: name, arguments: table };

    60 10 Qos { size: u32, count: u16, global: bool };
    60 11 QosOk;
    60 20 Consume { ticket: u16, queue: name, consumer: name, flags: u8, arguments: table };
    60 21 ConsumeOk { consumer: name };
    60 30 Cancel { consumer: name, no_wait: bool };
    60 31 CancelOk { consumer: name };
    60 40 Publish { ticket: u16, exchange: name, routing_key: name, flags: u8 };
    60 50 Return { code: u16, text: name, exchange: name, routing_key: name };
    60 60 Deliver { consumer: name, tag: u64, redelivered: bool, exchange: name, routing_key: name };
    60 70 Get { ticket: u16, queue: name, no_ack: bool };
    60 71 GetOk { tag: u64, redelivered: bool, exchange: name, routing_key: name, messages: u32 };
    60 72 GetEmpty { reserved: name };
    60 80 Ack { tag: u64, multiple: bool };
    60 90 Reject { tag: u64, requeue: bool };
    60 100 RecoverAsync { requeue: bool };
    60 110 Recover { requeue: bool };
    60 111 RecoverOk;
    60 120 Nack { tag: u64, flags: u8 };

    85 10 ConfirmSelect { no_wait: bool };
    85 11 ConfirmSelectOk;

    90 10 TxSelect;
    90 20 TxCommit;
    90 30 TxRollback;
}

impl<'a> Method<'a> {
    pub const CHANNEL_OPEN: Self = Self::ChannelOpen { reserved: b"" };
    pub const CHANNEL_CLOSE: Self = Self::ChannelClose { code: code::SUCCESS, text: b"", class: 0, id: 0 };

    /// The method in a frame, or `None` for another kind of frame.
    #[inline]
    pub fn of(frame: Frame<'a>) -> Result<Option<Self>, Malformed> {
        (frame.kind == Kind::Method).then(|| Self::parse(frame.payload)).transpose()
    }

    /// A `connection.close` that no method caused.
    pub fn close(code: u16, text: &'a str) -> Self {
        Self::Close { code, text: &text.as_bytes()[..text.floor_char_boundary(MAX_NAME)], class: 0, id: 0 }
    }

    /// Writes it as a frame.
    pub fn write(self, channel: u16, out: &mut impl FrameSink) {
        let mut writer = Writer::default();
        self.encode(&mut writer);
        frame::write(out, Kind::Method, channel, &writer.0);
    }

    /// Whether the broker replies to it, unless `no_wait` is set.
    pub fn is_request(self) -> bool {
        matches!(
            self.id(),
            (10, 70)
                | (20, 10 | 20 | 40)
                | (30 | 85, 10)
                | (40, 10 | 20 | 30 | 40)
                | (50, 10 | 20 | 30 | 40 | 50)
                | (60, 10 | 20 | 30 | 70 | 110)
                | (90, 10 | 20 | 30)
        )
    }

    /// Whether it is not listed above, and is not `channel.flow`, `flow-ok` or `access.request`.
    #[inline]
    pub fn is_unknown(self) -> bool {
        matches!(self, Self::Other { class, id, .. } if !matches!((class, id), (20, 20 | 21) | (30, 10)))
    }

    /// A reply's id is its request's plus one, except for `basic.get-empty` and `exchange.unbind-ok`.
    pub fn is_reply_to(self, request: Method<'_>) -> bool {
        match (request.id(), self.id()) {
            ((60, 70), (60, 72)) | ((40, 40), (40, 51)) => true,
            ((class, id), reply) => reply == (class, id.wrapping_add(1)),
        }
    }

    /// The reply to a request whose reply has no fields.
    pub fn bare_reply(self) -> Method<'static> {
        let (class, id) = self.id();
        Method::Other { class, id: id.wrapping_add(1), fields: &[] }
    }

    /// The delivery tag of an ack, a nack or a reject.
    #[inline]
    pub fn settled_tag(&mut self) -> Option<&mut u64> {
        match self {
            Self::Ack { tag, .. } | Self::Nack { tag, .. } | Self::Reject { tag, .. } => Some(tag),
            _ => None,
        }
    }
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct OwnedMethod(Box<[u8]>);

impl From<Method<'_>> for OwnedMethod {
    fn from(method: Method<'_>) -> Self {
        let mut writer = Writer::default();
        method.encode(&mut writer);
        Self(writer.0.as_slice().into())
    }
}

impl OwnedMethod {
    pub fn get(&self) -> Method<'_> {
        Method::parse(&self.0).expect("riprap encoded it")
    }

    pub fn size(&self) -> usize {
        self.0.len()
    }
}
