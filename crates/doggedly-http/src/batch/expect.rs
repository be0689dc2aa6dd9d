//! `--expect`: what a body must hold to count as a result.

use std::str::FromStr;

use doggedly_core::Kind;

use crate::input::{MAX_JSON_DEPTH, json_parts, pointer};

/// What a body must hold.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Expect {
    /// Any JSON.
    Json,
    /// JSON with something at this pointer: not null or false, nor an empty string, list or object.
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
    let mut count = None;
    for expect in all {
        let Expect::Pointer(pointer) = expect else {
            continue;
        };
        let Some(value) = pointer::find(json, pointer) else {
            return unmet(Kind::Malformed, format!("nothing at {pointer}"));
        };
        if count.is_none() && value.starts_with('[') {
            count = Some(json_parts::items(value).count() as u64);
        }
        let is_hollow = |inside: &str| matches!(inside.trim_ascii_start(), "]" | "}");
        if matches!(value, "null" | "false" | "\"\"")
            || value.strip_prefix(['[', '{']).is_some_and(is_hollow)
        {
            return unmet(
                Kind::Empty,
                format!("{pointer} is {}", if value == "false" { value } else { "empty" }),
            );
        }
    }
    Ok(count)
}
