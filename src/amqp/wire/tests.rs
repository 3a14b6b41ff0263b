//! The codec against amq-protocol, and against bytes that are not AMQP at all.

use std::collections::BTreeMap;

use amq_protocol::frame::{AMQPContentHeader, AMQPFrame, WriteContext, gen_frame, parse_frame};
use amq_protocol::protocol::{AMQPClass, BasicProperties, basic, connection, queue};
use amq_protocol::types::{AMQPValue, DecimalValue, FieldTable, ShortString};
use proptest::collection::{btree_map, vec};
use proptest::option;
use proptest::prelude::*;

use super::flag;
use super::*;
use crate::net::Buffer;

fn encode(frame: &AMQPFrame) -> Vec<u8> {
    gen_frame(frame)(WriteContext::from(Vec::new())).unwrap().write
}

fn payload(bytes: &[u8]) -> &[u8] {
    Frame::parse(bytes, frame::LARGEST).unwrap().unwrap().payload
}

fn name() -> impl Strategy<Value = ShortString> {
    prop_oneof!["\\PC{0,12}", "[a-z]{255}"].prop_map(ShortString::from)
}

fn table_of(value: impl Strategy<Value = AMQPValue>) -> impl Strategy<Value = FieldTable> {
    btree_map(name(), value, 0..5).prop_map(|entries: BTreeMap<_, _>| entries.into())
}

fn table() -> impl Strategy<Value = FieldTable> {
    let bytes = || vec(any::<u8>(), 0..20);
    let leaf = prop_oneof![
        any::<bool>().prop_map(AMQPValue::Boolean),
        any::<i8>().prop_map(AMQPValue::ShortShortInt),
        any::<u8>().prop_map(AMQPValue::ShortShortUInt),
        any::<i16>().prop_map(AMQPValue::ShortInt),
        any::<u16>().prop_map(AMQPValue::ShortUInt),
        any::<i32>().prop_map(AMQPValue::LongInt),
        any::<u32>().prop_map(AMQPValue::LongUInt),
        any::<i64>().prop_map(AMQPValue::LongLongInt),
        (-1e9f32..1e9).prop_map(AMQPValue::Float),
        (-1e9f64..1e9).prop_map(AMQPValue::Double),
        any::<(u8, u32)>().prop_map(|(scale, value)| AMQPValue::DecimalValue(DecimalValue { scale, value })),
        any::<u64>().prop_map(AMQPValue::Timestamp),
        bytes().prop_map(|bytes| AMQPValue::LongString(bytes.into())),
        bytes().prop_map(|bytes| AMQPValue::ByteArray(bytes.into())),
        Just(AMQPValue::Void),
    ];
    table_of(leaf.prop_recursive(3, 20, 4, |inner| {
        prop_oneof![
            vec(inner.clone(), 0..4).prop_map(|values| AMQPValue::FieldArray(values.into())),
            table_of(inner).prop_map(AMQPValue::FieldTable),
        ]
    }))
}

/// Whether riprap reads `ours` as the oracle's `theirs`.
fn agrees(ours: Value<'_>, theirs: &AMQPValue) -> bool {
    let is = |number: i128| ours.as_integer() == Some(number);
    match theirs {
        AMQPValue::Boolean(bit) => ours.is_true() == *bit,
        &AMQPValue::ShortShortInt(number) => is(number.into()),
        &AMQPValue::ShortShortUInt(number) => is(number.into()),
        &AMQPValue::ShortInt(number) => is(number.into()),
        &AMQPValue::ShortUInt(number) => is(number.into()),
        &AMQPValue::LongInt(number) => is(number.into()),
        &AMQPValue::LongUInt(number) => is(number.into()),
        &AMQPValue::LongLongInt(number) => is(number.into()),
        &AMQPValue::Timestamp(number) => is(number.into()),
        AMQPValue::LongString(string) => ours.as_string() == Some(string.as_bytes()),
        AMQPValue::ByteArray(bytes) => ours.as_string() == Some(bytes.as_slice()),
        AMQPValue::FieldTable(table) => tables_agree(ours.as_table().unwrap(), table),
        AMQPValue::FieldArray(values) => {
            ours.elements().count() == values.as_slice().len()
                && (ours.elements().zip(values.as_slice())).all(|(ours, theirs)| agrees(ours, theirs))
        }
        _ => ours.as_integer().is_none() && ours.as_string().is_none(),
    }
}

