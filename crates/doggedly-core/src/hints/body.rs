//! The error in the start of a body, apart from the data around it.

use std::collections::BTreeMap;
use std::fmt;
use std::time::{Duration, SystemTime};

use serde::de::{self, DeserializeSeed, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde_json::value::RawValue;

use super::table::{CODE_MEMBERS, WAIT_MEMBERS, WAIT_PHRASES};
use super::values;

/// How much of an error is searched.
const SEARCHED: usize = 16 << 10;

/// An error, in lower case.
#[derive(Default)]
pub(super) struct Body {
    /// Each scalar, under the name of its member without underscores.
    members: Vec<(String, String)>,
    /// Its names and values, or all of it if it is not JSON.
    text: String,
    /// It has GraphQL's `errors`, and then: there is, or may be, a result beside them.
    has_errors: bool,
    has_result: bool,
}

impl Body {
    /// Nothing if there is no error in it.
    pub fn read(status: u16, start: &[u8]) -> Option<Body> {
        let is_success = status < 400;
        if start.is_empty() || (is_success && memchr::memmem::find(start, b"\"errors\"").is_none())
        {
            return None;
        }
        let mut body = Body::default();
        let scan = Scan { body: &mut body, name: None, is_data: is_success };
        let json = start.strip_prefix(b"\xef\xbb\xbf").unwrap_or(start);
        // What came before a cut still counts, but a result may have followed it.
        let is_cut = scan.deserialize(&mut serde_json::Deserializer::from_slice(json)).is_err();
        body.has_result |= is_cut;
        if is_success {
            return body.has_errors.then_some(body);
        }
        if body.text.is_empty() {
            body.text = String::from_utf8_lossy(&start[..start.len().min(SEARCHED)]).to_lowercase();
            let xml = body.text.split_once("<code>").and_then(|(_, rest)| rest.split_once('<'));
            body.members.extend(xml.map(|(code, _)| ("code".into(), code.into())));
        }
        Some(body)
    }

    /// An error of which only the code is known.
    pub fn of_code(code: &str) -> Body {
        Body { members: vec![("code".into(), code.to_lowercase())], ..Body::default() }
    }

    pub fn with_text(self, text: &str) -> Body {
        Body { text: text.to_lowercase(), ..self }
    }

    /// Its codes, without what AWS puts around them: `namespace#Code:address`.
    pub fn codes(&self) -> impl Iterator<Item = &str> {
        let codes = self.members.iter().filter(|(name, _)| CODE_MEMBERS.contains(&&**name));
        codes.filter_map(|(_, code)| code.split(':').next()?.rsplit('#').next())
    }

    pub fn says(&self, phrase: &str) -> bool {
        self.text.contains(phrase)
    }

    pub fn is_partial(&self) -> bool {
        self.has_errors && self.has_result
    }

    /// The wait that it names. Prose counts only in a refusal: an error page's "try again in 30
    /// seconds" does not show that the request was turned away, as a 503's wait is taken to.
    /// A moment is measured from `sent`.
    pub fn wait(&self, is_refusal: bool, sent: Option<SystemTime>) -> Option<Duration> {
        let named = self.members.iter().filter_map(|(name, value)| {
            let (_, unit) = WAIT_MEMBERS.iter().find(|(known, _)| known == name)?;
            values::wait(value, *unit, None)
        });
        // Gemini's `retryDelay` is its message's wait rounded down, so the longest is taken.
        let in_prose = WAIT_PHRASES.iter().filter_map(|phrase| {
            let rest = self.text.split_once(phrase)?.1;
            let moment = rest.split_whitespace().next()?.trim_end_matches(['.', ',']);
            if let Some(moment) = values::date(moment) {
                return moment.duration_since(sent?).ok();
            }
            let mut words = rest.split_whitespace().map(|word| {
                let end = word.find(|c: char| !c.is_ascii_alphanumeric() && c != '.');
                word[..end.unwrap_or(word.len())].trim_end_matches('.')
            });
            let first = words.next()?;
            values::span(first).or_else(|| values::span(&format!("{first}{}", words.next()?)))
        });
        named.chain(in_prose.chain(self.shopify_wait()).filter(|_| is_refusal)).max()
    }

    /// Shopify gives the query's cost and its bucket's state, from which the wait follows.
    fn shopify_wait(&self) -> Option<Duration> {
        let number = |wanted: &str| {
            self.members.iter().find(|(name, _)| name == wanted)?.1.parse::<f64>().ok()
        };
        let lacking = number("requestedquerycost")? - number("currentlyavailable")?;
        Duration::try_from_secs_f64(lacking / number("restorerate")?).ok()
    }
}

/// Gathers the members of a JSON value as they are parsed, so that a cut loses only what follows.
struct Scan<'a> {
    body: &'a mut Body,
    /// The member that the value is in; nothing at the top.
    name: Option<&'a str>,
    /// It is in a success, and outside its `errors`.
    is_data: bool,
}

