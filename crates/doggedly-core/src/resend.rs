//! The resend rule: what work is, and whether a failure shows that it was left undone.

use crate::guards::Usage;
use crate::{Applied, Cause, Failure, Hints, Kind, Policy, Sent};

/// What the resend rule needs to know of the work. The default is a plain function call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Work {
    /// Doing it twice is harmless by its nature, as with a GET or a GraphQL query.
    pub idempotent_method: bool,
    /// It may be done again once a response has come, but not after one was lost. So it is with
    /// model inference, which changes only the bill.
    pub repeatable_if_answered: bool,
    /// What the caller said of this very request or job. It overrides the policy and the method.
    pub marked: Option<bool>,
    /// It carries an idempotency key.
    pub keyed: bool,
    /// Its body can be sent again, whole.
    pub replayable: bool,
    /// What a limit may count it by.
    pub usage: Usage,
}

impl Default for Work {
    #[inline]
    fn default() -> Self {
        Self { idempotent_method: true, ..Self::write() }
    }
}

impl Work {
    /// Work with an effect and no key.
    #[inline]
    pub fn write() -> Self {
        Self {
            idempotent_method: false,
            repeatable_if_answered: false,
            marked: None,
            keyed: false,
            replayable: true,
            usage: Usage::default(),
        }
    }

    /// An HTTP request with this method, no key and a body that can be replayed.
    #[inline]
    pub fn request(method: &str) -> Self {
        let idempotent = ["GET", "HEAD", "PUT", "DELETE", "OPTIONS", "TRACE", "QUERY"];
        let idempotent_method = idempotent.iter().any(|each| each.eq_ignore_ascii_case(method));
        Self { idempotent_method, ..Self::write() }
    }

    /// Whether it is safe to do twice, with or without a key.
    #[inline]
    pub fn is_idempotent(&self, policy: &Policy) -> bool {
        self.marked.or(policy.idempotent()).unwrap_or(self.idempotent_method)
    }

    /// The header to put a new key in, if the policy names one and this work has none yet.
    #[inline]
    pub fn wants_key<'p>(&self, policy: &'p Policy) -> Option<&'p str> {
        policy.idempotency_header().filter(|_| self.has_effect(policy) && !self.keyed)
    }

    /// Whether it changes something, even if doing so twice is harmless.
    #[inline]
    pub fn has_effect(&self, policy: &Policy) -> bool {
        !self.idempotent_method || !self.is_idempotent(policy)
    }

    /// Whether doing it again, after it succeeded, would repeat an effect.
    pub fn is_write(&self, policy: &Policy) -> bool {
        !self.is_idempotent(policy) && !self.is_settled_by_response(policy)
    }

    /// Whether a response, whatever it says, allows it to be done again.
    pub(crate) fn is_settled_by_response(&self, policy: &Policy) -> bool {
        self.repeatable_if_answered && self.marked.or(policy.idempotent()).is_none()
    }

    /// Whether it may have taken effect although it ended in this failure.
    pub fn may_be_applied(&self, policy: &Policy, failure: &Failure) -> bool {
        let is_answered = match failure.cause {
            Cause::Status(_) | Cause::Unmet => true,
            Cause::Kind(Kind::Malformed | Kind::Empty) => failure.sent == Sent::Yes,
            _ => false,
        };
        match failure.cause {
            _ if failure.after_delivery => true,
            // The answer may be the gateway's own, for one that it lost.
            _ if failure.hints.gateway.is_some_and(|it| it.applied == Applied::Maybe) => true,
            _ if failure.sent == Sent::No => false,
            _ if is_answered && self.is_settled_by_response(policy) => false,
            Cause::Status(status) => !is_turned_away(status, &failure.hints),
            Cause::Database(code) => code.may_hide_write(),
            Cause::Kind(kind) => !matches!(kind, Kind::Throttled | Kind::Conflict),
            _ => true,
        }
    }
}

/// Whether a write's own response shows that it was not carried out.
pub(crate) fn is_turned_away(status: u16, hints: &Hints) -> bool {
    match status {
        _ if hints.partial => false,
        _ if let Some(gateway) = hints.gateway => gateway.applied != Applied::Maybe,
        _ if hints.kind == Some(Kind::Throttled) => true,
        // Frameworks send 408 after the handler has run, 409 may be about this very write, and
        // 499 says only that the client left.
        408 | 409 | 499 => false,
        307 | 308 | 400..500 | 529 => true,
        503 => hints.retry_after.is_some(),
        _ => false,
    }
}