fn tables_agree(ours: Table<'_>, theirs: &FieldTable) -> bool {
    ours.entries().map(Result::unwrap).count() == theirs.inner().len()
        && (theirs.inner().iter()).all(|(key, value)| agrees(ours.get(key.as_str()).unwrap(), value))
}

fn properties() -> impl Strategy<Value = BasicProperties> {
    let names = vec(option::of(name()), 10);
    let others = any::<(Option<u8>, Option<u8>, Option<u64>)>();
    (names, option::of(table()), others).prop_map(|(names, headers, (mode, priority, time))| {
        let setters = [
            BasicProperties::with_content_type,
            BasicProperties::with_content_encoding,
            BasicProperties::with_correlation_id,
            BasicProperties::with_reply_to,
            BasicProperties::with_expiration,
            BasicProperties::with_message_id,
            BasicProperties::with_type,
            BasicProperties::with_user_id,
            BasicProperties::with_app_id,
            BasicProperties::with_cluster_id,
        ];
        let mut all = BasicProperties::default();
        for (set, name) in setters.into_iter().zip(names) {
            all = name.into_iter().fold(all, set);
        }
        all = headers.into_iter().fold(all, BasicProperties::with_headers);
        all = mode.into_iter().fold(all, BasicProperties::with_delivery_mode);
        all = priority.into_iter().fold(all, BasicProperties::with_priority);
        time.into_iter().fold(all, BasicProperties::with_timestamp)
    })
}

fn header_frame(body_size: u64, properties: BasicProperties) -> AMQPFrame {
    AMQPFrame::Header(1, AMQPContentHeader { class_id: 60, body_size, properties })
}

fn bit(is_set: bool, flag: u8) -> u8 {
    if is_set { flag } else { 0 }
}

/// Both codecs write the same bytes, and riprap reads them back as what it wrote.
fn assert_same(channel: u16, ours: Method<'_>, theirs: AMQPClass) {
    let mut written = Buffer::default();
    ours.write(channel, &mut written);
    assert_eq!(*written, encode(&AMQPFrame::Method(channel, theirs)));
    assert!(Method::parse(payload(&written)) == Ok(ours));
}

