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
    // Without a branch on the bytes, since in real data each would be a guess.
    let mut strings = Strings::default();
    let mut depth = 0_isize;
    json.iter().any(|&byte| {
        let step = isize::from(byte | 0x20 == b'{') - isize::from(byte | 0x20 == b'}');
        depth += step * isize::from(!strings.pass(byte));
        depth > MAX_JSON_DEPTH as isize
    })
}

/// Follows JSON text byte by byte, to know whether it is inside a string.
#[derive(Default)]
pub(super) struct Strings {
    pub inside: bool,
    escaped: bool,
}

impl Strings {
    /// Whether the text is inside a string after this byte.
    pub fn pass(&mut self, byte: u8) -> bool {
        self.inside ^= (byte == b'"') & !self.escaped;
        self.escaped = self.inside & (byte == b'\\') & !self.escaped;
        self.inside
    }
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
