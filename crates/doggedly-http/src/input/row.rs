//! One job of the input, in the form in which it is stored, and its cells.

use std::borrow::Cow;
use std::fmt;

use serde::de::{Deserialize, Deserializer, MapAccess, Visitor};
use serde_json::value::RawValue;

use super::json::{mistake, unquoted};
use super::{Invalid, pointer, refuse};

/// The first byte of a job that a row has led to. A line of its own follows, and then the row.
const PAGE: u8 = b'n';

/// The first byte of a command's value, which is any bytes and has no cells.
pub(super) const VALUE: u8 = b'v';

/// What a row was read from.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Source {
    /// A URL on a line of its own, stored as it is.
    List,
    /// A line of JSON, stored as it is.
    Json,
    /// A row of a table, stored as a JSON object of strings.
    Table,
}

impl Source {
    /// The first byte of a row's stored form.
    pub fn tag(self, legacy: bool) -> u8 {
        match (self, legacy) {
            (Self::List, _) => b'u',
            (Self::Json, true) => b'j',
            (Self::Table, true) => b't',
            (Self::Json, false) => b'J',
            (Self::Table, false) => b'T',
        }
    }
}

/// One job of the input.
pub struct Row<'a> {
    pub(super) source: Source,
    /// It belongs to a batch of format 1, and must make the request that it made then: quoted cells
    /// were trimmed, a table's `body` meant POST, and `{a.b}` needed no column `a`.
    pub(super) legacy: bool,
    text: &'a str,
    /// How the job's request differs from the row's own, if `--next` led to it.
    pub(crate) page: Option<&'a str>,
    pub(crate) cells: Vec<(Cow<'a, str>, &'a RawValue)>,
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
        let (page, stored) = match stored {
            [PAGE, rest @ ..] if let Some(end) = memchr::memchr(b'\n', rest) => {
                (str::from_utf8(&rest[..end]).ok(), &rest[end + 1..])
            }
            _ => (None, stored),
        };
        let (source, text) =
            match str::from_utf8(stored).ok().and_then(|all| all.split_at_checked(1)) {
                Some(("u", text)) => (Source::List, text),
                Some(("j" | "J", text)) => (Source::Json, text),
                Some(("t" | "T", text)) => (Source::Table, text),
                _ => refuse!("this job was not stored by `doggedly batch`"),
            };
        let cells = match source {
            Source::List => Vec::new(),
            Source::Json | Source::Table => match serde_json::from_str::<Members>(text) {
                Ok(cells) => cells.0,
                Err(error) if error.is_data() => {
                    refuse!("not a JSON object; put one object on each line")
                }
                Err(error) => refuse!("{}", mistake(text, &error)),
            },
        };
        Ok(Self { source, legacy: stored[0] != source.tag(false), text, page, cells })
    }

    /// The value in this stored form, if [`Reader::values`](super::Reader::values) gave it.
    pub fn value(stored: &[u8]) -> Option<&[u8]> {
        stored.strip_prefix(&[VALUE])
    }

    /// The text that a placeholder such as `name` or `user.id` stands for.
    pub fn text(&self, placeholder: &str) -> Result<Cow<'a, str>, Invalid> {
        self.get(placeholder)?.text()
    }

    /// The stored form of a job that this row has led to. `page` is one line.
    pub(crate) fn with_page(&self, page: &str) -> Vec<u8> {
        let row = [b'\n', self.source.tag(self.legacy)];
        [&[PAGE][..], page.as_bytes(), &row[..], self.text.as_bytes()].concat()
    }

    /// The row as a JSON object on one line, unless it was a bare URL.
    pub fn json(&self) -> Option<&'a str> {
        (self.source != Source::List).then_some(self.text)
    }

    /// Whether it is from a table, whose columns describe a request only where that is beyond doubt.
    pub(super) fn may_be_data(&self) -> bool {
        self.source == Source::Table && !self.legacy
    }

    /// The names of its columns.
    pub fn names(&self) -> impl Iterator<Item = &str> {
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

    /// Whether braces around this are text, as they were when the row's batch began.
    pub(super) fn keeps_braces(&self, placeholder: &str) -> bool {
        self.legacy && placeholder.contains(['.', '[']) && self.get(placeholder).is_err()
    }

    /// The cell in this column, unless it is missing, empty or null.
    pub(super) fn filled(&self, column: &str) -> Result<Option<Cell<'a>>, Invalid> {
        Ok(self.find(column)?.filter(|cell| match cell {
            Cell::Text(text) => !text.trim().is_empty(),
            Cell::Json(json) => *json != "null",
        }))
    }

    /// What a placeholder stands for: a column, or the whole `row`, or a path into either's JSON.
    pub(super) fn get(&self, placeholder: &str) -> Result<Cell<'a>, Invalid> {
        let (column, path) = split_path(placeholder);
        let cell = match (self.find(placeholder)?, self.json()) {
            (Some(cell), _) => return Ok(cell),
            (None, Some(json)) if column == WHOLE_ROW => Some(Cell::Json(json)),
            (None, _) => self.find(column)?,
        };
        let path = path.replace(['.', '['], "/").replace(']', "");
        let found = match cell {
            // Nothing says that a table's first row was its header.
            None if self.source == Source::Table => return Err(no_such_column(placeholder, None)),
            None => return Err(no_such_column(placeholder, Some(self.names().collect()))),
            Some(Cell::Json(json)) => pointer::find(json, &path).map(Cell::Json),
            Some(cell) => Some(&*cell.text()?)
                .filter(|text| super::is_json(text))
                .and_then(|json| pointer::find(json, &path))
                .map(|json| {
                    Cell::Json(json).text().map(|text| Cell::Text(text.into_owned().into()))
                })
                .transpose()?,
        };
        found.ok_or_else(|| {
            Invalid(format!("there is nothing at `{placeholder}`; add it, or remove the row"))
        })
    }
}

/// `user` and `.id`, of `user.id`.
fn split_path(placeholder: &str) -> (&str, &str) {
    placeholder.split_at(placeholder.find(['.', '[']).unwrap_or(placeholder.len()))
}

/// Whether this placeholder takes its value from the column of this name.
pub(crate) fn leads_to(name: &str, placeholder: &str) -> bool {
    same_name(name, placeholder) || same_name(name, split_path(placeholder).0)
}

/// The placeholder for the whole row.
pub(crate) const WHOLE_ROW: &str = "row";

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
pub(crate) fn same_name(left: &str, right: &str) -> bool {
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

/// `names` are the other columns, or none if they may be a row of data, which may hold a secret.
pub(super) fn no_such_column(column: &str, names: Option<Vec<&str>>) -> Invalid {
    let is_name =
        |name: &&str| !name.is_empty() && name.len() <= 32 && !name.contains(['=', '@', '/']);
    let names: Vec<_> = names.into_iter().flatten().filter(is_name).take(20).collect();
    let only =
        if names.is_empty() { String::new() } else { format!(", only: {}", names.join(", ")) };
    Invalid(match column {
        "url" => format!(
            "there is no column `url`{only}; call one so, or say where the URL is, as in --url '{{link}}'"
        ),
        _ => format!(
            "there is no column `{column}`{only}; check its spelling, or add a header line that names it (braces that are to stay need spaces: `{{ {column} }}`)"
        ),
    })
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
