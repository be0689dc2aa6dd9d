//! Following a JSON pointer through text.

use super::json_parts::{items, members};
use super::unquoted;

/// The text of the value at `pointer` (RFC 6901) in this valid JSON.
pub(crate) fn find<'a>(json: &'a str, pointer: &str) -> Option<&'a str> {
    pointer.split('/').skip(1).try_fold(json, |parent, token| {
        let token = token.replace("~1", "/").replace("~0", "~");
        let named =
            members(parent).filter(|(name, _)| unquoted(name).is_some_and(|it| it == token));
        let index = token.parse::<usize>().ok().filter(|index| index.to_string() == token);
        named.last().map(|(_, value)| value).or_else(|| items(parent).nth(index?))
    })
}
