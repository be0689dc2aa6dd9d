//! Keeps secrets out of everything that is printed or stored.

mod escapes;
mod known;
mod scan;
mod shapes;

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::fmt;
use std::ops::Range;

use base64::prelude::{BASE64_STANDARD_NO_PAD, Engine as _};
use percent_encoding::percent_decode_str;

use known::Known;
use scan::Syntax;

type Span = Range<usize>;

/// How many layers of escaping are looked through, as in a URL in a URL in JSON.
const LAYERS: usize = 3;

/// Hides secrets: those it was told of, however they are escaped, and whatever looks like one.
///
/// It is cheap to clone, and clean text is handed back without a copy.
///
/// ```
/// # use doggedly_core as doggedly;
/// use doggedly::Redactor;
///
/// let redactor = Redactor::new().with_secrets(["open sesame"]);
/// assert_eq!(
///     redactor.url("https://ali:pw@example.com/cave?token=abc&page=2"),
///     "https://***@example.com/cave?token=***&page=2",
/// );
/// assert_eq!(redactor.text("no cave for open%20sesame"), "no cave for ***");
/// ```
#[derive(Clone, Default)]
pub struct Redactor {
    known: Known,
}

impl Redactor {
    /// What stands in a secret's place.
    pub const MASK: &'static str = "***";

    /// A redactor that knows no values yet, and goes by names and shapes.
    pub const fn new() -> Redactor {
        Redactor { known: Known::NOTHING }
    }

    /// A redactor that also hides these values. It costs nothing for the values already known.
    #[must_use]
    pub fn with_secrets<S: AsRef<str>>(&self, secrets: impl IntoIterator<Item = S>) -> Redactor {
        let secrets = secrets.into_iter().map(|secret| secret.as_ref().trim().to_owned());
        Redactor { known: self.known.with(secrets.collect()) }
    }

    /// A redactor that also hides the secrets in `url`, in case a server echoes them.
    #[must_use]
    pub fn with_url(&self, url: &str) -> Redactor {
        let mut spans = Vec::new();
        scan::find(url.as_bytes(), Syntax::Url, &mut spans);
        let mut secrets = Vec::new();
        for span in spans {
            let Some(raw) = url.get(span.clone()) else {
                continue;
            };
            let decoded = percent_decode_str(raw).decode_utf8_lossy();
            if url[span.end..].starts_with('@') {
                secrets.extend(password_of(&decoded));
            } else {
                secrets.push(decoded.replace('+', " "));
            }
            // As it was sent, too: no search looks under escapes that are inside base64.
            secrets.extend([decoded.into_owned(), raw.to_owned()]);
        }
        self.with_secrets(secrets)
    }

    /// A redactor that also hides what looks generated in the path of `url`, with which every
    /// request begins. There it tells no request from another, so it is likelier a key than an id.
    #[must_use]
    pub fn with_fixed_path(&self, url: &str) -> Redactor {
        let before_query = url.split(['?', '#']).next().unwrap_or(url);
        let address = before_query.split_once("://").map_or(before_query, |(_, rest)| rest);
        let (_, path) = address.split_once('/').unwrap_or_default();
        let words = path.split(|c: char| !c.is_ascii_alphanumeric() && c != '-' && c != '_');
        self.with_secrets(words.filter(|word| shapes::may_be_key(word.as_bytes())))
    }

    /// A redactor that also hides the credentials in these headers, in case a server echoes them.
    #[must_use]
    pub fn with_headers<N: AsRef<str>, V: AsRef<[u8]>>(
        &self,
        headers: impl IntoIterator<Item = (N, V)>,
    ) -> Redactor {
        let mut secrets = Vec::new();
        for (name, value) in headers {
            let (name, value) = (name.as_ref(), String::from_utf8_lossy(value.as_ref()));
            if !shapes::is_secret_name(name.as_bytes()) {
                continue;
            }
            if name.eq_ignore_ascii_case("cookie") {
                let cookies = value.split(';').filter_map(|pair| pair.split_once('='));
                secrets.extend(cookies.map(|(_, value)| value.to_owned()));
            } else if let Some((scheme, credential)) = value.trim().split_once(' ') {
                secrets.push(credential.to_owned());
                if scheme.eq_ignore_ascii_case("basic") {
                    secrets.extend(basic_password(credential.trim()));
                }
            }
            secrets.push(value.into_owned());
        }
        self.with_secrets(secrets)
    }

