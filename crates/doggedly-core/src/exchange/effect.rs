//! What a request does, where its path and body tell: many POSTs only read, and a few PUTs add.

use std::borrow::Cow;
use std::collections::BTreeMap;

use memchr::memmem;
use serde_json::Value;
use serde_json::value::RawValue;

use super::{Request, graphql};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Effect {
    Read,
    /// It may be sent again once a response has come.
    UntilAnswered,
    Write,
}

/// The end of a path at which models are asked, and the members that such a request has. Both must
/// match, since an SMS service has `/v1/messages` too.
const INFERENCE: &[(&str, &[&str])] = &[
    // OpenAI's API, and the many that copy it. Azure names the model in the path.
    ("/chat/completions", &["messages"]),
    ("/completions", &["model", "prompt"]),
    ("/embeddings", &["input"]),
    ("/responses", &["model", "input"]),
    ("/rerank", &["model", "query", "documents"]),
    // Anthropic, directly and on Vertex and Bedrock.
    ("/messages", &["model", "messages", "max_tokens"]),
    ("/messages/count_tokens", &["model", "messages"]),
    ("rawpredict", &["anthropic_version", "messages"]),
    ("/invoke", &["anthropic_version", "messages"]),
    ("/converse", &["messages"]),
    ("/converse-stream", &["messages"]),
    // Gemini, streamed or not.
    ("generatecontent", &["contents"]),
    (":counttokens", &["contents"]),
    (":embedcontent", &["content"]),
    (":batchembedcontents", &["requests"]),
    // Ollama.
    ("/api/chat", &["model", "messages"]),
    ("/api/generate", &["model", "prompt"]),
    ("/api/embed", &["model", "input"]),
];

/// The start and the end of a path at which a POST only reads.
const READS: &[(&str, &str)] = &[
    // Elasticsearch and OpenSearch.
    ("/", "/_search"),
    ("/", "/_msearch"),
    ("/", "/_count"),
    ("/", "/_mget"),
    // Slack's methods, such as `conversations.list`.
    ("/api/", ".list"),
    ("/api/", ".info"),
    ("/api/", ".history"),
    ("/api/", ".replies"),
];

/// Members with which the server runs tools, or adds to something that it keeps.
const SERVER_SIDE: &[&str] =
    &["mcp_servers", "container", "web_search_options", "conversation", "background"];

type Members<'a> = BTreeMap<Cow<'a, str>, &'a RawValue>;

const QUERY: &[u8] = b"\"query\"";

/// False only for a request that is certain not to be GraphQL.
pub(super) fn may_be_graphql(url: &str, body: &[u8]) -> bool {
    url.as_bytes().windows(7).any(|word| word.eq_ignore_ascii_case(b"graphql"))
        || (!body.is_empty() && memmem::find(body, QUERY).is_some())
}

/// The effect of a POST, and whether it is GraphQL. `path` is in lower case.
pub(super) fn of_post(path: &str, body: &[u8]) -> (Effect, bool) {
    let is_graphql_path = path.contains("graphql");
    let query = match memmem::find(body, QUERY) {
        Some(_) => graphql::only_queries(body),
        // As `application/graphql`, the body is the document itself.
        None if is_graphql_path => {
            str::from_utf8(body).ok().and_then(|it| graphql::is_query(it, None))
        }
        None => None,
    };
    let effect = match query {
        Some(true) => Effect::Read,
        Some(false) => Effect::Write,
        None if READS.iter().any(|(start, end)| path.starts_with(start) && path.ends_with(end)) => {
            Effect::Read
        }
        None if is_inference(path, body) => Effect::UntilAnswered,
        None => of_token_request(body).unwrap_or(Effect::Write),
    };
    (effect, is_graphql_path || query.is_some())
}

/// Whether a PUT adds something each time: Elasticsearch's bulk API, and Azure Storage's append.
pub(super) fn appends(url: &str, path: &str) -> bool {
    path.ends_with("/_bulk") || url.contains("comp=appendblock")
}

/// Whether a request has a key of its own or its SDK's, by which a server may know a repeat.
pub(super) fn may_be_keyed(request: &Request<'_>) -> bool {
    const HEADERS: [&str; 5] = [
        "idempotency-key",
        "x-idempotency-key",
        "paypal-request-id",
        "repeatability-request-id",
        "amz-sdk-invocation-id",
    ];
    HEADERS.into_iter().any(|name| (request.header)(name).is_some())
        || request.body.is_some_and(|body| memmem::find(body, b"dempotency").is_some())
}

fn is_inference(path: &str, body: &[u8]) -> bool {
    let path = path.trim_end_matches('/');
    let row = INFERENCE.iter().find(|(end, _)| path.ends_with(end));
    row.zip(row.and_then(|_| serde_json::from_slice::<Members>(body).ok())).is_some_and(
        |((_, needed), members)| {
            let get = |name: &str| {
                members
                    .get(name)
                    .map(|it| it.get())
                    .filter(|it| !["null", "false", "[]"].contains(it))
            };
            needed.iter().all(|name| get(name).is_some())
                && SERVER_SIDE.iter().all(|name| get(name).is_none())
                && get("tools").is_none_or(are_run_by_the_caller)
                && get("toolConfig").is_none_or(|tools| !tools.contains("\"systemTool\""))
        },
    )
}

fn are_run_by_the_caller(tools: &str) -> bool {
    let is_callers = |tool: &BTreeMap<String, Value>| match tool.get("type") {
        Some(kind) => kind == "function" || kind == "custom",
        None if tool.contains_key("input_schema") => true,
        None => {
            tool.keys().all(|key| key == "functionDeclarations" || key == "function_declarations")
        }
    };
    serde_json::from_str::<Vec<_>>(tools).is_ok_and(|tools| tools.iter().all(is_callers))
}

/// RFC 6749 sends a form, and many providers also take JSON.
fn of_token_request(body: &[u8]) -> Option<Effect> {
    memmem::find(body, b"grant_type")?;
    let grant: String = match serde_json::from_slice::<Members>(body) {
        Ok(members) => serde_json::from_str(members.get("grant_type")?.get()).ok()?,
        Err(_) => form_urlencoded::parse(body).find(|(name, _)| name == "grant_type")?.1.into(),
    };
    match grant.strip_prefix("urn:ietf:params:oauth:grant-type:").unwrap_or(&grant) {
        "client_credentials" | "password" | "jwt-bearer" | "saml2-bearer" | "token-exchange" => {
            Some(Effect::Read)
        }
        // A second use of a code or a rotated token can revoke the tokens that the first one gave.
        "authorization_code" | "refresh_token" | "device_code" => Some(Effect::UntilAnswered),
        _ => None,
    }
}
