//! Saying why no exit is usable.

use std::fmt::Write;

use doggedly_core::Kind;

use crate::proxy::extract::Halt;
use crate::proxy::roster::{Outage, Roster, Trouble};

/// No exit is usable, and none is about to be. Nothing was sent.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
#[non_exhaustive]
pub struct NoExit {
    /// `proxy`, `proxy_auth`, or the kind that halted extraction.
    pub kind: Kind,
    /// What is wrong and what to check. It holds no secret.
    pub message: String,
}

impl NoExit {
    pub(super) fn closed() -> Self {
        Self { kind: Kind::Proxy, message: "the proxy pool is closed".into() }
    }

    pub(super) fn explain(outage: &Outage, roster: &Roster, halt: Option<&Halt>) -> Self {
        let mut message = String::from("no usable proxy");
        for &(trouble, count, example) in &outage.troubles {
            let (what, advice) = match trouble {
                Trouble::Login => (
                    "refused the login",
                    "check the user name, the password and the provider's whitelist",
                ),
                Trouble::Unreachable => {
                    ("could not be reached", "check the addresses and this machine's network")
                }
                Trouble::Forbidden => (
                    "forbade the connection to the target",
                    "check the provider's whitelist, and which hosts and ports it allows",
                ),
                Trouble::NoRoute => {
                    ("could not connect to the target", "check the target's address")
                }
                Trouble::Silent => (
                    "never answered",
                    "check the scheme (http or socks5), and that the target is up",
                ),
                Trouble::Broken => (
                    "broke off the handshake",
                    "check the scheme (http or socks5), and that the target is up",
                ),
            };
            let label = roster.exit(example).proxy.label();
            let others = if count > 1 { format!(" and {} more", count - 1) } else { String::new() };
            let _ = write!(message, "\n  {label}{others} {what}; {advice}");
        }
        if let Some(halt) = halt {
            let _ = write!(message, "\n  {halt}");
        }
        let refused =
            outage.troubles.first().is_some_and(|(trouble, ..)| *trouble == Trouble::Login);
        let kind =
            if refused { Kind::ProxyAuth } else { halt.map_or(Kind::Proxy, |halt| halt.kind) };
        Self { kind, message }
    }
}
