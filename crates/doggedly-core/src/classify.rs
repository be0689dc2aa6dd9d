//! From what was observed to its kind, and whether it is worth another attempt.

use crate::guards::Evidence;
use crate::hints::TRANSIENT;
use crate::{Cause, Failure, Hints, Kind, Policy, Work};

/// The engine's reading of one failure.
pub(crate) struct Reading {
    pub kind: Kind,
    pub worth_retrying: bool,
    /// The failure is of a sort that often comes after the work was done.
    pub probably_done: bool,
    pub evidence: Evidence,
}

pub(crate) fn read(policy: &Policy, work: Work, failure: &Failure) -> Reading {
    let (kind, transient) = match failure.cause {
        Cause::Kind(kind) => (kind, kind.is_transient()),
        Cause::Status(status) => read_status(policy, work, status, failure),
        Cause::Database(code) => (code.kind(), code.kind().is_transient()),
        Cause::UnknownCommit => (Kind::Connection, true),
        Cause::Unmet => (Kind::Other, true),
    };
    let worth_retrying = failure.wanted.unwrap_or(transient || policy.opts_into(kind));
    let evidence = match kind {
        _ if failure.cause == Cause::Unmet => Evidence::Healthy,
        Kind::Throttled => Evidence::Throttled,
        // A conflict is between callers, and a proxy's fault is not the target's.
        Kind::Conflict | Kind::Proxy | Kind::ProxyAuth => Evidence::None,
        _ if transient || worth_retrying => Evidence::Sick,
        _ => Evidence::None,
    };
    let probably_done = match failure.cause {
        Cause::Status(status) => {
            matches!(status, 408 | 499..) && !matches!(status, 501 | 505 | 511)
        }
        _ => kind.is_transient() || matches!(kind, Kind::Malformed | Kind::Empty),
    };
    Reading { kind, worth_retrying, probably_done, evidence }
}

fn read_status(policy: &Policy, work: Work, status: u16, failure: &Failure) -> (Kind, bool) {
    let hints = &failure.hints;
    if let Some(kind) = hints.kind {
        // A rule does not bring back a status that the policy has left out.
        let left_out = TRANSIENT.contains(&status) && !policy.statuses().contains(&status);
        return (kind, kind.is_transient() && hints.should_retry.unwrap_or(!left_out));
    }
    let says_when = is_throttling_by_its_wait(status, hints);
    let listed = policy.statuses().contains(&status) || says_when || (status == 409 && work.keyed);
    let transient = hints.should_retry.unwrap_or(listed);
    let kind = match status {
        429 => Kind::Throttled,
        500.. => Kind::Server,
        _ if says_when => Kind::Throttled,
        408 if transient => Kind::ReadTimeout,
        409 | 412 if transient => Kind::Conflict,
        _ if transient => Kind::Server,
        401 | 403 => Kind::Auth,
        407 => Kind::ProxyAuth,
        400.. => Kind::BadRequest,
        _ => Kind::Other,
    };
    (kind, transient)
}

/// Whether a status that blames the request is a limit's refusal, because it says when to return.
fn is_throttling_by_its_wait(status: u16, hints: &Hints) -> bool {
    let Some(wait) = hints.retry_after else { return false };
    match status {
        403 | 413 => true,
        // No wait mends credentials, and a 409 or 499 does not show that nothing was done. Varnish
        // puts a wait on each error that it makes itself (`builtin.vcl`), as for a missing page.
        401 | 404 | 405 | 407 | 409 | 410 | 499 => false,
        // A limiter that announces its limit may name a wait on every response.
        400..500 => !TRANSIENT.contains(&status) && !wait.is_zero() && hints.allowance.is_none(),
        _ => false,
    }
}
