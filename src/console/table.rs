//! The rows of an answer, and their encoding as text or in binary.

use bytes::{BufMut, BytesMut};
use pgwire::api::Type;
use pgwire::api::portal::Format;
use pgwire::api::results::{FieldFormat, FieldInfo};
use pgwire::messages::data::DataRow;

pub type Column = (&'static str, Kind);
pub type Row = Vec<Value>;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Text,
    Int,
    BigInt,
    Numeric,
    Float,
}

/// Its column's [`Kind`] decides how a number is sent.
pub enum Value {
    Null,
    Text(String),
    Integer(u64),
    Float(f64),
}

/// A [`Row`] of anything that converts into a [`Value`].
macro_rules! row {
    ($($value:expr),* $(,)?) => { vec![$($crate::console::table::Value::from($value)),*] };
}
pub(super) use row;

/// A column for which the client named no format is sent as text.
pub fn fields(columns: &[Column], formats: &Format) -> Vec<FieldInfo> {
    let field = |(index, (name, kind)): (usize, &Column)| {
        let format = match formats {
            Format::Individual(codes) if index >= codes.len() => FieldFormat::Text,
            formats => formats.format_for(index),
        };
        let (datatype, size) = match kind {
            Kind::Text => (Type::TEXT, -1),
            Kind::Int => (Type::INT4, 4),
            Kind::BigInt => (Type::INT8, 8),
            Kind::Numeric => (Type::NUMERIC, -1),
            Kind::Float => (Type::FLOAT8, 8),
        };
        FieldInfo::new((*name).into(), None, None, datatype, format).with_type_size(size)
    };
    columns.iter().enumerate().map(field).collect()
}

pub fn encode(row: &Row, fields: &[FieldInfo]) -> DataRow {
    debug_assert_eq!(row.len(), fields.len());
    let mut data = BytesMut::new();
    for (value, field) in row.iter().zip(fields) {
        let bytes = value.encode(field.datatype(), field.format() == FieldFormat::Binary);
        data.put_i32(bytes.as_ref().map_or(-1, |bytes| bytes.len() as i32));
        data.put_slice(&bytes.unwrap_or_default());
    }
    DataRow::new(data, fields.len() as i16)
}

impl Value {
    fn encode(&self, datatype: &Type, is_binary: bool) -> Option<Vec<u8>> {
        Some(match *self {
            Self::Null => return None,
            Self::Text(ref text) => text.clone().into(),
            Self::Float(number) if is_binary => number.to_be_bytes().into(),
            Self::Float(number) => number.to_string().into(),
            Self::Integer(number) if *datatype == Type::INT4 => {
                let number = i32::try_from(number).unwrap_or(i32::MAX);
                if is_binary { number.to_be_bytes().into() } else { number.to_string().into() }
            }
            Self::Integer(number) if !is_binary => number.to_string().into(),
            Self::Integer(number) if *datatype == Type::NUMERIC => numeric(number),
            Self::Integer(number) => number.to_be_bytes().into(),
        })
    }
}

/// The number of digits, the weight of the first, the sign and the scale, and then the digits in base 10,000.
fn numeric(number: u64) -> Vec<u8> {
    let rests = std::iter::successors(Some(number), |rest| Some(rest / 10_000)).take_while(|rest| *rest > 0);
    let digits = Vec::from_iter(rests.map(|rest| (rest % 10_000) as u16));
    let header = [digits.len() as u16, digits.len().saturating_sub(1) as u16, 0, 0];
    header.into_iter().chain(digits.into_iter().rev()).flat_map(u16::to_be_bytes).collect()
}

impl<T: Into<Self>> From<Option<T>> for Value {
    fn from(value: Option<T>) -> Self {
        value.map_or(Self::Null, Into::into)
    }
}

impl From<String> for Value {
    fn from(text: String) -> Self {
        Self::Text(text)
    }
}

impl From<&str> for Value {
    fn from(text: &str) -> Self {
        Self::Text(text.into())
    }
}

impl From<f64> for Value {
    fn from(number: f64) -> Self {
        Self::Float(number)
    }
}

/// None of the console's numbers is negative.
macro_rules! integers {
    ($($type:ty),*) => {
        $(impl From<$type> for Value {
            fn from(number: $type) -> Self {
                Self::Integer(u64::try_from(number).unwrap_or_default())
            }
        })*
    };
}
integers!(bool, u16, u32, i32, u64, usize);
