//! The protocol's fixed values and limits.

/// A client's first bytes, and a server's reply to an unsupported version.
pub const PROTOCOL_HEADER: &[u8; 8] = b"AMQP\x00\x00\x09\x01";
/// The longest name of a queue, an exchange or a consumer.
pub const MAX_NAME: usize = 255;
/// How deep tables and arrays may nest.
pub const MAX_DEPTH: usize = 128;

/// A consumer's argument for where to start in a stream, and a delivery's header for its place there.
pub const STREAM_OFFSET: &str = "x-stream-offset";

/// Reply codes.
pub mod code {
    pub const SUCCESS: u16 = 200;
    pub const CONNECTION_FORCED: u16 = 320;
    pub const ACCESS_REFUSED: u16 = 403;
    pub const NOT_FOUND: u16 = 404;
    pub const RESOURCE_LOCKED: u16 = 405;
    pub const PRECONDITION_FAILED: u16 = 406;
    pub const FRAME_ERROR: u16 = 501;
    pub const SYNTAX_ERROR: u16 = 502;
    pub const UNEXPECTED_FRAME: u16 = 505;
    pub const NOT_ALLOWED: u16 = 530;
    pub const INTERNAL_ERROR: u16 = 541;
}

/// The bits of each method's `flags`.
pub mod flag {
    pub mod exchange {
        pub const PASSIVE: u8 = 1;
        pub const DURABLE: u8 = 2;
        pub const AUTO_DELETE: u8 = 4;
        pub const NO_WAIT: u8 = 16;
    }
    pub mod exchange_delete {
        pub const NO_WAIT: u8 = 2;
    }
    pub mod declare {
        pub const PASSIVE: u8 = 1;
        pub const DURABLE: u8 = 2;
        pub const EXCLUSIVE: u8 = 4;
        pub const AUTO_DELETE: u8 = 8;
        pub const NO_WAIT: u8 = 16;
    }
    pub mod delete {
        pub const NO_WAIT: u8 = 4;
    }
    pub mod consume {
        pub const NO_ACK: u8 = 2;
        pub const EXCLUSIVE: u8 = 4;
        pub const NO_WAIT: u8 = 8;
    }
    pub mod publish {
        pub const MANDATORY: u8 = 1;
    }
    pub mod nack {
        pub const MULTIPLE: u8 = 1;
        pub const REQUEUE: u8 = 2;
    }
}
