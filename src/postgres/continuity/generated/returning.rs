//! Which fields of a `RETURNING` list are columns of the table.

use super::column::Column;
use super::tokens::{Token, has_star, items, take, take_name};

enum Item {
    Star,
    Column { name: Vec<u8>, is_cast_to_text: bool },
    Expression,
}

pub struct Returning(Vec<Item>);

/// A returned field that is a column's value.
#[derive(Clone, Copy)]
pub struct Field<'a> {
    pub column: &'a Column,
    pub is_cast_to_text: bool,
}

impl Returning {
    pub fn parse(tokens: &[Token]) -> Option<Self> {
        items(tokens).map(Item::parse).collect::<Option<_>>().map(Self)
    }

    /// One entry for each field of a returned row.
    pub fn fields<'a>(&self, columns: &'a [Column]) -> Vec<Option<Field<'a>>> {
        let mut fields = Vec::new();
        for item in &self.0 {
            match *item {
                Item::Star => {
                    fields.extend(columns.iter().map(|column| Some(Field { column, is_cast_to_text: false })))
                }
                Item::Column { ref name, is_cast_to_text } => {
                    let column = columns.iter().find(|column| column.name == *name);
                    fields.push(column.map(|column| Field { column, is_cast_to_text }));
                }
                Item::Expression => fields.push(None),
            }
        }
        fields
    }
}

impl Item {
    /// `None` if the number of its fields is unknown. A qualifier can only be the table, `new`, or `old`, whose
    /// fields are NULL.
    fn parse(item: &[Token]) -> Option<Self> {
        let mut rest = item;
        let Some(name) = take_name(&mut rest).and_then(|mut parts| parts.pop()) else {
            return if has_star(item) { (item.len() == 1).then_some(Self::Star) } else { Some(Self::Expression) };
        };
        if take(&mut rest, ". *").is_some() {
            return rest.is_empty().then_some(Self::Star);
        }
        let is_cast_to_text = take(&mut rest, ": : text").is_some();
        let is_alias = match rest {
            [] => true,
            [alias] => alias.identifier().is_some() && !alias.is("isnull notnull"),
            [keyword, _] => keyword.is("as"),
            _ => false,
        };
        Some(if is_alias { Self::Column { name: name.to_vec(), is_cast_to_text } } else { Self::Expression })
    }
}
