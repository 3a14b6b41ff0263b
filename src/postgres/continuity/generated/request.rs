//! Builds riprap's own requests inside a replayed transaction.
//!
//! Statements and portals are named, because the unnamed ones are the client's.

use super::edits::sql;
use crate::net::Buffer;
use crate::postgres::wire::Reader;
use crate::postgres::wire::frontend::{self, NO_PARAMETERS, NO_TYPES, Object, SYNC};

const NAME: &[u8] = b"riprap_generated";

/// The parameters of a client's statement, and the formats in which it asked for the results.
pub struct Binding {
    types: Vec<u8>,
    /// The tail of a Bind with the same values, which asks for text.
    parameters: Vec<u8>,
    result_formats: Vec<u16>,
}

impl Binding {
    pub fn new(types: &[u8], parameters: Option<&[u8]>) -> Option<Self> {
        let parameters = parameters.unwrap_or(NO_PARAMETERS);
        let mut body = Reader(parameters);
        (0..body.u16()?).try_for_each(|_| body.u16().map(drop))?;
        (0..body.u16()?).try_for_each(|_| body.value().map(drop))?;
        let parameters = sql!(parameters.strip_suffix(body.0)?, [0; 2]);
        let result_formats = (0..body.u16()?).map(|_| body.u16()).collect::<Option<_>>()?;
        Some(Self { types: types.to_vec(), parameters, result_formats })
    }

    pub fn size(&self) -> usize {
        self.types.len() + self.parameters.len()
    }

    pub fn is_binary(&self, position: usize) -> bool {
        match self.result_formats.as_slice() {
            [all] => *all == 1,
            each => each.get(position) == Some(&1),
        }
    }
}

#[derive(Default)]
pub struct Request(Buffer);

impl Request {
    pub fn run(self, sql: impl AsRef<[u8]>) -> Self {
        self.parse(sql.as_ref(), NO_TYPES).execute(NO_PARAMETERS)
    }

    /// Runs `sql` with the client's parameters.
    pub fn run_with(self, sql: &[u8], binding: &Binding) -> Self {
        self.parse(sql, &binding.types).execute(&binding.parameters)
    }

    /// Asks for one row for each of the binary `values`, which holds its text.
    pub fn decode<'a>(self, type_oid: u32, values: impl Iterator<Item = &'a [u8]>) -> Self {
        values.fold(self.parse(b"SELECT $1", &sql!([0, 1], type_oid.to_be_bytes())), |request, value| {
            request.execute(&sql!([0, 1, 0, 1, 0, 1], (value.len() as u32).to_be_bytes(), value, [0; 2]))
        })
    }

    pub fn finish(mut self) -> Vec<u8> {
        frontend::close(&mut self.0, Object::Statement(NAME));
        self.0.push(SYNC);
        self.0.to_vec()
    }

    fn parse(mut self, sql: &[u8], types: &[u8]) -> Self {
        // Even the first statement may find the name taken, by a request that an error cut short.
        frontend::close(&mut self.0, Object::Statement(NAME));
        frontend::parse(&mut self.0, NAME, sql, types);
        self
    }

    fn execute(mut self, parameters: &[u8]) -> Self {
        frontend::bind(&mut self.0, NAME, NAME, parameters, 0);
        frontend::execute(&mut self.0, NAME);
        frontend::close(&mut self.0, Object::Portal(NAME));
        self
    }
}
