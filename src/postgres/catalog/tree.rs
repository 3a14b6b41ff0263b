//! Reads `pg_node_tree`, the text in which the server stores parsed views, defaults, policies and the like.
//!
//! A node is `{NAME :field value …}`. A backslash escapes any space or bracket in a name.

use memchr::{memchr_iter, memmem};

use crate::postgres::sql::Use;
use crate::postgres::wire::number;

pub enum Item<'a> {
    /// A function's OID, and the rest of the tree, in which its arguments come first.
    Call(u32, &'a [u8]),
    /// The function of an operator, an aggregate or a window.
    Function(u32),
    Relation(u32),
    /// A value is converted to this type.
    Type(u32),
    Write(Use),
    Notify,
    Text(Vec<u8>),
}

pub fn read<'a>(tree: &'a [u8], mut each: impl FnMut(Item<'a>)) {
    for at in memchr_iter(b':', tree) {
        let rest = tree.split_at(at + 1).1;
        if !matches!(rest.first(), Some(b'a' | b'c' | b'f' | b'o' | b'r' | b'w')) {
            continue;
        }
        let (field, rest) = split_token(rest);
        let oid = || number(split_token(rest).0).unwrap_or(0);
        match field {
            b"funcid" => each(Item::Call(oid(), rest)),
            b"opfuncid" | b"aggfnoid" | b"winfnoid" => each(Item::Function(oid())),
            b"relid" => each(Item::Relation(oid())),
            b"resulttype" => each(Item::Type(oid())),
            b"commandType" => match oid() {
                2 => each(Item::Write(Use::Update)),
                3 => each(Item::Write(Use::Insert)),
                4 => each(Item::Write(Use::Delete)),
                // MERGE, from version 15 on.
                5 => Use::WRITES.into_iter().for_each(|how| each(Item::Write(how))),
                _ => {}
            },
            b"onConflict" if rest.starts_with(b"{") => each(Item::Write(Use::Update)),
            b"conditionname" => each(Item::Notify),
            b"consttype" if is_text(oid()) => {
                datum(rest).and_then(text).into_iter().for_each(|it| each(Item::Text(it)))
            }
            _ => {}
        }
    }
}

/// The arguments of an [`Item::Call`] as SQL, with a parameter for each that is not a constant.
pub fn arguments(call: &[u8]) -> Vec<u8> {
    let mut arguments = Vec::new();
    for node in argument_nodes(call) {
        let name = node.strip_prefix(b"{NAMEDARGEXPR ").and_then(|fields| {
            let (value, after_value) = split_node(fields.strip_prefix(b":arg ")?)?;
            Some((split_token(after_value.strip_prefix(b" :name ")?).0, value))
        });
        arguments.push(match name {
            Some((name, value)) => [name, b" => ", &expression(value)].concat(),
            None => expression(node),
        });
    }
    arguments.join(&b',')
}

/// Whether an argument of an [`Item::Call`] uses a column or a domain's value, so that the planner cannot make the call.
pub fn has_variable_argument(call: &[u8]) -> bool {
    let kinds = [&b"{VAR "[..], b"{COERCETODOMAINVALUE "];
    argument_nodes(call).any(|node| kinds.iter().any(|kind| memmem::find(node, kind).is_some()))
}

fn argument_nodes(call: &[u8]) -> impl Iterator<Item = &[u8]> {
    let first = after(call, b":args ").and_then(|rest| rest.strip_prefix(b"(")).and_then(split_node);
    std::iter::successors(first, |(_, rest)| split_node(rest.trim_ascii_start())).map(|(node, _)| node)
}

fn expression(node: &[u8]) -> Vec<u8> {
    let node = node.strip_prefix(b"{RELABELTYPE :arg ").unwrap_or(node);
    let constant = node.strip_prefix(b"{CONST :consttype ").and_then(|fields| {
        let Some(datum) = datum(fields) else {
            return Some(b"NULL".into());
        };
        match number(split_token(fields).0)? {
            16 if datum.iter().any(|byte| *byte != 0) => Some(b"true".into()),
            16 => Some(b"false".into()),
            oid if is_text(oid) => {
                let parts: Vec<_> = text(datum)?.split(|byte| *byte == b'\'').map(<[u8]>::to_vec).collect();
                Some([b"'", &parts.join(&b"''"[..])[..], b"'"].concat())
            }
            _ => None,
        }
    });
    constant.unwrap_or_else(|| b"$1".into())
}

/// `text` and `varchar`.
fn is_text(type_oid: u32) -> bool {
    matches!(type_oid, 25 | 1043)
}

/// The bytes of the constant whose fields come first, which are written as `4 [ 1 -2 3 4 ]`. `None` for a null.
fn datum(fields: &[u8]) -> Option<Vec<u8>> {
    let bytes = split_token(after(fields, b":constvalue ")?).1.strip_prefix(b"[ ")?;
    Some(bytes.split(|byte| *byte == b' ').map_while(number::<i16>).map(|byte| byte as u8).collect())
}

/// A constant's header always has four bytes.
fn text(datum: Vec<u8>) -> Option<Vec<u8>> {
    datum.get(4..).map(<[u8]>::to_vec)
}

fn after<'a>(text: &'a [u8], field: &[u8]) -> Option<&'a [u8]> {
    text.get(memmem::find(text, field)? + field.len()..)
}

fn split_token(text: &[u8]) -> (&[u8], &[u8]) {
    let (token, rest) = text.split_at(text.iter().position(|byte| matches!(byte, b' ' | b'}')).unwrap_or(text.len()));
    (token, rest.get(1..).unwrap_or_default())
}

/// The node at the start of `text`, and what follows it.
fn split_node(text: &[u8]) -> Option<(&[u8], &[u8])> {
    let (mut depth, mut bytes) = (1_u32, text.strip_prefix(b"{")?.iter());
    while depth > 0 {
        match bytes.next()? {
            b'\\' => _ = bytes.next(),
            b'{' => depth += 1,
            b'}' => depth -= 1,
            _ => {}
        }
    }
    Some(text.split_at(text.len() - bytes.len()))
}
