//! The limit on JSON nesting, and JSON strings.

use std::borrow::Cow;

/// How deep JSON may nest. Deeper values would break the programs that read the results.
pub const MAX_JSON_DEPTH: usize = 120;

/// Whether this valid JSON nests deeper than [`MAX_JSON_DEPTH`].
pub fn nests_too_deeply(json: &str) -> bool {
    let json = json.as_bytes();
    if memchr::memchr2_iter(b'[', b'{', json).nth(MAX_JSON_DEPTH).is_none() {
        return false;
    }
    let (mut bytes, mut depth) = (json.iter(), 0_usize);
    while let Some(byte) = bytes.next() {
        match byte {
            b'[' | b'{' if depth == MAX_JSON_DEPTH => return true,
            b'[' | b'{' => depth += 1,
            b']' | b'}' => depth = depth.saturating_sub(1),
            b'"' => {
                while bytes.find(|byte| matches!(byte, b'"' | b'\\')) == Some(&b'\\') {
                    bytes.next();
                }
            }
            _ => {}
        }
    }
    false
}

/// `text` as a JSON string, with its quotes.
pub(super) fn quoted(text: &str) -> String {
    serde_json::to_string(text).expect("a string is always JSON")
}

/// The content of this valid JSON, if it is a string and holds no half of a surrogate pair.
pub fn unquoted(json: &str) -> Option<Cow<'_, str>> {
    match json.strip_prefix('"')?.strip_suffix('"')? {
        escaped if escaped.contains('\\') => serde_json::from_str(json).ok().map(Cow::Owned),
        plain => Some(plain.into()),
    }
}
