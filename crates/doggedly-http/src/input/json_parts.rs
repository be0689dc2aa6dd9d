//! Going through the members or items of valid JSON as text. Parsed, it can take thirty times the
//! memory.

use std::iter;

use super::json_scan::value_length;

/// The items of a list, as they are written. Any other value has none.
pub(crate) fn items(json: &str) -> impl Iterator<Item = &str> {
    values_within(json, '[')
}

/// The names, with their quotes, and the values of an object. Any other value has none.
pub(crate) fn members(json: &str) -> impl Iterator<Item = (&str, &str)> {
    let mut values = values_within(json, '{');
    iter::from_fn(move || values.next().zip(values.next()))
}

fn values_within(json: &str, bracket: char) -> impl Iterator<Item = &str> {
    let mut rest = json.trim_ascii_start().strip_prefix(bracket).unwrap_or_default();
    iter::from_fn(move || {
        rest = rest.trim_ascii_start();
        rest = rest.strip_prefix([',', ':']).unwrap_or(rest).trim_ascii_start();
        let value;
        (value, rest) = rest.split_at(value_length(rest));
        (!value.is_empty()).then_some(value)
    })
}
