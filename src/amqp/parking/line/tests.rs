use proptest::collection::vec;
use proptest::prelude::*;

use super::*;
use crate::amqp::wire::TableBuf;

/// As a release wrote it. If this stops being read, fix the reader.
const STORED: &str = r#"{"version":1,"properties":{"delivery_mode":2,"message_id":"m-1","timestamp":1700000000},"headers":[{"name":"tenant","type":"string","value":"acme"},{"name":{"base64":"/w=="},"type":"array","value":[{"type":"int64","value":"9007199254740993"},{"type":"double","value":"0.1"}]},{"name":"price","type":"decimal","value":{"digits":314,"scale":2}}],"body_base64":"AP8="}"#;

fn problem(line: &str) -> String {
    read(line.as_bytes()).err().unwrap_or_else(|| panic!("{line} was read"))
}

#[test]
fn a_line_of_format_1_is_read_and_written_as_it_was_stored() {
    let message = read(STORED.as_bytes()).unwrap().unwrap();
    let header = Header::parse(message.header()).unwrap();
    assert_eq!((message.body(), header.get(Property::MessageId)), (&[0, 255][..], Some(&b"m-1"[..])));
    assert_eq!(header.headers().get("price"), Some(Value { kind: b'D', bytes: &[2, 0, 0, 1, 58] }));
    assert_eq!(write(&message).trim_end(), STORED);
}

#[test]
fn a_bad_line_is_refused_with_its_cause() {
    let header = |entry: &str| format!(r#"{{"version":1,"body":"","headers":[{entry}]}}"#);
    let cases = [
        (r#"{"version":2,"payload":""}"#.into(), "version is 2"),
        (r#"[{"version":1,"body":""}]"#.into(), "an array"),
        (r#"{"body":""}"#.into(), "missing field `version`"),
        (r#"{"version":1}"#.into(), "either `body` or"),
        (r#"{"version":1,"body":"","body_base64":""}"#.into(), "either `body` or"),
        (r#"{"version":1,"body":"","header":[]}"#.into(), "unknown field `header`"),
        (r#"{"version":1,"body":"cut"#.into(), "on one line"),
        (r#"{"version":1,"body_base64":"!"}"#.into(), "not valid base64"),
        (r#"{"version":1,"body":"","properties":{"id":"1"}}"#.into(), "property `id`"),
        (r#"{"version":1,"body":"","properties":{"priority":256}}"#.into(), "property `priority`"),
        (r#"{"version":1,"body":"","properties":{"expiration":"soon"}}"#.into(), "milliseconds"),
        (r#"{"version":1,"body":"","headers":{"a":1}}"#.into(), "write a list"),
        (header(r#"{"name":"a","type":"int8","value":128}"#), "`a`: that is no value of type int8"),
        (header(r#"{"name":"a","type":"uint8","value":-1}"#), "no value of type uint8"),
        (header(r#"{"name":"a","type":"int32","value":1.5}"#), "no value of type int32"),
        (header(r#"{"name":"a","type":"int32","value":{"base64":"AA=="}}"#), "no value of type int32"),
        (header(r#"{"name":"a","type":"text","value":""}"#), "not one of string"),
        (header(r#"{"name":"a","type":"void"}"#), "exactly the fields"),
        (header(r#"{"name":"a","type":"array","value":{"base64":"Ug=="}}"#), "unknown type"),
    ];
    for (line, cause) in cases {
        assert!(problem(&line).contains(cause), "{line}: {}", problem(&line));
    }
}

#[test]
fn tables_nested_deeper_than_json_readers_go_come_back() {
    let nest = |inner: TableBuf, _| TableBuf::from_iter([("inner", inner.as_table().into())]);
    assert_comes_back(&(0..100).fold(TableBuf::default(), nest), b"");
}

fn assert_comes_back(headers: &TableBuf, body: &[u8]) {
    let header = Header::from_properties(body.len() as u64, |_| None).encode_with(headers.as_table());
    let mut message = Message::new(Origin { exchange: b"", routing_key: b"" }, &header, 0, None);
    message.extend(body);
    let line = write(&message);
    let back = read(line.as_bytes()).unwrap().unwrap();
    assert_eq!((back.header(), back.body()), (message.header(), body), "{line}");
}

fn bytes() -> impl Strategy<Value = Vec<u8>> {
    prop_oneof![vec(any::<u8>(), 0..8), any::<String>().prop_map(String::into_bytes)]
}

/// A value's kind and bytes.
type Field = (u8, Vec<u8>);

fn table_of(entries: Vec<(Vec<u8>, Field)>) -> TableBuf {
    entries.iter().map(|(name, (kind, bytes))| (name, Value { kind: *kind, bytes })).collect()
}

fn values() -> impl Strategy<Value = Field> {
    let edges = || prop_oneof![any::<u8>(), Just(0), Just(0x7f), Just(0x80), Just(0xff)];
    let fixed = proptest::sample::select(&b"VtbBsuUIifDlLdT"[..])
        .prop_flat_map(move |kind| (Just(kind), vec(edges(), Value::size_of(kind).unwrap())));
    prop_oneof![fixed, (Just(b'S'), bytes()), (Just(b'x'), bytes())].prop_recursive(3, 24, 4, |inner| {
        let item = |value| table_of(vec![(Vec::new(), value)]).as_table().0[1..].to_vec();
        prop_oneof![
            vec(inner.clone(), 0..4).prop_map(move |items| (b'A', items.into_iter().flat_map(item).collect())),
            vec((bytes(), inner), 0..4).prop_map(|entries| (b'F', table_of(entries).as_table().0.into())),
        ]
    })
}

proptest! {
    #[test]
    fn every_header_and_body_comes_back_byte_for_byte(entries in vec((bytes(), values()), 0..6), body in bytes()) {
        assert_comes_back(&table_of(entries), &body);
    }
}
