//! `--expect`: what a body must hold to count as a result.

use std::str::FromStr;

use doggedly_core::Kind;
use serde_json::Value;

use crate::input::MAX_JSON_DEPTH;

/// What a body must hold.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Expect {
    /// Any JSON.
    Json,
    /// JSON with something at this pointer: not null, nor an empty string, list or object.
    Pointer(String),
}

impl FromStr for Expect {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        if text.eq_ignore_ascii_case("json") {
            Ok(Self::Json)
        } else if text.starts_with('/') {
            Ok(Self::Pointer(text.to_owned()))
        } else {
            Err("give `json`, or a JSON pointer such as /data/items")
        }
    }
}

/// How a body fell short.
pub(super) struct Unmet {
    pub kind: Kind,
    pub why: String,
}

/// Checks a body, given its JSON if it is that. Returns the length of the first list pointed at.
pub(super) fn check(all: &[Expect], body: &[u8], json: Option<&str>) -> Result<Option<u64>, Unmet> {
    let unmet = |kind, why: String| Err(Unmet { kind, why });
    let Some(json) = json else {
        return match body.trim_ascii() {
            [] => unmet(Kind::Empty, "the body is empty".into()),
            _ => unmet(Kind::Malformed, format!("not JSON of at most {MAX_JSON_DEPTH} levels")),
        };
    };
    let mut document = None;
    let mut count = None;
    for expect in all {
        let Expect::Pointer(pointer) = expect else {
            continue;
        };
        let document =
            document.get_or_insert_with(|| serde_json::from_str::<Value>(json).unwrap_or_default());
        let filled = match document.pointer(pointer) {
            None => return unmet(Kind::Malformed, format!("nothing at {pointer}")),
            Some(Value::Null) => false,
            Some(Value::String(text)) => !text.is_empty(),
            Some(Value::Object(members)) => !members.is_empty(),
            Some(Value::Array(items)) => {
                count.get_or_insert(items.len() as u64);
                !items.is_empty()
            }
            Some(_) => true,
        };
        if !filled {
            return unmet(Kind::Empty, format!("{pointer} is empty"));
        }
    }
    Ok(count)
}
