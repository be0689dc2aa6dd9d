//! What a driver observed. Nothing here is a decision.

use std::time::Duration;

use crate::{Applied, DatabaseCode, GatewayStop, Hints, Kind, Policy, Reason, Work};

/// Whether a request left this machine.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sent {
    /// It provably never reached the upstream.
    No,
    /// It may have.
    Maybe,
    /// It did: at least the start of a response came.
    Yes,
}

/// What ended an attempt.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Cause {
    /// An error whose kind is plain from its type, such as a timeout or a refused connection.
    Kind(Kind),
    /// An HTTP status.
    Status(u16),
    /// An error from a database.
    Database(DatabaseCode),
    /// A link to a database was lost, and a `COMMIT` may have been on its way.
    UnknownCommit,
    /// The call worked, but its result is not yet the one the caller is waiting for.
    Unmet,
}

impl Cause {
    /// Whether a write that nobody watched may have been applied, or may still be.
    pub(crate) fn may_hide_write(self) -> bool {
        self == Self::UnknownCommit || matches!(self, Self::Database(code) if code.may_hide_write())
    }
}

/// What was observed of one failed attempt. The policy decides what follows from it.
///
/// ```
/// # use doggedly_core as doggedly;
/// use std::time::Duration;
/// use doggedly::{Failure, Kind, Sent};
///
/// let refused = Failure::of(Kind::Connection).with_sent(Sent::No);
/// let limited = Failure::status(429).with_retry_after(Duration::from_secs(3));
/// assert_eq!((refused.http_status(), limited.http_status()), (None, Some(429)));
/// ```
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Failure {
    /// What ended it.
    pub cause: Cause,
    /// Whether the request left.
    pub sent: Sent,
    /// The server said that it was closing the connection or the stream without having taken the
    /// request. That is routine in HTTP/2, and spends no attempt.
    #[doc(hidden)]
    pub unprocessed: bool,
    /// What the response said about coming back.
    #[doc(hidden)]
    pub hints: Hints,
    /// The caller's own rule on whether this is worth another attempt. It never overrides `unsafe`.
    #[doc(hidden)]
    pub wanted: Option<bool>,
    /// The work itself asked for another attempt, with `Again`. That goes before the caller's rule.
    #[doc(hidden)]
    pub asked: bool,
    /// The caller's own wait after it, in place of the policy's. `Retry-After` is still the floor.
    #[doc(hidden)]
    pub wait: Option<Duration>,
    /// The request that failed, where only the error tells, or where a redirect changed it.
    #[doc(hidden)]
    pub work: Option<Work>,
    /// An earlier step of this attempt was delivered, such as the POST that a redirect answered,
    /// and another attempt would repeat that step too.
    #[doc(hidden)]
    pub after_delivery: bool,
    /// An inner policy gave up on this failure, so that retrying it here would multiply the
    /// attempts.
    #[doc(hidden)]
    pub gave_up: Option<Reason>,
}

impl Failure {
    /// A failure with no hints and no rule of the caller's.
    pub fn new(cause: Cause, sent: Sent) -> Self {
        Self {
            cause,
            sent,
            unprocessed: false,
            hints: Hints::default(),
            wanted: None,
            asked: false,
            wait: None,
            work: None,
            after_delivery: false,
            gave_up: None,
        }
    }

    /// An error of a known kind. Failures to connect never left; anything else may have.
    pub fn of(kind: Kind) -> Self {
        let unsent = matches!(kind, Kind::ConnectTimeout | Kind::Tls | Kind::ProxyAuth);
        Self::new(Cause::Kind(kind), if unsent { Sent::No } else { Sent::Maybe })
    }

    /// A response with this HTTP status.
    pub fn status(status: u16) -> Self {
        Self::new(Cause::Status(status), Sent::Yes)
    }

    /// A request that was refused with HTTP/2's `GOAWAY` or `REFUSED_STREAM`.
    #[doc(hidden)]
    pub fn unprocessed() -> Self {
        Self { unprocessed: true, ..Self::of(Kind::Connection).with_sent(Sent::No) }
    }

    /// An error from a database.
    pub fn database(code: DatabaseCode) -> Self {
        Self::new(Cause::Database(code), Sent::Yes)
    }

    /// A result that the caller is not yet content with.
    #[doc(hidden)]
    pub fn unmet() -> Self {
        Self::new(Cause::Unmet, Sent::Yes)
    }

    /// Says whether the request left.
    #[must_use]
    pub fn with_sent(self, sent: Sent) -> Self {
        Self { sent, ..self }
    }

    /// Asks that the next attempt come no sooner than this, as `Retry-After` does.
    #[must_use]
    pub fn with_retry_after(self, wait: Duration) -> Self {
        self.with_hints(Hints { retry_after: Some(wait), ..self.hints })
    }

    /// Adds what the response said about coming back.
    #[must_use]
    #[doc(hidden)]
    pub fn with_hints(self, hints: Hints) -> Self {
        Self { hints, ..self }
    }

    /// Says whether it is worth another attempt, whatever its kind. It never overrides `unsafe`.
    #[must_use]
    pub fn with_wanted(self, wanted: bool) -> Self {
        Self { wanted: Some(wanted), ..self }
    }

    /// Says which request failed.
    #[must_use]
    #[doc(hidden)]
    pub fn with_work(self, work: Work) -> Self {
        Self { work: Some(work), ..self }
    }

    /// Says that an earlier step of this attempt was delivered.
    #[must_use]
    #[doc(hidden)]
    pub fn with_earlier_delivery(self) -> Self {
        Self { after_delivery: true, ..self }
    }

    /// Says that an inner policy gave up on it, and why.
    #[must_use]
    #[doc(hidden)]
    pub fn with_gave_up(self, reason: Reason) -> Self {
        Self { gave_up: Some(reason), ..self }
    }

    /// As a job takes it. A gateway forbids retries so that calls do not multiply its attempts, but
    /// a job is there to outlast what the gateway could not.
    #[must_use]
    #[doc(hidden)]
    pub fn for_job(mut self) -> Self {
        if let Some(gateway) = self.hints.gateway.filter(|it| it.stop != GatewayStop::Permanent) {
            self.hints.should_retry = None;
            if gateway.applied == Applied::Unsent {
                self.sent = Sent::No;
            }
        }
        self
    }

    /// Its kind under this policy.
    #[doc(hidden)]
    pub fn kind(&self, policy: &Policy) -> Kind {
        crate::classify::read(policy, self.work.unwrap_or_default(), self).kind
    }

    /// What it says about the upstream under this policy.
    #[doc(hidden)]
    pub fn evidence(&self, policy: &Policy) -> crate::guards::Evidence {
        crate::classify::read(policy, self.work.unwrap_or_default(), self).evidence
    }

    /// The HTTP status, if that is the cause.
    pub fn http_status(&self) -> Option<u16> {
        match self.cause {
            Cause::Status(status) => Some(status),
            _ => None,
        }
    }
}
