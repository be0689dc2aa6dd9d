//! The ways in which services write a wait, a reset or a count.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use jiff::Timestamp;
use jiff::fmt::{rfc2822, strtime};
use jiff::tz::Offset;

use super::table::Unit;

const SECOND: Duration = Duration::from_secs(1);

/// A number this large is a moment (September 2001 or later), not a span of 31 years.
const EPOCH_SECONDS: Duration = Duration::from_secs(1_000_000_000);
const EPOCH_MILLISECONDS: Duration = Duration::from_secs(1_000_000_000_000);

/// Dates that neither mail nor ISO 8601 knows, after their weekday: HTTP's two obsolete forms, a
/// cookie's, and JavaScript's `toString`. One that names no offset is in UTC.
const DATE_FORMATS: &[&str] = &[
    "%d-%b-%y %T GMT",
    "%b %e %T %Y",
    "%d-%b-%Y %T GMT",
    "%b %d %Y %T GMT%z",
    "%d %b %Y %T",
    "%F %T UTC",
];

/// A span, or a moment since the epoch.
enum Time {
    In(Duration),
    At(Duration),
}

/// The time to wait. A moment needs `sent`, and gives nothing once it has passed.
pub(super) fn wait(value: &str, unit: Unit, sent: Option<SystemTime>) -> Option<Duration> {
    let one = |value: &str| match unit {
        Unit::Milliseconds => seconds(value).map(thousandth),
        Unit::Seconds => match time(value)? {
            Time::In(span) => Some(span),
            Time::At(at) => at.checked_sub(sent?.duration_since(UNIX_EPOCH).ok()?),
        },
    };
    // Clients join repeated headers with commas. A date that is split there only loses its weekday.
    value.split(',').filter_map(|part| one(part.trim())).max()
}

/// The time until a reset, and whether that is a moment in whole seconds. Those may have been rounded
/// down, which is made up for.
pub(super) fn reset(value: &str, sent: SystemTime) -> Option<(Duration, bool)> {
    match time(value)? {
        _ if value == "0" => Some((SECOND, false)),
        Time::In(span) => Some((span, false)),
        Time::At(at) => {
            let whole = at.subsec_nanos() == 0 && !value.contains('.');
            let at = if whole { at.saturating_add(SECOND) } else { at };
            Some((at.checked_sub(sent.duration_since(UNIX_EPOCH).ok()?)?, whole))
        }
    }
}

/// The longest wait in Meta's `X-Business-Use-Case-Usage`. Zero stands for none.
pub(super) fn meta_wait(value: &str) -> Option<Duration> {
    let minutes = value.split("\"estimated_time_to_regain_access\":").skip(1).filter_map(|rest| {
        seconds(rest.split([',', '}']).next()?.trim()).filter(|minutes| !minutes.is_zero())
    });
    minutes.max().map(|minutes| minutes.saturating_mul(60))
}

fn time(value: &str) -> Option<Time> {
    match seconds(value) {
        Some(span) if span < EPOCH_SECONDS => Some(Time::In(span)),
        Some(at) if at < EPOCH_MILLISECONDS => Some(Time::At(at)),
        Some(at) => Some(Time::At(thousandth(at))),
        None => span(value)
            .map(Time::In)
            .or_else(|| date(value)?.duration_since(UNIX_EPOCH).ok().map(Time::At)),
    }
}

/// A span with its unit, such as `6m0s` or `20 seconds`.
pub(super) fn span(value: &str) -> Option<Duration> {
    // Lower case first: to humantime, `1M` is a month.
    humantime::parse_duration(&value.to_ascii_lowercase()).ok()
}

pub(super) fn date(value: &str) -> Option<SystemTime> {
    // The weekday adds nothing, and may be wrong. So may a zone's name in brackets.
    let is_weekday = |word: &str| {
        let days = ["mon", "tue", "wed", "thu", "fri", "sat", "sun"];
        word.get(..3).is_some_and(|start| days.iter().any(|day| day.eq_ignore_ascii_case(start)))
    };
    let value =
        value.split_once(' ').filter(|(first, _)| is_weekday(first)).map_or(value, |it| it.1);
    let value = value.split('(').next()?.trim();
    let in_utc = |civil| Offset::UTC.to_timestamp(civil).ok();
    let by_format = |format: &&str| {
        let parts = strtime::parse(format, value).ok()?;
        parts.offset().unwrap_or(Offset::UTC).to_timestamp(parts.to_datetime().ok()?).ok()
    };
    let at = (rfc2822::DateTimeParser::new().parse_timestamp(value).ok())
        .or_else(|| DATE_FORMATS.iter().find_map(by_format))
        .or_else(|| value.parse::<Timestamp>().ok())
        .or_else(|| in_utc(value.parse().ok()?))?;
    UNIX_EPOCH.checked_add(at.as_duration().try_into().ok()?)
}

/// An unsigned decimal number of seconds, saturating, and rounded up to a nanosecond.
fn seconds(value: &str) -> Option<Duration> {
    let (whole, fraction) = value.split_once('.').unwrap_or((value, "0"));
    let digits = |text: &str| !text.is_empty() && text.bytes().all(|b| b.is_ascii_digit());
    if !digits(whole) || !digits(fraction) {
        return None;
    }
    let (nanos, finer) = fraction.split_at(fraction.len().min(9));
    let nanos = nanos.parse::<u64>().ok()? * 10_u64.pow(9 - nanos.len() as u32);
    let nanos = nanos + u64::from(finer.bytes().any(|b| b != b'0'));
    let whole = Duration::from_secs(whole.parse().unwrap_or(u64::MAX));
    Some(whole.saturating_add(Duration::from_nanos(nanos)))
}

fn thousandth(span: Duration) -> Duration {
    span.saturating_add(Duration::from_nanos(999)) / 1000
}

/// Requests or tokens. Some services count in fractions (`598.0`).
pub(super) fn count(value: &str) -> Option<u64> {
    seconds(value).map(|number| number.as_secs())
}
