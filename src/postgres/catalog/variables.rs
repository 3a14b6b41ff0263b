//! Finds the functions whose variables' types depend on the search path. PL/pgSQL looks those types up at a function's
//! first call on a connection, and no statement makes it look again.

use std::collections::{HashMap, HashSet};

use super::LastingInputs;
use super::graph::{Graph, Node};
use crate::postgres::sql::{Behaviour, CacheInputs, Name, Via, declared_types};

/// The kinds of schema that `read.sql` tells apart, by their numbers. Any other has 0.
const PUBLIC: u32 = 1;
const NAMED_AS_ROLE: u32 = 2;
const TEMPORARY: u32 = 3;

#[derive(Default)]
pub struct Variables {
    /// A table is a type too.
    types: HashMap<Name, Schemas>,
    has_ambiguous_type: bool,
    /// The functions that declare a variable of a type whose name is in several schemas.
    functions: Vec<Function>,
    /// Those that have a `SET search_path` clause.
    with_own_path: HashSet<u32>,
}

/// The schemas that have a type of one name.
#[derive(Clone, Copy, Default)]
struct Schemas {
    has_public: bool,
    others: u32,
    /// `$user` in a search path may stand for one.
    has_roles: bool,
}

struct Function {
    id: u32,
    name: Name,
    schema: u32,
    inputs: LastingInputs,
}

impl Schemas {
    /// What decides among them, if there are several.
    fn inputs(self) -> Option<LastingInputs> {
        let session = CacheInputs::SEARCH_PATH.with(if self.has_roles { CacheInputs::ROLE } else { CacheInputs::NONE });
        // `public.users` and `auth.users` are no tenants' schemas, between which transactions would switch.
        let transaction = if self.others > 1 { session } else { CacheInputs::NONE };
        (self.others + u32::from(self.has_public) > 1).then_some(LastingInputs { session, transaction })
    }
}

impl Variables {
    /// All types come before the first function.
    pub fn add_type(&mut self, name: Name, kind_of_schema: u32) {
        let schemas = self.types.entry(name).or_default();
        schemas.has_public |= kind_of_schema == PUBLIC;
        schemas.has_roles |= kind_of_schema == NAMED_AS_ROLE;
        schemas.others += u32::from(!matches!(kind_of_schema, PUBLIC | TEMPORARY));
        self.has_ambiguous_type |= schemas.inputs().is_some();
    }

    /// For a function in PL/pgSQL.
    pub fn add_function(&mut self, id: u32, name: Name, schema: u32, body: &[u8]) {
        let types = if self.has_ambiguous_type { declared_types(body) } else { Vec::new() };
        let inputs = types.iter().filter_map(|name| self.types.get(name)?.inputs()).reduce(LastingInputs::with);
        self.functions.extend(inputs.map(|inputs| Function { id, name, schema, inputs }));
    }

    pub fn add_own_path(&mut self, function: u32) {
        self.with_own_path.extend(self.has_ambiguous_type.then_some(function));
    }

    pub fn len(&self) -> usize {
        self.functions.len().max(self.with_own_path.len())
    }

    /// Tells `graph` of the functions, and gives the settings on which their types depend.
    pub fn finish(self, graph: &mut Graph) -> LastingInputs {
        // If each tenant's schema has a copy of a function, each copy runs only under that tenant's path.
        let mut only_schemas = HashMap::new();
        for Function { name, schema, .. } in &self.functions {
            only_schemas.entry(name).or_insert(Some(schema)).take_if(|known| *known != schema);
        }
        let is_shared = |it: &&Function| only_schemas[&it.name].is_some() && !self.with_own_path.contains(&it.id);
        self.functions.iter().filter(is_shared).fold(LastingInputs::default(), |inputs, function| {
            graph.does(Node::Function(function.id), &Behaviour::filling_lasting_cache(), Via::Same);
            inputs.with(function.inputs)
        })
    }
}
