//! How services refuse. Each entry names its source, and the first that matches decides.

use std::ops::RangeInclusive;
use std::time::Duration;

use Sign::{Code, CodeIn, Lacks, NoWait, Says};

use super::body::Body;
use crate::Kind::{self, BadRequest, Quota, ReadTimeout, Throttled};

/// A response with one of these statuses and all of these signs is a failure of this kind.
#[derive(Debug)]
pub(super) struct Row {
    statuses: &'static [RangeInclusive<u16>],
    signs: &'static [Sign],
    pub kind: Kind,
    /// The wait, if the response names none.
    pub wait: Option<Duration>,
}

/// Something that an error shows. All text is in lower case.
#[derive(Debug)]
enum Sign {
    /// One of its codes is exactly one of these.
    Code(&'static [&'static str]),
    /// One of its codes is a number in this range.
    CodeIn(RangeInclusive<u32>),
    /// Its text holds one of these.
    Says(&'static [&'static str]),
    /// Its text holds none of these.
    Lacks(&'static [&'static str]),
    /// It names no time to come back.
    NoWait,
}

impl Row {
    pub fn matches(&self, status: u16, body: &Body, names_wait: bool) -> bool {
        self.statuses.iter().any(|statuses| statuses.contains(&status))
            && self.signs.iter().all(|sign| match sign {
                Code(codes) => body.codes().any(|code| codes.contains(&code)),
                CodeIn(range) => {
                    body.codes().any(|it| it.parse().is_ok_and(|it| range.contains(&it)))
                }
                Says(phrases) => phrases.iter().any(|phrase| body.says(phrase)),
                Lacks(phrases) => !phrases.iter().any(|phrase| body.says(phrase)),
                NoWait => !names_wait,
            })
    }
}

const fn row(statuses: &'static [RangeInclusive<u16>], kind: Kind, signs: &'static [Sign]) -> Row {
    Row { statuses, signs, kind, wait: None }
}

/// The statuses that limits and quotas are refused with.
const LIMIT: &[RangeInclusive<u16>] = &[402..=403, 429..=429];
/// The same, for services that use 400 for nearly everything.
const CLIENT: &[RangeInclusive<u16>] = &[400..=400, 402..=403, 429..=429];
/// The same, and GraphQL's errors inside a success.
const GRAPHQL: &[RangeInclusive<u16>] = &[200..=299, 400..=400, 403..=403, 429..=429];

/// Meta's codes are bare numbers, which others may use too.
const META: Sign = Says(&["fbtrace_id", "oauthexception"]);
const SUCCESS: &[RangeInclusive<u16>] = &[200..=299];