proptest! {
    #[test]
    fn a_header_is_read_as_the_oracle_wrote_it(size: u64, properties in properties()) {
        let bytes = encode(&header_frame(size, properties.clone()));
        let header = Header::parse(payload(&bytes)).unwrap();
        prop_assert_eq!((header.body_size, Header::body_size(payload(&bytes))), (size, Ok(size)));
        for (ours, theirs) in [
            (Property::ContentType, properties.content_type()),
            (Property::Expiration, properties.expiration()),
            (Property::MessageId, properties.message_id()),
            (Property::UserId, properties.user_id()),
            (Property::ContentEncoding, properties.content_encoding()),
        ] {
            prop_assert_eq!(header.get(ours), theirs.as_ref().map(|it| it.as_str().as_bytes()));
        }
        for (name, theirs) in [
            ("correlation_id", properties.correlation_id()),
            ("reply_to", properties.reply_to()),
            ("type", properties.kind()),
            ("app_id", properties.app_id()),
            ("cluster_id", properties.cluster_id()),
        ] {
            let ours = header.properties().find(|&(it, _)| it == name).map(|(_, value)| value.bytes);
            prop_assert_eq!(ours, theirs.as_ref().map(|it| it.as_str().as_bytes()));
        }
        prop_assert!(tables_agree(header.headers(), &properties.headers().clone().unwrap_or_default()));
        prop_assert_eq!(header.encode(), payload(&bytes));
    }

    #[test]
    fn the_oracle_finds_an_added_header_and_no_other_change(properties in properties(), count: u16) {
        let bytes = encode(&header_frame(1, properties.clone()));
        let header = Header::parse(payload(&bytes)).unwrap();
        let mut headers = header.headers().without(&["x-count"]).unwrap();
        headers.push_count("x-count", count.into());
        let mut written = Buffer::default();
        frame::write(&mut written, Kind::Header, 1, &header.encode_with(headers.as_table()));

        let mut expected = properties.headers().clone().unwrap_or_default();
        expected.insert("x-count".into(), AMQPValue::LongInt(count.into()));
        prop_assert_eq!(parse_frame(&*written).unwrap().1, header_frame(1, properties.with_headers(expected)));
    }

    #[test]
    fn methods_have_the_oracles_bytes(
        channel in 1..=u16::MAX,
        [one, two, three] in [name(), name(), name()],
        arguments in table(),
        (tag, count, size) in any::<(u64, u16, u32)>(),
        [p, q, r, s, t] in any::<[bool; 5]>(),
    ) {
        use basic::AMQPMethod as B;
        let [a, b, c] = [&one, &two, &three].map(|name| name.as_str().as_bytes());
        let carrier = encode(&header_frame(0, BasicProperties::default().with_headers(arguments.clone())));
        let table = Header::parse(payload(&carrier)).unwrap().headers();
        let same = |ours, theirs| assert_same(channel, ours, AMQPClass::Basic(theirs));

        same(
            Method::Deliver { consumer: a, tag, redelivered: p, exchange: b, routing_key: c },
            B::Deliver(basic::Deliver {
                consumer_tag: one.clone(), delivery_tag: tag, redelivered: p,
                exchange: two.clone(), routing_key: three.clone(),
            }),
        );
        same(
            Method::GetOk { tag, redelivered: p, exchange: b, routing_key: c, messages: size },
            B::GetOk(basic::GetOk {
                delivery_tag: tag, redelivered: p, message_count: size,
                exchange: two.clone(), routing_key: three.clone(),
            }),
        );
        let flags = bit(p, flag::consume::NO_ACK) | bit(q, flag::consume::EXCLUSIVE) | bit(r, flag::consume::NO_WAIT);
        same(
            Method::Consume { ticket: 0, queue: a, consumer: b, flags, arguments: table },
            B::Consume(basic::Consume {
                queue: one.clone(), consumer_tag: two.clone(), arguments: arguments.clone(),
                no_local: false, no_ack: p, exclusive: q, nowait: r,
            }),
        );
        same(
            Method::Publish { ticket: 0, exchange: a, routing_key: b, flags: bit(p, flag::publish::MANDATORY) },
            B::Publish(basic::Publish { exchange: one.clone(), routing_key: two.clone(), mandatory: p, immediate: false }),
        );
        same(Method::Ack { tag, multiple: p }, B::Ack(basic::Ack { delivery_tag: tag, multiple: p }));
        same(Method::Reject { tag, requeue: p }, B::Reject(basic::Reject { delivery_tag: tag, requeue: p }));
        same(
            Method::Nack { tag, flags: bit(p, flag::nack::MULTIPLE) | bit(q, flag::nack::REQUEUE) },
            B::Nack(basic::Nack { delivery_tag: tag, multiple: p, requeue: q }),
        );
        same(Method::Qos { size: 0, count, global: p }, B::Qos(basic::Qos { prefetch_count: count, global: p }));
        same(
            Method::Cancel { consumer: a, no_wait: p },
            B::Cancel(basic::Cancel { consumer_tag: one.clone(), nowait: p }),
        );
        use flag::declare::*;
        let flags = bit(p, PASSIVE) | bit(q, DURABLE) | bit(r, EXCLUSIVE) | bit(s, AUTO_DELETE) | bit(t, NO_WAIT);
        assert_same(
            channel,
            Method::Declare { ticket: 0, queue: a, flags, arguments: table },
            AMQPClass::Queue(queue::AMQPMethod::Declare(queue::Declare {
                queue: one.clone(), arguments, passive: p, durable: q, exclusive: r, auto_delete: s, nowait: t,
            })),
        );
        assert_same(
            0,
            Method::TuneOk { channel_max: channel, frame_max: size, heartbeat: count },
            AMQPClass::Connection(connection::AMQPMethod::TuneOk(connection::TuneOk {
                channel_max: channel, frame_max: size, heartbeat: count,
            })),
        );
    }

    #[test]
    fn frames_are_found_however_the_stream_is_cut(bodies in vec(vec(any::<u8>(), 0..40), 0..8), cut in 1..60usize) {
        let stream: Vec<u8> = bodies.iter().flat_map(|body| encode(&AMQPFrame::Body(7, body.clone()))).collect();
        let (mut scanner, mut found) = (Scanner::default(), Vec::new());
        for piece in stream.chunks(cut) {
            scanner.scan(piece, 40, |frame| {
                found.push(frame.payload.to_vec());
                Ok(())
            }).unwrap();
        }
        prop_assert_eq!(found, bodies);
    }

    #[test]
    fn large_frames_are_shared_and_pass_unchanged_however_they_are_read_and_written(
        sizes in vec(prop_oneof![0..40usize, frame::LARGE - 1..frame::LARGE + 2], 0..6),
        cuts in vec((prop_oneof![1..9usize, 1000..1100usize, 30_000..80_000usize], any::<bool>()), 1..8),
    ) {
        let body = |size: usize| (0..size).map(|index| (index % 251) as u8).collect();
        let stream: Vec<u8> = sizes.iter().flat_map(|&size| encode(&AMQPFrame::Body(7, body(size)))).collect();
        let (mut scanner, mut output, mut shared) = (Scanner::default(), Output::default(), 0);
        let (mut input, mut written, mut cuts) = (&stream[..], Vec::<u8>::new(), cuts.iter().chain(&[(9000, true)]).cycle());
        while !input.is_empty() || !output.is_empty() {
            let &(cut, is_direct) = cuts.next().unwrap();
            let piece = match scanner.next_read() {
                NextRead::Into(frame) if is_direct => {
                    let room = frame.capacity() - frame.len();
                    frame.extend(input.split_off(..cut.min(room).min(input.len())).unwrap());
                    &[]
                }
                _ => input.split_off(..cut.min(input.len())).unwrap(),
            };
            scanner.scan(piece, frame::DEFAULT_MAX, |frame| {
                shared += usize::from(frame.shared.is_some());
                output.push_frame(frame);
                Ok(())
            }).unwrap();
            let count = output.len().min(cut / 2);
            written.extend(output.slices().flatten().take(count));
            output.consume(count);
        }
        prop_assert!(written == stream);
        prop_assert_eq!(shared, sizes.iter().filter(|&&size| size >= frame::LARGE).count());
    }

    #[test]
    fn a_damaged_header_is_refused_or_kept_to_its_size(
        properties in properties(),
        damage in vec(any::<(prop::sample::Index, u8)>(), 1..4),
    ) {
        let mut bytes = payload(&encode(&header_frame(0, properties))).to_vec();
        for (place, byte) in damage {
            *place.get_mut(&mut bytes) = byte;
        }
        if let Ok(header) = Header::parse(&bytes) {
            prop_assert_eq!(header.encode().len(), bytes.len());
            prop_assert_eq!(header.headers().check_depth(), Ok(()));
            if let Ok(copy) = header.headers().without(&[]) {
                prop_assert_eq!(copy.as_table(), header.headers());
            }
        }
    }
}

#[test]
fn a_bad_frame_is_refused_as_soon_as_it_shows() {
    let parse = |bytes: &[u8]| Frame::parse(bytes, 4096).map(|_| ());
    assert_eq!(parse(b"GET / H"), Err(Malformed::FrameType(b'G')));
    assert_eq!(parse(&[3, 0, 1, 0, 0, 16, 1]), Err(Malformed::FrameSize { size: 4097, limit: 4096 }));
    assert_eq!(parse(&[8, 0, 0, 0, 0, 0, 0, 0]), Err(Malformed::FrameEnd));
}

#[test]
fn nesting_is_refused_past_its_limit_without_being_followed() {
    let nested = |depth: usize| {
        let level = |rest: usize| [&b"\0F"[..], &(rest as u32 * 6).to_be_bytes()].concat();
        (0..depth - 1).rev().flat_map(level).collect::<Vec<u8>>()
    };
    assert_eq!(Table(&nested(128)).check_depth(), Ok(()));
    assert_eq!(Table(&nested(129)).check_depth(), Err(Malformed::TooDeep));
    assert_eq!(Table(&nested(200_000)).check_depth(), Err(Malformed::TooDeep));
}
