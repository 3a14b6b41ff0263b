//! Finds the functions whose variables' types depend on the search path. PL/pgSQL looks those types up at a function's
//! first call on a connection, and no statement makes it look again.

use std::collections::{HashMap, HashSet};

use super::graph::{Graph, Node};
use crate::postgres::sql::{Behaviour, CacheInputs, Name, Via, declared_types};

#[derive(Default)]
pub struct Variables {
    /// Whether each type's name is in several schemas. A table is a type too.
    types: HashMap<Name, bool>,
    has_ambiguous_type: bool,
    /// The schema that has the functions of each name, unless several do.
    schemas: HashMap<Name, Option<u32>>,
    names: HashMap<u32, Name>,
    /// The functions that declare a variable of an ambiguous type, and those with a `SET search_path` clause.
    declaring: Vec<u32>,
    with_own_path: HashSet<u32>,
    has_schema_of_role: bool,
}

impl Variables {
    /// All types come before the first function.
    pub fn add_type(&mut self, name: Name) {
        self.has_ambiguous_type |= *self.types.entry(name).and_modify(|it| *it = true).or_default();
    }

    /// The `body` is given if it is in PL/pgSQL.
    pub fn add_function(&mut self, id: u32, name: Name, schema: u32, body: Option<&[u8]>) {
        if !self.has_ambiguous_type {
            return;
        }
        self.names.insert(id, name);
        self.schemas.entry(name).or_insert(Some(schema)).take_if(|known| *known != schema);
        if body.into_iter().flat_map(declared_types).any(|name| self.types.get(&name) == Some(&true)) {
            self.declaring.push(id);
        }
    }

    pub fn add_own_path(&mut self, function: u32) {
        self.with_own_path.extend(self.has_ambiguous_type.then_some(function));
    }

    /// A schema has the name of a role, so `$user` makes the search path depend on the role.
    pub fn add_schema_of_role(&mut self) {
        self.has_schema_of_role = true;
    }

    pub fn len(&self) -> usize {
        self.names.len()
    }

    /// Tells `graph` of the functions, and gives the settings on which their types depend.
    pub fn finish(self, graph: &mut Graph) -> CacheInputs {
        // If each tenant's schema has a copy of a function, each copy runs only under that tenant's path.
        let is_copied = |id: &u32| self.names.get(id).and_then(|name| self.schemas.get(name)) == Some(&None);
        let shared =
            Vec::from_iter(self.declaring.iter().filter(|id| !is_copied(id) && !self.with_own_path.contains(id)));
        if shared.is_empty() {
            return CacheInputs::NONE;
        }
        for id in shared {
            graph.does(Node::Function(*id), &Behaviour::filling_lasting_cache(), Via::Same);
        }
        for id in self.with_own_path.iter().filter(|id| is_copied(id)) {
            graph.does(Node::Function(*id), &Behaviour::changing(CacheInputs::SEARCH_PATH), Via::Same);
        }
        CacheInputs::SEARCH_PATH.with(if self.has_schema_of_role { CacheInputs::ROLE } else { CacheInputs::NONE })
    }
}
