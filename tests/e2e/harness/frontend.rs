//! The messages that a Postgres client sends, as bytes. Text need not be UTF-8.

pub const PROTOCOL_3_0: u32 = 3 << 16;
pub const CANCEL_REQUEST: u32 = 80_877_102;
pub const SSL_REQUEST: u32 = 80_877_103;
pub const GSS_REQUEST: u32 = 80_877_104;

/// Any message: a tag, a length and a body.
pub fn frame(tag: u8, body: impl AsRef<[u8]>) -> Vec<u8> {
    let body = body.as_ref();
    let length = u32::try_from(body.len() + 4).unwrap();
    [&[tag][..], &length.to_be_bytes(), body].concat()
}

/// A connection's first packet, which has a code in place of a tag.
pub fn opening(code: u32, body: &[u8]) -> Vec<u8> {
    frame(0, [&code.to_be_bytes(), body].concat()).split_off(1)
}

pub fn query(sql: impl AsRef<[u8]>) -> Vec<u8> {
    frame(b'Q', text(sql))
}

pub fn parse(statement: &str, sql: impl AsRef<[u8]>) -> Vec<u8> {
    frame(b'P', [text(statement), text(sql), count(0)].concat())
}

/// Binds text parameters, and asks for text results.
pub fn bind(portal: &str, statement: &str, parameters: &[&str]) -> Vec<u8> {
    frame(b'B', [text(portal), text(statement), count(0), values(parameters), count(0)].concat())
}

pub fn execute(portal: &str) -> Vec<u8> {
    fetch(portal, 0)
}

/// An Execute that stops after `rows`.
pub fn fetch(portal: &str, rows: u32) -> Vec<u8> {
    frame(b'E', [text(portal), rows.to_be_bytes().into()].concat())
}

/// Parse, Bind and Execute of the unnamed statement, with no Sync.
pub fn statement(sql: impl AsRef<[u8]>) -> Vec<u8> {
    [parse("", sql), bind("", "", &[]), execute("")].concat()
}

pub fn describe_statement(name: &str) -> Vec<u8> {
    frame(b'D', text(format!("S{name}")))
}

pub fn describe_portal(name: &str) -> Vec<u8> {
    frame(b'D', text(format!("P{name}")))
}

pub fn close_statement(name: &str) -> Vec<u8> {
    frame(b'C', text(format!("S{name}")))
}

pub fn close_portal(name: &str) -> Vec<u8> {
    frame(b'C', text(format!("P{name}")))
}

pub fn sync() -> Vec<u8> {
    frame(b'S', [])
}

pub fn flush() -> Vec<u8> {
    frame(b'H', [])
}

pub fn terminate() -> Vec<u8> {
    frame(b'X', [])
}

pub fn copy_data(data: impl AsRef<[u8]>) -> Vec<u8> {
    frame(b'd', data)
}

pub fn copy_done() -> Vec<u8> {
    frame(b'c', [])
}

pub fn copy_fail(why: &str) -> Vec<u8> {
    frame(b'f', text(why))
}

/// Calls a function by its oid, with text arguments and a text result.
pub fn function_call(oid: u32, arguments: &[&str]) -> Vec<u8> {
    frame(b'F', [oid.to_be_bytes().into(), count(0), values(arguments), count(0)].concat())
}

pub fn text(text: impl AsRef<[u8]>) -> Vec<u8> {
    [text.as_ref(), &[0]].concat()
}

pub fn sized(value: &[u8]) -> Vec<u8> {
    [&u32::try_from(value.len()).unwrap().to_be_bytes(), value].concat()
}

fn count(count: usize) -> Vec<u8> {
    u16::try_from(count).unwrap().to_be_bytes().into()
}

fn values(values: &[&str]) -> Vec<u8> {
    let each: Vec<_> = values.iter().map(|value| sized(value.as_bytes())).collect();
    [count(values.len()), each.concat()].concat()
}
