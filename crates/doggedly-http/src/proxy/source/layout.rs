//! Text layouts such as `host:port:user:password,expires`.

use std::str::FromStr;

use crate::proxy::fields::{Field, Parts};

/// Fields in their order, each with the punctuation that follows it. `None` is a field to skip.
#[derive(Clone)]
pub(super) struct Layout(Vec<(Option<Field>, String)>);

impl FromStr for Layout {
    type Err = &'static str;

    fn from_str(mut text: &str) -> Result<Self, Self::Err> {
        const ADVICE: &str = "join host, port and any of user, password, scheme, region, expires \
                              and _ (skip) with punctuation, as in \"host:port,expires\"";
        let in_name = |c: char| c.is_alphanumeric() || c == '_';
        let mut fields = Vec::new();
        while !text.is_empty() {
            let (name, rest) = text.split_at(text.find(|c| !in_name(c)).unwrap_or(text.len()));
            let (joint, rest) = rest.split_at(rest.find(in_name).unwrap_or(rest.len()));
            let field = if name == "_" { None } else { Some(Field::named(name).ok_or(ADVICE)?) };
            fields.push((field, joint.to_owned()));
            text = rest;
        }
        let count = |wanted| fields.iter().filter(|(field, _)| *field == Some(wanted)).count();
        let whole = count(Field::Host) == 1 && count(Field::Port) == 1;
        let ends_in_a_field = fields.last().is_some_and(|(_, joint)| joint.is_empty());
        if whole && ends_in_a_field && Field::ALL.into_iter().all(|field| count(field) <= 1) {
            Ok(Self(fields))
        } else {
            Err(ADVICE)
        }
    }
}

impl Layout {
    /// Cuts `text` into its fields.
    ///
    /// A password may hold any punctuation, so what stands before it is cut from the left and what
    /// stands after it from the right.
    pub fn cut(&self, mut text: &str) -> Option<Parts> {
        let is_password = |(field, _): &(Option<Field>, String)| *field == Some(Field::Password);
        let middle = self.0.iter().position(is_password).unwrap_or(self.0.len() - 1);
        let mut parts = Parts::default();
        let mut keep = |index: usize, value: &str| {
            if let Some(field) = self.0[index].0 {
                parts.set(field, value);
            }
        };
        for index in 0..middle {
            let joint = self.0[index].1.as_str();
            let from = if text.starts_with('[') { text.find(']').unwrap_or(0) } else { 0 };
            let end = from + text[from..].find(joint)?;
            keep(index, &text[..end]);
            text = &text[end + joint.len()..];
        }
        for index in (middle + 1..self.0.len()).rev() {
            let joint = self.0[index - 1].1.as_str();
            let until = if text.ends_with(']') {
                text.rfind('[').unwrap_or(text.len())
            } else {
                text.len()
            };
            let start = text[..until].rfind(joint)?;
            keep(index, &text[start + joint.len()..]);
            text = &text[..start];
        }
        keep(middle, text);
        Some(parts)
    }
}