impl Scan<'_> {
    fn within<'a>(&'a mut self, name: Option<&'a str>) -> Scan<'a> {
        Scan { body: self.body, name, is_data: self.is_data }
    }

    fn scalar<E>(self, value: impl fmt::Display) -> Result<(), E> {
        if let Some(name) = self.name.filter(|_| self.body.text.len() < SEARCHED) {
            let value: String = value.to_string().chars().take(SEARCHED).collect();
            let (name, value) = (name.to_lowercase(), value.to_lowercase());
            self.body.text.extend([&name, ": ", &value, "\n"]);
            self.body.members.push((name.replace(['_', '-'], ""), value));
        }
        Ok(())
    }
}

impl<'de> DeserializeSeed<'de> for Scan<'_> {
    type Value = ();

    fn deserialize<D: de::Deserializer<'de>>(self, json: D) -> Result<(), D::Error> {
        json.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Scan<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("JSON")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<(), A::Error> {
        while let Some(name) = map.next_key::<String>()? {
            match (self.name, &*name) {
                (None, "data") => {
                    type Fields = Option<BTreeMap<String, Option<IgnoredAny>>>;
                    let fields =
                        serde_json::from_str::<Fields>(map.next_value::<&RawValue>()?.get());
                    self.body.has_result |= fields
                        .map_or(true, |it| it.iter().flatten().any(|field| field.1.is_some()));
                }
                (None, "errors") => {
                    let before = self.body.members.len();
                    let scanned =
                        map.next_value_seed(Scan { is_data: false, ..self.within(Some(&name)) });
                    self.body.has_errors |= self.body.members.len() > before;
                    scanned?;
                }
                // An error below a top field may have come after that field's work, and nulled it.
                (Some("errors"), "path") => {
                    let path = map.next_value::<serde_json::Value>()?;
                    self.body.has_result |= path.as_array().is_some_and(|path| path.len() > 1);
                }
                // Of the rest of a success, only what Shopify says of the query's cost is of use.
                (None | Some("extensions"), other)
                    if self.is_data && !matches!(other, "extensions" | "cost") =>
                {
                    map.next_value::<IgnoredAny>()?;
                }
                // Validation errors quote the request here.
                (_, "input" | "value") => drop(map.next_value::<IgnoredAny>()?),
                _ => map.next_value_seed(self.within(Some(&name)))?,
            }
        }
        Ok(())
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut items: A) -> Result<(), A::Error> {
        let name = self.name;
        while items.next_element_seed(self.within(name))?.is_some() {}
        Ok(())
    }

    fn visit_str<E>(self, value: &str) -> Result<(), E> {
        self.scalar(value)
    }

    fn visit_u64<E>(self, value: u64) -> Result<(), E> {
        self.scalar(value)
    }

    fn visit_i64<E>(self, value: i64) -> Result<(), E> {
        self.scalar(value)
    }

    fn visit_f64<E>(self, value: f64) -> Result<(), E> {
        self.scalar(value)
    }

    fn visit_bool<E>(self, _: bool) -> Result<(), E> {
        Ok(())
    }

    fn visit_unit<E>(self) -> Result<(), E> {
        Ok(())
    }
}
