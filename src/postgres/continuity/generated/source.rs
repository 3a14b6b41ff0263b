//! Where the rows of an `INSERT` come from, and how kept values are added to them.

use std::ops::Range;

use super::column::Column;
use super::edits::{Edits, list, sql};
use super::kept::Kept;
use super::tokens::{Token, has_star, items, take, take_group};

const SET_OPERATIONS: &str = "union intersect except";
const AFTER_SELECT_LIST: &str = "from where group having window order limit offset fetch for returning";

pub enum Source {
    /// `DEFAULT VALUES`: the first keyword, and the end of the second.
    Defaults(Range<usize>, usize),
    Values(Vec<ValuesRow>),
    Query(Query),
}

pub struct ValuesRow {
    width: usize,
    /// The cells that say `DEFAULT`, by position.
    defaults: Vec<(usize, Range<usize>)>,
    /// Its closing parenthesis.
    close: usize,
}

pub struct Query {
    span: Range<usize>,
    select_list: SelectList,
}

/// As much as the text shows.
#[derive(Default)]
struct SelectList {
    width: Option<usize>,
    /// The items that are typed by their columns: the position of each, and where a cast can follow.
    untyped: Vec<(usize, usize)>,
}

impl Source {
    /// The last of the `tokens` is the `RETURNING` that ends the source.
    pub fn parse(tokens: &[Token]) -> Option<Self> {
        let (returning, mut source) = tokens.split_last()?;
        let span = source.first()?.start()..returning.start();
        if let Some([default, values]) = take(&mut source, "default values") {
            return Some(Self::Defaults(default.start()..default.end(), values.end()));
        }
        let is_values = |token: &Token| token.depth() > 0 || token.is("( ) ,");
        if take(&mut source, "values").is_some() && source.iter().all(is_values) {
            return items(source).map(ValuesRow::parse).collect::<Option<_>>().map(Self::Values);
        }
        Some(Self::Query(Query { span, select_list: select_list(tokens).unwrap_or_default() }))
    }

    /// How many columns it fills, if the text shows that.
    pub fn width(&self) -> Option<usize> {
        match self {
            Self::Defaults(..) => Some(0),
            Self::Values(rows) => rows.first().map(|row| row.width),
            Self::Query(query) => query.select_list.width,
        }
    }

    /// How many rows it has, if the text shows that.
    pub fn height(&self) -> Option<usize> {
        match self {
            Self::Defaults(..) => Some(1),
            Self::Values(rows) => Some(rows.len()),
            Self::Query(_) => None,
        }
    }

    /// The `DEFAULT` in this cell, if it has one.
    pub fn default_at(&self, row: usize, position: usize) -> Option<Range<usize>> {
        let Self::Values(rows) = self else { return None };
        rows.get(row)?.defaults.iter().find(|(cell, _)| *cell == position).map(|(_, span)| span.clone())
    }

    /// Adds the `added` columns after those that it fills, which are `filled`. Unless the reply `is_complete`, there
    /// may be rows that the client has not seen, and they get new values.
    pub fn extend(&self, filled: &[&Column], added: &[&Kept], is_complete: bool, edits: &mut Edits) {
        let cells = |row| list(added.iter().map(|kept| kept.value(row).unwrap_or_else(|| sql!("DEFAULT"))));
        match self {
            Self::Defaults(default, end) => {
                edits.replace(default.clone(), Vec::new());
                edits.insert(*end, sql!(" (", cells(0), ")"));
            }
            Self::Values(rows) => {
                rows.iter().enumerate().for_each(|(index, row)| edits.insert(row.close, sql!(", ", cells(index))));
            }
            Self::Query(query) => {
                let values = added.iter().map(|kept| match is_complete {
                    true => kept.value_by_row_number(),
                    false => sql!("COALESCE(", kept.value_by_row_number(), ", ", kept.new_value(), ")"),
                });
                edits.insert(query.span.start, sql!("SELECT source.*, ", list(values), " FROM ("));
                // In a subquery these would become text.
                let untyped = query.select_list.untyped.iter();
                for (column, at) in untyped.filter_map(|(item, at)| Some((filled.get(*item)?, *at))) {
                    edits.insert(at, sql!("::", column.type_name, " "));
                }
                edits.insert(query.span.end, sql!(") AS source "));
            }
        }
    }
}

impl ValuesRow {
    fn parse(mut tokens: &[Token]) -> Option<Self> {
        let (cells, close) = take_group(&mut tokens).filter(|(cells, _)| !items(cells).any(has_star))?;
        let defaults = items(cells).enumerate().filter_map(|(position, cell)| match cell {
            [default] if default.is("default") => Some((position, default.start()..default.end())),
            _ => None,
        });
        Some(Self { width: items(cells).count(), defaults: defaults.collect(), close: close.start() })
    }
}

fn select_list(tokens: &[Token]) -> Option<SelectList> {
    let depth = tokens.iter().find(|token| !token.is("("))?.depth();
    if tokens.iter().any(|token| token.depth() <= depth && token.is(SET_OPERATIONS)) {
        return None;
    }
    let rest = tokens.get(tokens.iter().position(|token| token.depth() == depth && token.is("select"))?..)?;
    let length = rest.windows(2).position(|pair| {
        matches!(pair, [before, token] if token.depth() < depth
            || token.depth() == depth && token.is(AFTER_SELECT_LIST) && !before.is("as distinct within"))
    })?;
    let (mut width, mut untyped, mut next) = (0, Vec::new(), 1);
    for item in items(rest.get(1..=length)?) {
        if has_star(item) {
            return Some(SelectList { width: None, untyped });
        }
        let is_alone = matches!(item, [_]) || matches!(item, [_, keyword, _] if keyword.is("as"));
        if is_alone && item.first()?.is_untyped() {
            untyped.push((width, rest.get(next + 1)?.start()));
        }
        (width, next) = (width + 1, next + item.len() + 1);
    }
    Some(SelectList { width: Some(width), untyped })
}
