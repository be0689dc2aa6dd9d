//! Records as `tracing` events, with the fields of a `--log` line.

use std::time::Duration;

use tracing::Level;

use super::{Detail, Run};
use crate::classify::chain;
use crate::engine::{Chain, FinalState, Next, Tick};
use crate::{Reason, Redactor};

/// The longest error message that is logged.
const MESSAGE: usize = 300;

struct Line<'l> {
    state: FinalState,
    status: Option<u16>,
    wait: Duration,
    ended: Option<Tick>,
    detail: Detail<'l>,
}

#[cold]
pub(super) fn recovered(run: &Run<'_>, now: Tick) {
    let (state, detail) = (FinalState::Done, Detail::default());
    emit(run, &Line { state, status: None, wait: Duration::ZERO, ended: Some(now), detail });
}

pub(super) fn failed(
    run: &Run<'_>,
    status: Option<u16>,
    detail: Detail<'_>,
    next: Next,
    now: Tick,
) {
    let (state, wait) = (next.final_state(), next.wait());
    emit(run, &Line { state, status, wait, ended: Some(now), detail });
}

pub(super) fn refused(run: &Run<'_>, reason: Reason) {
    let (state, detail) = (FinalState::Stopped(reason), Detail::default());
    emit(run, &Line { state, status: None, wait: Duration::ZERO, ended: None, detail });
}

fn emit(run: &Run<'_>, line: &Line<'_>) {
    let slow = run.slow.as_deref();
    let kind = slow.and_then(|slow| slow.kind).filter(|_| line.state != FinalState::Done);
    let elapsed = line.ended.zip(slow.and_then(|slow| slow.began)).map(|(end, start)| end - start);
    let millis = |span: Duration| u64::try_from(span.as_millis()).unwrap_or(u64::MAX);
    let filters = || Some(Redactor::new().filters(run.endpoint)).filter(|it| !it.is_empty());
    // The level must be a constant, and the fields are only worked out if someone listens.
    macro_rules! event {
        ($level:expr, $message:literal) => {
            tracing::event!(
                target: "doggedly",
                $level,
                chain = Chain::Target.as_str(),
                request_id = slow.and_then(|slow| slow.id).map(|id| format!("{id:016x}")),
                endpoint = Some(&*Redactor::new().endpoint(run.endpoint)).filter(|it| !it.is_empty()),
                filters = filters().map(tracing::field::debug),
                upstream = run.upstream.map(|upstream| upstream.name()),
                status = line.status,
                error_type = kind.map(|kind| kind.as_str()),
                attempt = run.call.attempts(),
                wait_ms = millis(line.wait),
                elapsed_ms = elapsed.map(millis),
                final_state = line.state.as_str(),
                error = message(run.endpoint, line.detail),
                $message
            )
        };
    }
    match line.state {
        FinalState::Done => event!(Level::INFO, "recovered"),
        FinalState::Retry => event!(Level::WARN, "retrying"),
        // A 404 or a validation error is the caller's everyday business, and no retry was at stake.
        FinalState::Stopped(Reason::Permanent) if run.call.attempts() == 1 => {
            event!(Level::DEBUG, "not retrying")
        }
        FinalState::Stopped(_) => event!(Level::ERROR, "giving up"),
    }
}

fn message(endpoint: &str, detail: Detail<'_>) -> Option<String> {
    let mut causes: Vec<_> = chain(detail.error?).map(ToString::to_string).collect();
    causes.dedup_by(|inner, outer| outer.ends_with(inner.as_str()));
    let redactor = Redactor::new().with_url(endpoint);
    #[cfg(feature = "http")]
    let redactor = redactor.with_headers(detail.headers.into_iter().flatten());
    Some(redactor.excerpt(causes.join(": ").as_bytes(), MESSAGE))
}
