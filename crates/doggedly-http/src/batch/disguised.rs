//! Failures that come with a successful status, and that need no rule to be seen.

use doggedly_core::Kind;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::value::RawValue;

use super::judging::Rejection;
use super::step::Step;
use crate::client::login::ends_at_login;
use crate::input::Members;

const WAY_OUT: &str = "(--trust-status accepts it)";

/// Rejects a success that is none. `final_url` is where redirects led, and `body` is whole or empty.
pub(super) fn check(step: &Step, final_url: Option<&str>, body: &[u8]) -> Result<(), Rejection> {
    let (kind, what) = if is_login(step, final_url, body) {
        (Kind::Auth, "that is a login page")
    } else if step.exchange.is_graphql() && has_only_errors(body) {
        (Kind::BadRequest, "GraphQL gave errors and no data")
    } else {
        return Ok(());
    };
    Err(Rejection { kind: Some(kind), why: format!("{what} {WAY_OUT}") })
}

/// Whether the step's request was led to a login page.
pub(super) fn is_login(step: &Step, final_url: Option<&str>, body: &[u8]) -> bool {
    final_url.is_some_and(|url| ends_at_login(step.request.url.as_str(), url, body))
}

fn has_only_errors(body: &[u8]) -> bool {
    #[derive(Deserialize)]
    struct Response<'a> {
        errors: Vec<IgnoredAny>,
        #[serde(borrow)]
        data: Option<&'a RawValue>,
    }
    let is_blank = |data: &RawValue| {
        let fields = serde_json::from_str::<Members>(data.get());
        fields.is_ok_and(|fields| fields.0.iter().all(|(_, value)| value.get() == "null"))
    };
    memchr::memmem::find(body, b"\"errors\"").is_some()
        && serde_json::from_slice::<Response>(body)
            .is_ok_and(|it| !it.errors.is_empty() && it.data.is_none_or(is_blank))
}
