//! Why extraction stopped, and what to do about it.

use std::fmt;

use doggedly_core::{Kind, Reason};
use serde::Serialize;

/// Why extraction stopped. Nothing in it is secret.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Halt {
    /// The kind of the last failure.
    pub kind: Kind,
    /// Why the last request was not tried again, if a request is what halted.
    pub reason: Option<Reason>,
    /// The status of the last answer.
    pub status: Option<u16>,
    /// The start of the last answer.
    pub excerpt: Option<String>,
    /// What happened, and what to check.
    pub message: String,
}

impl Halt {
    pub(in crate::proxy) fn new(kind: Kind, message: String) -> Self {
        Self { kind, reason: None, status: None, excerpt: None, message }
    }

    pub(in crate::proxy) fn ceiling(max_extracted: usize) -> Self {
        Self::new(
            Kind::Quota,
            format!(
                "max_extracted ({max_extracted}) allows no further request in this run; raise it in the source, or run again"
            ),
        )
    }

    pub(in crate::proxy) fn nothing_new() -> Self {
        Self::new(
            Kind::Empty,
            "the provider keeps sending proxies that it has sent before; widen the filters, ask for fewer or try later".into(),
        )
    }

    /// The message for a request that the engine gave up on after `attempts`.
    pub(super) fn explain(kind: Kind, reason: Reason, attempts: u32, detail: &str) -> String {
        let advice = match (reason, kind) {
            (Reason::Unsafe, _) => {
                "it may have been charged, so it was not sent again; if that is harmless set idempotent = true under [policy], or set idempotency_header"
            }
            (Reason::RetryAfterTooLong, _) => {
                "the provider asks for a longer wait than max_retry_after; come back later"
            }
            (_, Kind::Auth) => {
                "check the key, and that this machine's address is on the provider's whitelist"
            }
            (_, Kind::BadRequest) => "check the parameters in the source's url and body",
            (_, Kind::Quota) => "the quota or the balance is spent; add to it with the provider",
            (_, Kind::Empty) => {
                "the provider has nothing for these filters; widen them or try later"
            }
            (_, Kind::Malformed) => {
                "check the source's items, layout and field names against the answer"
            }
            (_, Kind::Throttled) => "set or lower rate in the source, or come back later",
            (_, Kind::Tls) => "check the provider's host name and certificate",
            (_, Kind::Proxy | Kind::ProxyAuth) => {
                "check the proxy that HTTPS_PROXY or HTTP_PROXY names, through which the provider is called"
            }
            (_, Kind::Other) => {
                "look the answer up in the provider's manual, and give its code a meaning in the source's codes"
            }
            _ => "check the source's url and the provider's status, or allow more under [policy]",
        };
        match reason {
            Reason::Permanent => format!("{detail}; {advice}"),
            _ => format!("{detail}, and the request ended at try {attempts} ({reason}); {advice}"),
        }
    }
}

impl fmt::Display for Halt {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "extraction halted ({}): {}", self.kind, self.message)?;
        if let Some(status) = self.status {
            write!(
                formatter,
                "\n  last answer: {status} {}",
                self.excerpt.as_deref().unwrap_or("(empty)")
            )?;
        }
        Ok(())
    }
}

impl std::error::Error for Halt {}
