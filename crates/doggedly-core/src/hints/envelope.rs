//! Services that answer 200 whatever happened, and put a code into the body.

use serde_json::Value;

use super::body::Body;
use super::table::{ENVELOPES, Envelope, Place};

/// A refusal is short. Anything longer is a result, and is not parsed.
const LONGEST_REFUSAL: usize = 2048;

impl Envelope {
    /// That of the service at this URL, if it has one.
    #[inline]
    pub(crate) fn at(authority: &str, path: &str) -> Option<&'static Envelope> {
        let host = authority.strip_suffix(":443").unwrap_or(authority);
        ENVELOPES.iter().find(|envelope| match envelope.place {
            Place::Domain(domain) => {
                host.strip_suffix(domain).is_some_and(|rest| rest.is_empty() || rest.ends_with('.'))
            }
            Place::Path(start) => path.starts_with(start),
        })
    }

    /// The body as an error, with no code but the one in the envelope's place for it.
    pub(super) fn open(&self, body: &[u8]) -> Option<Body> {
        if body.len() > LONGEST_REFUSAL {
            return None;
        }
        let text = str::from_utf8(body).ok()?;
        let code = match serde_json::from_str::<Value>(text).ok()?.pointer(self.code)? {
            Value::String(code) => code.clone(),
            other => other.to_string(),
        };
        Some(Body::of_code(&code).with_text(text))
    }
}