/// The first row that matches decides.
#[rustfmt::skip]
pub(super) const ROWS: &[Row] = &[
    // One request that the whole limit could not hold. OpenAI's messages; Shopify, "API limits".
    row(&[413..=413, 429..=429], BadRequest, &[Says(&["request too large"])]),
    row(GRAPHQL, BadRequest, &[Code(&["max_cost_exceeded"])]),
    // A declined payment, which may speak of a balance or credit too. stripe, `_api_requestor.py`.
    row(&[402..=402], BadRequest, &[Says(&["card_error", "declined", "decline_code"])]),

    // Alibaba Model Studio's limit on tokens a minute, in the words of OpenAI's billing error. Its messages.
    row(LIMIT, Quota, &[Says(&["free allocated quota exceeded"])]),
    row(LIMIT, Throttled, &[Says(&["error-code#token-limit", "allocated quota exceeded"])]),
    row(LIMIT, Throttled, &[Code(&["insufficient_quota"]), Says(&["per minute"])]),
    // OpenAI's messages.
    row(CLIENT, Quota, &[Code(&["insufficient_quota", "credit_balance_exhausted", "billing_hard_limit_reached"])]),
    // anthropic, `billing_error.py`, and Anthropic's messages.
    row(CLIENT, Quota, &[Code(&["billing_error", "enforced_spend_limit_reached"])]),
    row(CLIENT, Quota, &[Says(&["your credit balance is too low", "reached your specified api usage limits"])]),
    // Google's daily limits, whose `retryDelay` is still only seconds. gemini-cli, `googleQuotaErrors.ts`.
    row(LIMIT, Quota, &[Says(&["googleapis.com", "quotaid"]), Says(&["perday"])]),
    row(LIMIT, Quota, &[Code(&["dailylimitexceeded"])]),
    // Salesforce has one code for its cap on long requests and its daily limit. Its help, article 000389067.
    row(LIMIT, Throttled, &[Code(&["request_limit_exceeded"]), Says(&["concurrent"])]),
    row(&[403..=403], Quota, &[Code(&["request_limit_exceeded"])]),
    // HubSpot, "API usage guidelines"; X's monthly cap, from its messages.
    row(LIMIT, Quota, &[Code(&["daily", "usagecapexceeded"]), NoWait]),
    // Azure API Management's messages.
    row(LIMIT, Quota, &[Says(&["out of call volume quota", "out of bandwidth quota"]), NoWait]),
    // Airtable's monthly cap, from its messages.
    row(LIMIT, Quota, &[Code(&["public_api_billing_limit_exceeded"])]),

    // GitHub, "Rate limits for the REST API" and its page for GraphQL.
    Row { wait: Some(Duration::from_secs(60)), ..row(GRAPHQL, Throttled, &[Says(&["secondary rate limit"])]) },
    row(GRAPHQL, Throttled, &[Says(&["api rate limit exceeded"])]),
    // Airtable shuts a caller out for this long, and does not say so. Its messages.
    Row { wait: Some(Duration::from_secs(30)), ..row(LIMIT, Throttled, &[
        Code(&["rate_limit_reached"]), Says(&["rate limit exceeded. please try again later"]),
    ]) },
    // MediaWiki, "Manual:Maxlag parameter".
    row(SUCCESS, Throttled, &[Code(&["maxlag"])]),
    // The errors of Shopify, GitHub, Linear, MediaWiki and monday.com; stripe, `_api_requestor.py`.
    row(GRAPHQL, Throttled, &[Code(&[
        "throttled", "rate_limited", "ratelimited", "complexity_budget_exhausted", "rate_limit_exceeded",
        "rate_limit",
    ])]),
    // google-api-python-client, `http.py`.
    row(LIMIT, Throttled, &[Code(&["userratelimitexceeded", "ratelimitexceeded"])]),
    // botocore, `retries/standard.py`; the last two are from Alibaba Cloud's and Azure Storage's messages.
    row(&[400..=400, 403..=403, 429..=429, 503..=503, 509..=509], Throttled, &[Code(&[
        "throttling", "throttlingexception", "throttledexception", "requestthrottledexception",
        "toomanyrequestsexception", "provisionedthroughputexceededexception",
        "transactioninprogressexception", "requestlimitexceeded", "bandwidthlimitexceeded",
        "limitexceededexception", "requestthrottled", "slowdown", "priorrequestnotcomplete",
        "ec2throttledexception", "throttling.user", "serverbusy",
    ])]),
    row(&[400..=400], ReadTimeout, &[Code(&["requesttimeout", "requesttimeoutexception"])]),
    // The messages of Meta's Graph API and WhatsApp; Airbyte, `source_facebook_marketing/streams/common.py`.
    row(CLIENT, Throttled, &[META, Code(&["4", "17", "32", "613", "130429", "131056"])]),
    row(CLIENT, Throttled, &[META, CodeIn(80000..=80014)]),
    // The messages of Stack Exchange and Feishu; Jitterbit, "NetSuite concurrency governance".
    row(CLIENT, Throttled, &[Code(&["throttle_violation", "99991400", "sss_request_limit_exceeded"])]),
    // The messages of Zoho and DingTalk.
    row(CLIENT, Throttled, &[Says(&[
        "too many requests continuously", "forbidden.accessdenied.qpslimit", "forbidden.accessdenied.qpmlimit",
    ])]),

    // A 402 that says why: DeepSeek, "Error codes"; OpenRouter, "Errors".
    row(&[402..=402], Quota, &[Says(&["quota", "credits", "insufficient balance", "insufficient credit", "out of credit"])]),
    // Words that many use, YouTube and BigQuery among them, and some for a limit of a minute or less.
    row(LIMIT, Quota, &[
        Says(&[
            "insufficient_quota", "quota_exceeded", "quotaexceeded", "quota exhausted", "daily quota",
            "monthly quota", "insufficient balance", "insufficient credit", "out of credit",
        ]),
        Lacks(&["minute", "second", "ratelimit", "rate_limit", "rate limit", "concurrent"]),
        NoWait,
    ]),
];

