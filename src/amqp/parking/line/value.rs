//! AMQP field values as JSON that gives the same bytes back. A value with no exact JSON form is `{"base64": …}`.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value as Json, json};

use crate::amqp::wire::{MAX_NAME, Table, TableBuf, Value};

/// Each type's letter on the wire and its name. `U` and `L` are other letters for `s` and `l`.
const TYPES: [(u8, &str); 19] = [
    (b'S', "string"),
    (b'x', "bytes"),
    (b't', "boolean"),
    (b'b', "int8"),
    (b'B', "uint8"),
    (b's', "int16"),
    (b'u', "uint16"),
    (b'I', "int32"),
    (b'i', "uint32"),
    (b'l', "int64"),
    (b'f', "float"),
    (b'd', "double"),
    (b'D', "decimal"),
    (b'T', "timestamp"),
    (b'A', "array"),
    (b'F', "table"),
    (b'V', "void"),
    (b'U', "int16-U"),
    (b'L', "int64-L"),
];
/// Each level takes two of JSON, whose readers have limits of their own.
const MAX_DEPTH: usize = 32;
/// `jq` and JavaScript round larger numbers, so these are written as strings.
const MAX_EXACT: u128 = 1 << 53;

pub fn base64(bytes: &[u8]) -> String {
    BASE64_STANDARD.encode(bytes)
}

pub fn from_base64(text: &str) -> Result<Vec<u8>, String> {
    BASE64_STANDARD.decode(text).map_err(|_| "it is not valid base64".into())
}

pub fn write(value: Value<'_>) -> Json {
    write_within(value, MAX_DEPTH)
}

fn write_within(value: Value<'_>, depth: usize) -> Json {
    readable(value, depth).unwrap_or_else(|| json!({"base64": base64(value.bytes)}))
}

fn readable(value: Value<'_>, depth: usize) -> Option<Json> {
    let Value { kind, bytes } = value;
    let typed = |it: Value<'_>| json!({"type": type_name(it.kind), "value": write_within(it, depth - 1)});
    Some(match kind {
        b'S' | b'x' => str::from_utf8(bytes).ok()?.into(),
        b'V' => Json::Null,
        b't' => matches!(bytes, [0 | 1]).then_some(value.is_true())?.into(),
        // As strings, since a JSON reader may round them.
        b'f' => format!("{:?}", Some(f32::from_be_bytes(bytes.try_into().ok()?)).filter(|it| !it.is_nan())?).into(),
        b'd' => format!("{:?}", Some(f64::from_be_bytes(bytes.try_into().ok()?)).filter(|it| !it.is_nan())?).into(),
        b'D' => {
            let (scale, digits) = bytes.split_first()?;
            json!({"scale": scale, "digits": i32::from_be_bytes(digits.try_into().ok()?)})
        }
        b'A' | b'F' if depth == 0 || value.check().is_err() => return None,
        b'A' => value.elements().map(typed).collect(),
        b'F' => Json::from_iter(Table(bytes).entries().flatten().map(|(name, it)| {
            let mut entry = typed(it);
            entry["name"] = write(Value::string(name));
            entry
        })),
        _ => match value.as_integer()? {
            number if number.unsigned_abs() <= MAX_EXACT => (number as i64).into(),
            number => number.to_string().into(),
        },
    })
}

fn type_name(kind: u8) -> Option<&'static str> {
    TYPES.into_iter().find_map(|(letter, name)| (letter == kind).then_some(name))
}

/// The bytes of a value of this `kind`, without any length.
pub fn read(kind: u8, json: &Json) -> Result<Vec<u8>, String> {
    let wrong = || format!("that is no value of type {}", type_name(kind).unwrap_or_default());
    let bytes = match (kind, json) {
        (_, Json::Object(fields)) if fields.len() == 1 && json["base64"].is_string() => {
            from_base64(json["base64"].as_str().unwrap_or_default())?
        }
        (b'A', Json::Array(items)) => {
            let mut bytes = Vec::new();
            for (item, number) in items.iter().zip(1..) {
                let (kind, value) = typed(item, &["type", "value"]).map_err(|why| format!("item {number}: {why}"))?;
                // An item is a table's entry without its name, which here is one byte of length.
                bytes.extend(TableBuf::from_iter([("", Value { kind, bytes: &value })]).as_table().0.iter().skip(1));
            }
            bytes
        }
        (b'F', Json::Array(entries)) => table(entries)?,
        (b'F', _) => {
            return Err(r#"write a list, as in [{"name": "tenant", "type": "string", "value": "acme"}]"#.into());
        }
        _ => scalar(kind, json).ok_or_else(wrong)?,
    };
    Value::size_of(kind).is_none_or(|size| size == bytes.len()).then_some(bytes).ok_or_else(wrong)
}

fn table(entries: &[Json]) -> Result<Vec<u8>, String> {
    let mut table = TableBuf::default();
    for (entry, number) in entries.iter().zip(1..) {
        let name = read(b'S', &entry["name"]).ok().filter(|name| name.len() <= MAX_NAME);
        let name = name.ok_or_else(|| format!("entry {number} needs a `name` of up to {MAX_NAME} bytes"))?;
        let value = typed(entry, &["name", "type", "value"]);
        let (kind, bytes) = value.map_err(|why| format!("`{}`: {why}", name.escape_ascii()))?;
        table.push(name, Value { kind, bytes: &bytes });
    }
    Ok(table.as_table().0.into())
}

fn typed(json: &Json, fields: &[&str]) -> Result<(u8, Vec<u8>), String> {
    if json.as_object().is_none_or(|it| it.len() != fields.len() || !fields.iter().all(|&field| it.contains_key(field)))
    {
        return Err(format!("it needs exactly the fields {}", fields.join(", ")));
    }
    let unknown = || format!("its type is not one of {}", TYPES.map(|(_, name)| name).join(", "));
    let (kind, _) = TYPES.into_iter().find(|&(_, name)| json["type"] == name).ok_or_else(unknown)?;
    Ok((kind, read(kind, &json["value"])?))
}

fn scalar(kind: u8, json: &Json) -> Option<Vec<u8>> {
    let number = || json.as_str().map(Into::into).or_else(|| json.as_number().map(ToString::to_string));
    match kind {
        b'S' | b'x' => json.as_str().map(Into::into),
        b'V' => json.is_null().then(Vec::new),
        b't' => Some(vec![json.as_bool()?.into()]),
        b'f' => Some(number()?.parse::<f32>().ok()?.to_be_bytes().into()),
        b'd' => Some(number()?.parse::<f64>().ok()?.to_be_bytes().into()),
        b'D' => Some([scalar(b'B', json.get("scale")?)?, scalar(b'I', json.get("digits")?)?].concat()),
        _ => {
            let number: i128 = number()?.parse().ok()?;
            let bytes = number.to_be_bytes().rchunks(Value::size_of(kind)?).next()?.to_vec();
            (Value { kind, bytes: &bytes }.as_integer() == Some(number)).then_some(bytes)
        }
    }
}
