//! Finds the functions whose variables' types depend on the search path. PL/pgSQL looks those types up at a function's
//! first call on a connection, and no statement makes it look again.

use std::collections::{HashMap, HashSet};

use memchr::memmem;

use super::LastingInputs;
use super::graph::{Graph, Node};
use crate::postgres::sql::{Behaviour, CacheInputs, Name, Via, declared_types};

/// The kinds of schema that `read.sql` tells apart, by their numbers. Any other has 0.
const PUBLIC: u32 = 1;
const NAMED_AS_ROLE: u32 = 2;
const TEMPORARY: u32 = 3;
/// Supabase's own, whose tables have common names such as `users`. No transaction switches to one.
const PLATFORM: u32 = 4;

#[derive(Default)]
pub struct Variables {
    /// A table is a type too.
    types: HashMap<Name, Schemas>,
    /// Each type's name and schema.
    places: HashSet<(Name, u32)>,
    public: Option<u32>,
    has_ambiguous_type: bool,
    /// The functions that declare a variable of a type whose name is in several schemas.
    functions: Vec<Function>,
    /// Those that have a `SET search_path` clause, and whether that has `$user` in it.
    own_paths: HashMap<u32, bool>,
}

/// The schemas that have a type of one name.
#[derive(Clone, Copy, Default)]
struct Schemas {
    platform: usize,
    others: usize,
    /// `$user` in a search path may stand for one.
    has_roles: bool,
}

struct Function {
    id: u32,
    name: Name,
    schema: u32,
    inputs: LastingInputs,
    /// Its own schema has each of those types.
    has_own_types: bool,
    /// The most schemas that have one of them.
    candidates: usize,
}

impl Schemas {
    /// What decides among them, if there are several.
    fn inputs(self) -> Option<LastingInputs> {
        let session = CacheInputs::SEARCH_PATH.with(if self.has_roles { CacheInputs::ROLE } else { CacheInputs::NONE });
        let transaction = if self.others > 1 { session } else { CacheInputs::NONE };
        (self.others + self.platform > 1).then_some(LastingInputs { session, transaction })
    }
}

impl Variables {
    /// All types come before the first function.
    pub fn add_type(&mut self, name: Name, schema: u32, kind_of_schema: u32) {
        let schemas = self.types.entry(name).or_default();
        schemas.has_roles |= kind_of_schema == NAMED_AS_ROLE;
        schemas.platform += usize::from(kind_of_schema == PLATFORM);
        schemas.others += usize::from(!matches!(kind_of_schema, PLATFORM | TEMPORARY));
        self.has_ambiguous_type |= schemas.inputs().is_some();
        self.places.insert((name, schema));
        self.public = self.public.or((kind_of_schema == PUBLIC).then_some(schema));
    }

    /// For a function in PL/pgSQL.
    pub fn add_function(&mut self, id: u32, name: Name, schema: u32, body: &[u8]) {
        let types = if self.has_ambiguous_type { declared_types(body) } else { Vec::new() };
        let (mut inputs, mut has_own_types, mut candidates) = (LastingInputs::default(), true, 0);
        for (of_type, schemas) in types.into_iter().filter_map(|name| Some((name, self.types.get(&name)?))) {
            let Some(more) = schemas.inputs() else { continue };
            (inputs, candidates) = (inputs.with(more), candidates.max(schemas.others + schemas.platform));
            has_own_types &= self.places.contains(&(of_type, schema));
        }
        self.functions.extend((candidates > 0).then_some(Function {
            id,
            name,
            schema,
            inputs,
            has_own_types,
            candidates,
        }));
    }

    pub fn add_own_path(&mut self, function: u32, path: &[u8]) {
        self.own_paths.extend(self.has_ambiguous_type.then(|| (function, memmem::find(path, b"$user").is_some())));
    }

    pub fn len(&self) -> usize {
        self.functions.len().max(self.own_paths.len()).max(self.places.len())
    }

    /// Tells `graph` of the functions, and gives the settings on which their types depend.
    pub fn finish(self, graph: &mut Graph) -> LastingInputs {
        let mut copies = HashMap::<Name, HashSet<u32>>::new();
        for function in self.functions.iter().filter(|function| function.has_own_types) {
            copies.entry(function.name).or_default().insert(function.schema);
        }
        // A tenant's own copy of a function runs only under that tenant's path. The one in `public` also serves each
        // tenant that has none.
        let is_own_copy = |function: &Function| {
            let least = if self.public == Some(function.schema) { function.candidates } else { 2 };
            function.has_own_types && copies.get(&function.name).is_some_and(|schemas| schemas.len() >= least)
        };
        let is_shared = |function: &&Function| match self.own_paths.get(&function.id) {
            Some(has_user) => *has_user && function.inputs.session.intersects(CacheInputs::ROLE),
            None => true,
        };
        let shared = self.functions.iter().filter(is_shared).filter(|function| !is_own_copy(function));
        shared.fold(LastingInputs::default(), |inputs, function| {
            graph.does(Node::Function(function.id), &Behaviour::filling_lasting_cache(), Via::Same);
            inputs.with(function.inputs)
        })
    }
}
