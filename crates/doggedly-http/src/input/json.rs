//! The limit on JSON nesting, and writing JSON strings.

/// How deep JSON may nest. Deeper values would break the programs that read the results.
pub const MAX_JSON_DEPTH: usize = 120;

/// Whether this valid JSON nests deeper than [`MAX_JSON_DEPTH`].
pub fn nests_too_deeply(json: &str) -> bool {
    let opens = |byte: &u8| matches!(byte, b'[' | b'{');
    if memchr::memchr2_iter(b'[', b'{', json.as_bytes()).nth(MAX_JSON_DEPTH).is_none() {
        return false;
    }
    let mut strings = Strings::default();
    let mut depth = 0_usize;
    json.bytes().any(|byte| {
        if !strings.pass(byte) {
            if opens(&byte) {
                depth += 1;
            } else if matches!(byte, b']' | b'}') {
                depth = depth.saturating_sub(1);
            }
        }
        depth > MAX_JSON_DEPTH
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
        self.inside ^= byte == b'"' && !self.escaped;
        self.escaped = self.inside && byte == b'\\' && !self.escaped;
        self.inside
    }
}

/// `text` as a JSON string, with its quotes.
pub(super) fn quoted(text: &str) -> String {
    serde_json::to_string(text).expect("a string is always JSON")
}
