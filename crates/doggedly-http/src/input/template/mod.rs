//! Text with `{column}` and `${VARIABLE}` in it, each escaped for the place where it lands.

mod body;
mod place;
mod url;

pub(super) use body::{Body, content_type};
use place::Place;
pub(crate) use place::RESERVED;

use super::{Invalid, Row, refuse};
use crate::client::Variables;

/// What to write where a variable stands.
#[derive(Clone, Copy)]
pub(super) enum Secrets {
    /// Its value, to send.
    Shown,
    /// `${NAME}`, to store or print.
    Named,
}

enum Piece {
    Literal(String),
    Variable { name: String, value: String },
    Column { name: String, place: Place },
}

pub(super) struct Template {
    pieces: Vec<Piece>,
}

impl Template {
    /// A template whose values need no escaping.
    pub fn verbatim(text: &str, variables: &mut Variables) -> Result<Self, Invalid> {
        let mut pieces = Vec::new();
        variables
            .walk(text, |piece, variable| match variable {
                Some(name) => {
                    pieces.push(Piece::Variable { name: name.to_owned(), value: piece.to_owned() })
                }
                None => split_columns(piece, &mut pieces),
            })
            .map_err(Invalid::new)?;
        for three in pieces.windows(3) {
            if let [Piece::Literal(before), Piece::Column { name, .. }, Piece::Literal(after)] =
                three
                && before.ends_with('{')
                && after.starts_with('}')
            {
                refuse!(
                    "{{{{{name}}}}} would send the value in braces; write {{{name}}}, or {{ {{{name}}} }} if that is meant"
                );
            }
        }
        Ok(Self { pieces })
    }

    /// What stands in braces and could be a column's name, but is no placeholder.
    pub fn braced(&self) -> impl Iterator<Item = &str> {
        let literals = self.pieces.iter().filter_map(|piece| match piece {
            Piece::Literal(literal) => Some(literal),
            _ => None,
        });
        let names = literals.flat_map(|literal| {
            literal.match_indices('{').filter_map(|(open, _)| {
                let rest = &literal[open + 1..];
                let (name, after) = rest.split_at(rest.find(['{', '}', '"'])?);
                // Spaces say that braces are meant, except in other tools' `{{ name }}`.
                let doubled = literal[..open].ends_with('{') && after.starts_with("}}");
                (after.starts_with('}') && (doubled || name == name.trim())).then(|| name.trim())
            })
        });
        names.filter(|name| name.contains(char::is_alphanumeric))
    }

    pub fn columns(&self) -> impl Iterator<Item = &str> {
        self.pieces.iter().filter_map(|piece| match piece {
            Piece::Column { name, .. } => Some(name.as_str()),
            _ => None,
        })
    }

    pub fn has_variables(&self) -> bool {
        self.pieces.iter().any(|piece| matches!(piece, Piece::Variable { .. }))
    }

    /// The text, if it is the same for every row.
    pub fn constant(&self) -> Option<String> {
        self.columns().next().is_none().then(|| self.sample())
    }

    /// The text with `0` in every column.
    fn sample(&self) -> String {
        self.pieces.iter().map(Piece::sample).collect()
    }

    pub fn render(&self, row: &Row, secrets: Secrets) -> Result<String, Invalid> {
        let mut text = String::with_capacity(128);
        for piece in &self.pieces {
            match (piece, secrets) {
                (Piece::Literal(literal), _) => text.push_str(literal),
                (Piece::Variable { value, .. }, Secrets::Shown) => text.push_str(value),
                (Piece::Variable { name, .. }, Secrets::Named) => text.extend(["${", name, "}"]),
                (Piece::Column { name, place }, _) => {
                    place.write(name, row.get(name)?, &mut text)?
                }
            }
        }
        Ok(text)
    }
}

impl Piece {
    fn sample(&self) -> &str {
        match self {
            Self::Literal(text) | Self::Variable { value: text, .. } => text,
            Self::Column { .. } => "0",
        }
    }
}

/// Splits `text` at each `{identifier}`. Any other brace is literal, so JSON needs no escaping.
fn split_columns(text: &str, pieces: &mut Vec<Piece>) {
    let mut literal_start = 0;
    for (open, _) in text.match_indices('{') {
        let rest = &text[open + 1..];
        let length = rest.find(|c: char| !c.is_alphanumeric() && c != '_').unwrap_or(rest.len());
        let (name, after) = rest.split_at(length);
        if after.starts_with('}') && name.starts_with(|c: char| !c.is_ascii_digit()) {
            if open > literal_start {
                pieces.push(Piece::Literal(text[literal_start..open].to_owned()));
            }
            pieces.push(Piece::Column { name: name.to_owned(), place: Place::Verbatim });
            literal_start = open + length + 2;
        }
    }
    if literal_start < text.len() {
        pieces.push(Piece::Literal(text[literal_start..].to_owned()));
    }
}