/// How a service refuses inside a success. No other success is parsed, but for GraphQL's.
#[derive(Debug)]
pub(crate) struct Envelope {
    pub(super) place: Place,
    /// The JSON pointer to its code.
    pub(super) code: &'static str,
    pub(super) rows: &'static [Row],
}

/// What a service's URLs are known by.
#[derive(Debug)]
pub(super) enum Place {
    /// Their host is this one, or under it.
    Domain(&'static str),
    /// Their path starts so.
    Path(&'static str),
}

#[rustfmt::skip]
pub(super) const ENVELOPES: &[Envelope] = &[
    // google-maps-services-python, `client.py`, and Google Maps' messages.
    Envelope { place: Place::Path("/maps/api/"), code: "/status", rows: &[
        row(SUCCESS, Quota, &[Code(&["over_query_limit", "over_daily_limit"]), Says(&["daily"])]),
        row(SUCCESS, Throttled, &[Code(&["over_query_limit"])]),
    ] },
    // tencentcloud-sdk-python, `common/retry.py`.
    Envelope { place: Place::Domain("tencentcloudapi.com"), code: "/Response/Error/Code", rows: &[
        row(SUCCESS, Throttled, &[Code(&[
            "requestlimitexceeded", "requestlimitexceeded.uinlimitexceeded",
            "requestlimitexceeded.globalregionuinlimitexceeded",
        ])]),
    ] },
    // The messages of WeChat and WeCom. Only the first means the day's limit by 45009.
    Envelope { place: Place::Domain("weixin.qq.com"), code: "/errcode", rows: &[
        row(SUCCESS, Quota, &[Code(&["45009"]), Says(&["daily"])]),
        row(SUCCESS, Throttled, &[Code(&["45009", "45011"])]),
    ] },
    // The messages of DingTalk's older API.
    Envelope { place: Place::Domain("oapi.dingtalk.com"), code: "/errcode", rows: &[
        row(SUCCESS, Throttled, &[CodeIn(90001..=90014)]),
        row(SUCCESS, Throttled, &[Code(&["90018", "410100"])]),
    ] },
    // The messages of Baidu AI Cloud.
    Envelope { place: Place::Domain("aip.baidubce.com"), code: "/error_code", rows: &[
        row(SUCCESS, Quota, &[Code(&["17", "19"])]),
        row(SUCCESS, Throttled, &[Code(&["4", "18"])]),
    ] },
];

/// The members of an error that hold its code, without their underscores.
pub(super) const CODE_MEMBERS: &[&str] = &[
    "code",
    "errorcode",
    "type",
    "errortype",
    "errorname",
    "reason",
    "error",
    "title",
    "policyname",
];

/// How a wait is written.
#[derive(Clone, Copy)]
pub(super) enum Unit {
    /// Seconds, a span with its unit, an epoch time or a date.
    Seconds,
    Milliseconds,
}

/// The members of an error that name a wait, without their underscores.
pub(super) const WAIT_MEMBERS: &[(&str, Unit)] = &[
    ("retrydelay", Unit::Seconds),        // Google's `RetryInfo`
    ("retryafter", Unit::Seconds),        // Discord, Telegram, Dropbox
    ("retryafterseconds", Unit::Seconds), // Kubernetes' `StatusDetails`
    ("retryinseconds", Unit::Seconds),    // monday.com
    ("retryafterms", Unit::Milliseconds), // Matrix
];

/// What comes before a wait in the messages of OpenAI, Gemini, Azure, Gmail, Stack Exchange and
/// Django REST framework.
pub(super) const WAIT_PHRASES: &[&str] = &[
    "try again in ",
    "retry in ",
    "retry after ",
    "expected available in ",
    "requests available in ",
];

/// What a header holds.
#[derive(Clone, Copy)]
pub(super) enum Header {
    Wait(Unit),
    ShouldRetry,
    ErrorCode,
    /// The IETF draft's structured field.
    RateLimit,
    Bucket {
        per_resource: bool,
    },
    /// The time until the reset, which is more exact than its moment.
    ResetAfter(Unit),
    /// Other names for the first family's limit, and for what is left of it.
    Limit,
    Remaining,
    /// Seconds until a reset, with no word on what is left. Only after a 429 is that a wait.
    ResetIfRefused,
    /// Meta's JSON for each of its limits, with the minutes until one that is used up has room.
    MetaUsage,
    GatewayReason,
    GatewayApplied,
    GatewayKind,
}

/// The first pattern that matches decides. A star stands for any text.
pub(super) const HEADERS: &[(&str, Header)] = &[
    ("x-amz-retry-after", Header::Wait(Unit::Milliseconds)), // botocore
    ("x-acs-retry-after", Header::Wait(Unit::Milliseconds)), // Alibaba Cloud's SDK
    ("*retry-after-ms", Header::Wait(Unit::Milliseconds)),   // openai, azure-core
    ("*retry-after", Header::Wait(Unit::Seconds)),           // RFC 9110, and vendors' prefixes
    ("x-contentful-ratelimit-reset", Header::Wait(Unit::Seconds)),
    ("*-should-retry", Header::ShouldRetry), // openai, stripe
    ("x-amzn-errortype", Header::ErrorCode), // botocore
    ("x-ms-error-code", Header::ErrorCode),  // azure-storage-blob
    ("mediawiki-api-error", Header::ErrorCode),
    ("ratelimit", Header::RateLimit),
    ("x-ratelimit-bucket", Header::Bucket { per_resource: true }), // Discord
    ("x-ratelimit-resource", Header::Bucket { per_resource: false }), // GitHub
    ("x-ratelimit-reset-after", Header::ResetAfter(Unit::Seconds)), // Discord
    // bigcommerce-api-python, `connection.py`.
    ("x-rate-limit-time-reset-ms", Header::ResetAfter(Unit::Milliseconds)),
    ("x-rate-limit-requests-quota", Header::Limit),
    ("x-rate-limit-requests-left", Header::Remaining),
    ("x-ogw-ratelimit-reset", Header::ResetIfRefused), // Feishu
    ("x-business-use-case-usage", Header::MetaUsage),
    ("doggedly-reason", Header::GatewayReason),
    ("doggedly-applied", Header::GatewayApplied),
    ("doggedly-kind", Header::GatewayKind),
];

/// Three headers that announce a limit. The star stands for `limit`, `remaining` and `reset`.
pub(super) struct Family {
    pub pattern: &'static str,
    /// It counts something of which requests use different amounts.
    pub tokens: bool,
    pub refills: bool,
}

const fn window(pattern: &'static str, tokens: bool) -> Family {
    Family { pattern, tokens, refills: false }
}

const fn bucket(pattern: &'static str, tokens: bool) -> Family {
    Family { pattern, tokens, refills: true }
}

/// `Header::ResetAfter` belongs to the first.
pub(super) const FAMILIES: &[Family] = &[
    // GitHub, Discord, X and most others; the IETF's earlier drafts.
    window("x-ratelimit-*", false),
    window("x-rate-limit-*", false),
    window("ratelimit-*", false),
    // Linear's SDK.
    window("x-ratelimit-requests-*", false),
    window("x-ratelimit-complexity-*", true),
    // OpenAI, "Rate limits".
    bucket("x-ratelimit-*-requests", false),
    bucket("x-ratelimit-*-tokens", true),
    bucket("x-ratelimit-*-project-tokens", true),
    // Anthropic, "Rate limits".
    bucket("anthropic-ratelimit-requests-*", false),
    bucket("anthropic-ratelimit-tokens-*", true),
    bucket("anthropic-ratelimit-input-tokens-*", true),
    bucket("anthropic-ratelimit-output-tokens-*", true),
];
