//! Asks the catalog whether a read, whose answer was lost, could have changed anything.

use std::collections::{BTreeSet, HashSet};

use crate::postgres::session::state::{SessionState, user_types};
use crate::postgres::sql::References;
use crate::postgres::wire::backend::Row;
use crate::postgres::wire::frames;
use crate::postgres::wire::frontend::Message;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct ReadCheck {
    references: References,
    /// The declared types of the parameters. Binding a value to a domain runs its checks.
    parameter_types: BTreeSet<u32>,
}

impl ReadCheck {
    /// The check for the SQL in these `messages`, unless that names nothing.
    pub fn new(messages: &[u8], state: &SessionState) -> Option<Self> {
        let (mut check, mut parsed) = (Self::default(), HashSet::new());
        for (message, _) in frames(messages).filter_map(|frame| Message::first(frame.raw).ok()?) {
            match message {
                Message::Query { sql } => check.add(sql, &[], state),
                Message::Parse { name, sql, types } => {
                    parsed.insert(name);
                    check.add(sql, types, state);
                }
                Message::Bind { statement, .. } if !parsed.contains(statement) => {
                    if let Some(statement) = state.statements.get(statement) {
                        check.add(statement.sql.as_deref().unwrap_or_default(), statement.parameter_types(), state);
                    }
                }
                _ => {}
            }
        }
        (check != Self::default()).then_some(check)
    }

    fn add(&mut self, sql: &[u8], types: &[u8], state: &SessionState) {
        self.references.add(sql, state.reported.dialect());
        self.parameter_types.extend(user_types(types));
    }

    pub fn sql(&self) -> String {
        let array = |names: &BTreeSet<Vec<u8>>| {
            let name = |name| format!("convert_from(decode('{}', 'hex'), pg_client_encoding())", hex::encode(name));
            format!("ARRAY[{}]::text[]", names.iter().map(name).collect::<Vec<_>>().join(", "))
        };
        let References { names, functions, fields, operators } = &self.references;
        let [names, functions, fields, operators] = [names, functions, fields, operators].map(array);
        format!(
            "SET LOCAL search_path = pg_catalog, pg_temp; SET LOCAL jit = off; SET LOCAL statement_timeout = '4s';
             WITH RECURSIVE query (names, functions, fields, operators, types) AS (
                 SELECT {names}::name[], {functions}::name[], {fields}::name[],
                     array_to_string({operators}, ' '), ARRAY{:?}::oid[]
             ), {}",
            Vec::from_iter(&self.parameter_types),
            include_str!("read_check.sql"),
        )
    }

    pub fn is_harmless(rows: &[Row]) -> bool {
        rows == [[Some(b"f".to_vec())]]
    }
}