    /// A URL without its credentials and secret query values.
    pub fn url<'a>(&self, url: &'a str) -> Cow<'a, str> {
        mask(url, url.len(), self.spans(url, Syntax::Url))
    }

    /// A header's value, hidden whole if its name suggests a credential.
    pub fn header<'a>(&self, name: &str, value: &'a str) -> Cow<'a, str> {
        if shapes::is_secret_name(name.as_bytes()) {
            Cow::Borrowed(Self::MASK)
        } else {
            self.text(value)
        }
    }

    /// Free text, such as an error's message.
    pub fn text<'a>(&self, text: &'a str) -> Cow<'a, str> {
        mask(text, text.len(), self.spans(text, Syntax::Prose))
    }

    /// Text with only the known values hidden: for data, where a guess would damage it.
    pub fn known<'a>(&self, text: &'a str) -> Cow<'a, str> {
        mask(text, text.len(), self.known_where(text.as_bytes(), |_, _| true))
    }

    /// The same for a result. A secret that is a plain word stays within a longer word, and
    /// wherever it stands if it `is_data`.
    #[doc(hidden)]
    pub fn echoes<'a>(&self, text: &'a str, is_data: impl Fn(&str) -> bool) -> Cow<'a, str> {
        mask(text, text.len(), self.find_echoes(text.as_bytes(), is_data))
    }

    /// Where [`echoes`](Self::echoes) would hide something, in no order. The places may overlap.
    #[doc(hidden)]
    pub fn find_echoes(&self, data: &[u8], is_data: impl Fn(&str) -> bool) -> Vec<Range<usize>> {
        self.known_where(data, |text, span| {
            let word = self.known.word(&text[span.clone()]);
            word.is_none_or(|word| known::stands_alone(text, span) && !is_data(word))
        })
    }

    fn known_where(&self, text: &[u8], hides: impl Fn(&[u8], &Span) -> bool) -> Vec<Span> {
        if self.known.is_empty() {
            return Vec::new();
        }
        through_escapes(text, LAYERS, &|text, spans| {
            self.known.find(text, spans);
            spans.retain(|span| hides(text, span));
        })
    }

    /// How far a known secret may reach from its start, with every byte escaped. 0 if there is none.
    #[doc(hidden)]
    pub fn reach(&self) -> usize {
        16 * self.known.longest()
    }

    /// A quick look at bulk data, to spare most of it the search that [`known`](Self::known) makes.
    ///
    /// It overlooks only a value whose letters or digits were escaped, or changed in case.
    #[doc(hidden)]
    pub fn may_hold_known(&self, data: &[u8]) -> bool {
        self.known.has_trace_in(data)
    }

    /// About the first `limit` bytes of a body, on one line and safe for a terminal.
    ///
    /// Secrets are found before the cut is made, so none is left half shown.
    pub fn excerpt(&self, body: &[u8], limit: usize) -> String {
        // Room for the rest of a secret that starts before the cut, with every byte escaped.
        let window = limit.saturating_add(4096 + self.reach());
        let text = String::from_utf8_lossy(&body[..body.len().min(window)]);
        let cut = text.floor_char_boundary(limit);
        let shown = mask(&text, cut, self.spans(&text, Syntax::Prose));
        let words = shown.split(|c: char| c.is_whitespace() || c.is_control());
        let mut line = words.filter(|w| !w.is_empty()).collect::<Vec<_>>().join(" ");
        if !text[cut..].trim().is_empty() {
            line.push('…');
        }
        line
    }

    /// A record's `endpoint`: the URL without credentials, query and fragment.
    #[doc(hidden)]
    pub fn endpoint<'a>(&self, url: &'a str) -> Cow<'a, str> {
        let end = |url: &str| memchr::memchr2(b'?', b'#', url.as_bytes()).unwrap_or(url.len());
        match self.url(url) {
            Cow::Borrowed(url) => Cow::Borrowed(&url[..end(url)]),
            Cow::Owned(url) => Cow::Owned(url[..end(&url)].replacen("://***@", "://", 1)),
        }
    }

    /// A record's `filters`: the query's harmless values. Those of a repeated name are joined by commas.
    #[doc(hidden)]
    pub fn filters(&self, url: &str) -> BTreeMap<String, String> {
        let mut filters = BTreeMap::<String, String>::new();
        if !url.contains('?') {
            return filters;
        }
        let url = self.url(url);
        let before_fragment = url.split('#').next().unwrap_or_default();
        let (_, query) = before_fragment.split_once('?').unwrap_or_default();
        for (name, value) in form_urlencoded::parse(query.as_bytes()) {
            if name.contains(Self::MASK) || value.contains(Self::MASK) {
                continue;
            }
            let joined = filters.entry(name.into_owned()).or_default();
            if !joined.is_empty() {
                joined.push(',');
            }
            joined.push_str(&value);
        }
        filters
    }

    fn spans(&self, text: &str, syntax: Syntax) -> Vec<Span> {
        through_escapes(text.as_bytes(), LAYERS, &|text, spans| {
            scan::find(text, syntax, spans);
            self.known.find(text, spans);
        })
    }
}

impl fmt::Debug for Redactor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Redactor").finish_non_exhaustive()
    }
}

fn basic_password(credential: &str) -> Option<String> {
    let login = BASE64_STANDARD_NO_PAD.decode(credential.trim_end_matches('='));
    password_of(str::from_utf8(&login.ok()?).ok()?)
}

/// The secret half of `user:password`. A key is often sent as the user, with no password.
fn password_of(login: &str) -> Option<String> {
    let (user, password) = login.split_once(':')?;
    Some(if password.is_empty() { user } else { password }.to_owned())
}

/// What `find` finds in `text` and under each layer of its escapes, as spans of `text`.
fn through_escapes(text: &[u8], layers: usize, find: &impl Fn(&[u8], &mut Vec<Span>)) -> Vec<Span> {
    let mut spans = Vec::new();
    find(text, &mut spans);
    if layers > 0 {
        for layer in escapes::layers(text) {
            let inner = through_escapes(&layer.text, layers - 1, find);
            spans.extend(inner.into_iter().map(|span| layer.source_of(span)));
        }
    }
    spans
}

/// `text` up to `end`, with one mask for each run of touching spans.
fn mask(text: &str, end: usize, mut spans: Vec<Span>) -> Cow<'_, str> {
    spans.retain(|span| span.start < end);
    if spans.is_empty() {
        return Cow::Borrowed(&text[..end]);
    }
    spans.sort_unstable_by_key(|span| span.start);
    let mut shown = String::with_capacity(end);
    let mut done = 0;
    for span in spans {
        let start = text.floor_char_boundary(span.start);
        if start > done || shown.is_empty() {
            shown.push_str(&text[done..start]);
            shown.push_str(Redactor::MASK);
        }
        done = done.max(text.ceil_char_boundary(span.end));
    }
    shown.push_str(&text[done.min(end)..end]);
    Cow::Owned(shown)
}
