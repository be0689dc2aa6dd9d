//! Keeping the flags' credentials out of the results when a server echoes them, as paging links do.

use std::borrow::Cow;

use doggedly_core::Redactor;
use http::HeaderMap;
use http::header::COOKIE;

use crate::client::Variables;
use crate::input::Flags;

/// A shorter value may well turn up in data by chance.
const SHORTEST: usize = 8;

/// Masks credentials in bodies. A body is data, so a region, a model or a base URL is left alone.
pub struct Echoes {
    redactor: Redactor,
}

impl Echoes {
    /// Picks the credentials among the variables that `flags` read and the `headers` that they give.
    pub fn new(flags: &Flags, headers: &HeaderMap, variables: &Variables) -> Self {
        let mut secrets = Vec::new();
        for (name, value) in variables.iter() {
            if is_credential(name, value) || stands_for_credential(name, flags) {
                secrets.push(value);
            }
        }
        for (name, value) in headers {
            let value = str::from_utf8(value.as_bytes()).unwrap_or_default();
            let pairs = if name == COOKIE {
                value.split(';').filter_map(|pair| pair.trim().split_once('=')).collect()
            } else {
                // The word before a credential is its scheme, as in `Bearer`.
                vec![(name.as_str(), value.split_once(' ').map_or(value, |(_, rest)| rest))]
            };
            let credentials = pairs.into_iter().filter(|(name, value)| is_credential(name, value));
            secrets.extend(credentials.map(|(_, value)| value));
        }
        secrets.retain(|secret| secret.trim().len() >= SHORTEST);
        Self { redactor: Redactor::new().with_secrets(secrets) }
    }

    /// The text with its credentials masked, if it has any.
    pub(super) fn mask(&self, text: &str) -> Option<String> {
        match self.redactor.may_hold_known(text.as_bytes()).then(|| self.redactor.known(text))? {
            Cow::Borrowed(_) => None,
            Cow::Owned(masked) => Some(masked),
        }
    }

    /// The same for a body that is text only in parts.
    pub(super) fn mask_bytes(&self, body: &[u8]) -> Option<Vec<u8>> {
        let chunks = self.redactor.may_hold_known(body).then(|| body.utf8_chunks())?;
        let mut masked = Vec::with_capacity(body.len());
        for chunk in chunks {
            masked.extend(self.mask(chunk.valid()).as_deref().unwrap_or(chunk.valid()).bytes());
            masked.extend(chunk.invalid());
        }
        Some(masked)
    }
}

/// Whether a query parameter of this name and value would be hidden.
fn is_credential(name: &str, value: &str) -> bool {
    matches!(Redactor::new().url(&format!("?{name}={value}")), Cow::Owned(_))
}

/// Whether the flags put a variable where a credential goes, as in `?token=${T}`.
fn stands_for_credential(name: &str, flags: &Flags) -> bool {
    let written = format!("${{{name}}}");
    let mut texts = flags.url.iter().chain(&flags.body).chain(&flags.headers);
    texts.any(|text| {
        Redactor::new().text(text).matches(&written).count() < text.matches(&written).count()
    })
}
