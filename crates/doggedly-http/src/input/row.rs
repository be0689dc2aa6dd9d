//! One job of the input, in the form in which it is stored, and its cells.

use std::borrow::Cow;
use std::fmt;

use doggedly_core::Redactor;
use serde::de::{Deserialize, Deserializer, MapAccess, Visitor};
use serde_json::value::RawValue;

use super::json::{quoted, unquoted};
use super::{Invalid, refuse};

/// What a row was read from; also the first byte of its stored form.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u8)]
pub(super) enum Source {
    /// A URL on a line of its own, stored as it is.
    List = b'u',
    /// A line of JSON, stored as it is.
    Json = b'j',
    /// A row of a table, stored as a JSON object of strings.
    Table = b't',
}

/// One job of the input.
pub struct Row<'a> {
    pub(super) source: Source,
    text: &'a str,
    cells: Vec<(Cow<'a, str>, &'a RawValue)>,
}

/// The value of one column.
#[derive(Clone)]
pub(super) enum Cell<'a> {
    /// From a table or a list, which have no types.
    Text(Cow<'a, str>),
    /// Valid JSON.
    Json(&'a str),
}

impl<'a> Row<'a> {
    /// Reads the stored form that a [`Reader`](super::Reader) gave.
    pub fn parse(stored: &'a [u8]) -> Result<Self, Invalid> {
        let (source, text) =
            match str::from_utf8(stored).ok().and_then(|all| all.split_at_checked(1)) {
                Some(("u", text)) => (Source::List, text),
                Some(("j", text)) => (Source::Json, text),
                Some(("t", text)) => (Source::Table, text),
                _ => refuse!("this job was not stored by `doggedly batch`"),
            };
        let cells = match source {
            Source::List => Vec::new(),
            Source::Json | Source::Table => match serde_json::from_str::<Members>(text) {
                Ok(cells) => cells.0,
                Err(error) if error.is_data() => {
                    refuse!("not a JSON object; put one object on each line")
                }
                Err(error) => refuse!(
                    "not valid JSON at column {}; put one whole object on each line",
                    error.column()
                ),
            },
        };
        Ok(Self { source, text, cells })
    }

    /// The row as a JSON object on one line, unless it was a bare URL.
    pub fn json(&self) -> Option<&'a str> {
        (self.source != Source::List).then_some(self.text)
    }

    /// The row as a JSON object, with its hidden columns masked and its URLs redacted.
    pub(super) fn redacted(
        &self,
        is_hidden: impl Fn(&str) -> bool,
        urls: Option<&Redactor>,
    ) -> String {
        let members = self.cells.iter().map(|(name, value)| {
            let shown = match (Cell::Json(value.get()).text(), urls) {
                (Ok(text), _) if !text.is_empty() && is_hidden(name) => quoted(Redactor::MASK),
                (Ok(text), Some(urls)) if value.get().starts_with('"') && text.contains("://") => {
                    quoted(&urls.url(&text))
                }
                _ => value.get().to_owned(),
            };
            format!("{}:{shown}", quoted(name))
        });
        format!("{{{}}}", members.collect::<Vec<_>>().join(","))
    }

    pub(super) fn names(&self) -> impl Iterator<Item = &str> {
        let list = (self.source == Source::List).then_some("url");
        self.cells.iter().map(|(name, _)| &**name).chain(list)
    }

    /// The cell in this column, if there is such a column.
    pub(super) fn find(&self, column: &str) -> Result<Option<Cell<'a>>, Invalid> {
        if self.source == Source::List {
            return Ok(same_name("url", column).then_some(Cell::Text(self.text.into())));
        }
        let Some(index) = position(self.cells.iter().map(|(name, _)| &**name), column)? else {
            return Ok(None);
        };
        let cell = Cell::Json(self.cells[index].1.get());
        Ok(Some(match self.source {
            Source::Table => Cell::Text(cell.text()?),
            _ => cell,
        }))
    }

    /// The cell in this column, unless it is missing, empty or null.
    pub(super) fn filled(&self, column: &str) -> Result<Option<Cell<'a>>, Invalid> {
        Ok(self.find(column)?.filter(|cell| match cell {
            Cell::Text(text) => !text.is_empty(),
            Cell::Json(json) => *json != "null",
        }))
    }

    /// The cell in a column that must exist. `row` is the whole row, if no column has that name.
    pub(super) fn get(&self, column: &str) -> Result<Cell<'a>, Invalid> {
        match (self.find(column)?, self.json()) {
            (Some(cell), _) => Ok(cell),
            (None, Some(json)) if column == WHOLE_ROW => Ok(Cell::Json(json)),
            (None, _) => Err(no_such_column(column, self.names())),
        }
    }
}

/// The placeholder for the whole row.
pub(super) const WHOLE_ROW: &str = "row";

impl<'a> Cell<'a> {
    /// A string's content, nothing for null, and any other value as it was written.
    pub fn text(self) -> Result<Cow<'a, str>, Invalid> {
        match self {
            Self::Text(text) => Ok(text),
            Self::Json("null") => Ok("".into()),
            Self::Json(json) if json.starts_with('"') => match unquoted(json) {
                Some(text) => Ok(text),
                None => refuse!("a string holds half of a \\u surrogate pair; mend or remove it"),
            },
            Self::Json(json) => Ok(json.into()),
        }
    }
}

/// Whether two column names differ only in letter case, spaces and punctuation.
pub(super) fn same_name(left: &str, right: &str) -> bool {
    fn letters(name: &str) -> impl Iterator<Item = char> {
        name.chars().filter(|c| c.is_alphanumeric()).flat_map(char::to_lowercase)
    }
    left == right || letters(left).eq(letters(right))
}

/// Which of `names` is `column`: the one spelled exactly so, or else the one like it.
pub(super) fn position<'n>(
    names: impl Iterator<Item = &'n str> + Clone,
    column: &str,
) -> Result<Option<usize>, Invalid> {
    for matches in [|left: &str, right: &str| left == right, same_name] {
        let mut found = names.clone().enumerate().filter(|(_, name)| matches(name, column));
        match (found.next(), found.next()) {
            (Some((index, _)), None) => return Ok(Some(index)),
            (Some(_), Some(_)) => refuse!("two columns are called `{column}`; rename one"),
            (None, _) => {}
        }
    }
    Ok(None)
}

pub(super) fn no_such_column<'n>(column: &str, names: impl Iterator<Item = &'n str>) -> Invalid {
    // What looks like data, and so might be a secret, is not shown.
    let is_name =
        |name: &&str| !name.is_empty() && name.len() <= 32 && !name.contains(['=', '@', '/']);
    let names: Vec<_> = names.filter(is_name).take(20).collect();
    Invalid(format!(
        "there is no column `{column}`, only: {}; use one of those, or add a header line that names it (braces that a body is to keep need spaces: `{{ {column} }}`)",
        if names.is_empty() { "unnamed ones".into() } else { names.join(", ") }
    ))
}

#[derive(serde::Deserialize)]
struct Text<'a>(#[serde(borrow)] Cow<'a, str>);

/// An object's members in order, duplicates included, with their values as they were written.
pub struct Members<'a>(pub Vec<(Cow<'a, str>, &'a RawValue)>);

impl<'de> Deserialize<'de> for Members<'de> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Members(Vec::with_capacity(8)))
    }
}

impl<'de> Visitor<'de> for Members<'de> {
    type Value = Self;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some((Text(name), value)) = map.next_entry()? {
            self.0.push((name, value));
        }
        Ok(self)
    }
}
