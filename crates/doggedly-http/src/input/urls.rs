//! Parsing the URLs of an input, most of which share their host with the one before.

use std::cell::RefCell;

use url::Url;

use super::{Invalid, refuse};

/// Remembers the last origin, since its host is most of the work of parsing a URL.
#[derive(Default)]
pub(super) struct UrlParser {
    /// As it was written, and a URL that has it.
    last: RefCell<(String, Option<Url>)>,
}

impl UrlParser {
    pub fn parse(&self, text: &str) -> Result<Url, Invalid> {
        if text.bytes().any(|byte| byte.is_ascii_control()) {
            refuse!("the URL holds a line break or another control character; remove it");
        }
        let invalid = |error| Invalid(format!("not a valid URL ({error}); mend or remove it"));
        let (written, base) = &mut *self.last.borrow_mut();
        // After a second slash, a relative URL would name a host of its own.
        if let Some((base, path)) = base.as_ref().zip(text.strip_prefix(written.as_str()))
            && path.strip_prefix('/').is_some_and(|rest| !rest.starts_with(['/', '\\']))
        {
            return base.join(path).map_err(invalid);
        }
        // The URL standard would take `http:/path` and `http:///path` to name a host.
        let Some((_, rest)) = text.split_once("://").filter(|(scheme, rest)| {
            (scheme.eq_ignore_ascii_case("http") || scheme.eq_ignore_ascii_case("https"))
                && !rest.starts_with(['/', '\\'])
        }) else {
            refuse!(
                "not a URL: it must start with http:// or https:// and a host; for rows of data, give --url with a template"
            );
        };
        let url = Url::parse(text).map_err(invalid)?;
        if let Some(end) = rest.find(['/', '\\', '?', '#']) {
            text[..text.len() - rest.len() + end].clone_into(written);
            *base = Some(url.clone());
        }
        Ok(url)
    }
}
