//! Reading a response's headers by the table.

use std::cmp::Reverse;
use std::hash::{DefaultHasher, Hasher};
use std::num::NonZeroU32;
use std::time::{Duration, SystemTime};

use super::table::{FAMILIES, HEADERS, Header, Unit};
use super::{Allowance, Bucket, GatewayReport, Hints, values};

/// Longer header values are ignored, so that reading a response takes bounded time.
const LONGEST_VALUE: usize = 4096;

/// Returns what the headers say, whatever the status, and the error's code if one holds it.
pub(super) fn read<N: AsRef<str>, V: AsRef<[u8]>>(
    status: u16,
    headers: impl IntoIterator<Item = (N, V)>,
    now: SystemTime,
) -> (Hints, Option<String>) {
    // `Date` is on nearly every response, and is only worth parsing beside another field.
    let mut date = None;
    let mut fields = Vec::new();
    for (name, value) in headers {
        if name.as_ref().eq_ignore_ascii_case("date") {
            date = Some(value);
        } else if let Some(field) = Field::named(name.as_ref()) {
            fields.push((field, value));
        }
    }
    let may_be_refusal = matches!(status, 403 | 429);
    if fields.is_empty() && !may_be_refusal {
        return (Hints::default(), None);
    }
    let sent = date.and_then(|date| values::date(text(date.as_ref())?)).unwrap_or(now);
    // `Date` is rounded down, which would add up to a second to each window. A wait is never cut.
    let agrees = now.duration_since(sent).is_ok_and(|ahead| ahead < Duration::from_secs(1));
    let exact = if agrees { now } else { sent };
    let mut found = Found { status, ..Found::default() };
    found.hints.sent_at = may_be_refusal.then_some(sent);
    for (field, value) in &fields {
        if let Some(value) = text(value.as_ref()) {
            found.take(*field, value, if let Field::Reset(_) = field { exact } else { sent });
        }
    }
    found.finish()
}

impl Hints {
    /// Whether a header's name has one of the stems that all patterns hold. That spares everyday
    /// headers the walk through the table.
    #[inline]
    pub(crate) fn may_be_in(name: &[u8]) -> bool {
        name.array_windows().any(|letters| {
            matches!(
                &(u32::from_le_bytes(*letters) | 0x2020_2020).to_le_bytes(),
                b"rate" | b"retr" | b"erro" | b"usag" | b"reas" | b"appl" | b"kind"
            )
        })
    }
}

#[derive(Clone, Copy)]
enum Field {
    Single(Header),
    /// These three hold the index of their family.
    Limit(usize),
    Remaining(usize),
    Reset(usize),
}

impl Field {
    fn named(name: &str) -> Option<Field> {
        if !Hints::may_be_in(name.as_bytes()) {
            return None;
        }
        let single = HEADERS.iter().find(|(pattern, _)| starred(pattern, name).is_some());
        single.map(|(_, header)| Field::Single(*header)).or_else(|| {
            FAMILIES.iter().enumerate().find_map(|(index, family)| {
                let word = starred(family.pattern, name)?;
                let parts = [
                    ("limit", Field::Limit(index)),
                    ("remaining", Field::Remaining(index)),
                    ("reset", Field::Reset(index)),
                ];
                parts.into_iter().find(|part| part.0.eq_ignore_ascii_case(word)).map(|part| part.1)
            })
        })
    }
}

/// What the pattern's star stands for in `name`, if the pattern matches.
fn starred<'n>(pattern: &str, name: &'n str) -> Option<&'n str> {
    let Some((before, after)) = pattern.split_once('*') else {
        return pattern.eq_ignore_ascii_case(name).then_some("");
    };
    let (start, rest) = name.split_at_checked(before.len())?;
    let (middle, end) = rest.split_at_checked(rest.len().checked_sub(after.len())?)?;
    (start.eq_ignore_ascii_case(before) && end.eq_ignore_ascii_case(after)).then_some(middle)
}

/// The fields of one response, gathered in whatever order they came.
#[derive(Default)]
struct Found<'v> {
    status: u16,
    hints: Hints,
    error_code: Option<String>,
    gateway_reason: Option<&'v str>,
    gateway_applied: Option<&'v str>,
    /// It goes before a wait in seconds, which is the same one rounded up.
    exact_wait: Option<Duration>,
    reset_after: Option<(Duration, bool)>,
    limit: [Option<u64>; FAMILIES.len()],
    remaining: [Option<u64>; FAMILIES.len()],
    reset: [Option<(Duration, bool)>; FAMILIES.len()],
}

impl<'v> Found<'v> {
    fn take(&mut self, field: Field, value: &'v str, sent: SystemTime) {
        match field {
            Field::Limit(family) => self.limit[family] = values::count(value),
            Field::Remaining(family) => self.remaining[family] = values::count(value),
            Field::Reset(family) => self.reset[family] = values::reset(value, sent),
            Field::Single(Header::Wait(unit)) => {
                let longest = match unit {
                    Unit::Seconds => &mut self.hints.header_wait,
                    Unit::Milliseconds => &mut self.exact_wait,
                };
                *longest = values::wait(value, unit, Some(sent)).max(*longest);
            }
            Field::Single(Header::ShouldRetry) => {
                self.hints.should_retry = value.to_ascii_lowercase().parse().ok();
            }
            Field::Single(Header::ErrorCode) => self.error_code = Some(value.to_owned()),
            Field::Single(Header::GatewayReason) => self.gateway_reason = Some(value),
            Field::Single(Header::GatewayApplied) => self.gateway_applied = Some(value),
            Field::Single(Header::GatewayKind) => self.hints.kind = value.parse().ok(),
            Field::Single(Header::RateLimit) => self.take_structured(value),
            Field::Single(Header::ResetAfter(Unit::Seconds)) => {
                self.reset_after = values::reset(value, sent)
            }
            Field::Single(Header::ResetAfter(unit)) => {
                self.reset_after = values::wait(value, unit, None).map(|wait| (wait, false))
            }
            Field::Single(Header::Limit) => self.take(Field::Limit(0), value, sent),
            Field::Single(Header::Remaining) => self.take(Field::Remaining(0), value, sent),
            Field::Single(Header::ResetIfRefused) if self.status == 429 => {
                self.take(Field::Single(Header::Wait(Unit::Seconds)), value, sent)
            }
            Field::Single(Header::ResetIfRefused) => {}
            // It comes with successes too, which need not pay for reading it.
            Field::Single(Header::MetaUsage) if self.status < 400 => {}
            Field::Single(Header::MetaUsage) => {
                self.hints.header_wait = values::meta_wait(value).max(self.hints.header_wait)
            }
            Field::Single(Header::Bucket { per_resource }) => {
                let mut hasher = DefaultHasher::new();
                hasher.write(value.as_bytes());
                self.hints.bucket = Some(Bucket { name: hasher.finish() as u16, per_resource });
            }
        }
    }

    /// `"name";r=0;t=12`, or the earlier drafts' `limit=10, remaining=0, reset=12`.
    fn take_structured(&mut self, value: &str) {
        let number = |item: &sfv::BareItem| u64::try_from(i64::from(item.as_integer()?)).ok();
        let limit = |remaining: Option<&sfv::BareItem>, reset: Option<&sfv::BareItem>| {
            let reset = Duration::from_secs(number(reset?)?.max(1));
            Some(Allowance { remaining: number(remaining?)?, reset, ..Allowance::default() })
        };
        fn item(entry: &sfv::ListEntry) -> Option<&sfv::Item> {
            match entry {
                sfv::ListEntry::Item(item) => Some(item),
                sfv::ListEntry::InnerList(_) => None,
            }
        }
        if let Ok(list) = sfv::Parser::new(value).parse::<sfv::List>() {
            for item in list.iter().filter_map(item) {
                self.announce(limit(item.params.get("r"), item.params.get("t")), false);
            }
        } else if let Ok(members) = sfv::Parser::new(value).parse::<sfv::Dictionary>() {
            let member = |key: &str| members.get(key).and_then(item).map(|item| &item.bare_item);
            self.announce(limit(member("remaining"), member("reset")), false);
        }
    }

    /// Keeps the tighter of two limits. Tokens of different sorts compare by the share that is left.
    fn announce(&mut self, allowance: Option<Allowance>, tokens: bool) {
        let kept = if tokens { &mut self.hints.tokens } else { &mut self.hints.allowance };
        *kept = kept.iter().copied().chain(allowance).min_by_key(|it| {
            let whole = it.limit.filter(|_| tokens).map_or(1, NonZeroU32::get);
            ((u128::from(it.remaining) << 32) / u128::from(whole), Reverse(it.reset))
        });
    }

    fn finish(mut self) -> (Hints, Option<String>) {
        self.reset[0] = self.reset_after.or(self.reset[0]);
        for (index, family) in FAMILIES.iter().enumerate() {
            let limit = self.limit[index].and_then(|limit| NonZeroU32::new(limit.try_into().ok()?));
            let (found, refills) = (self.remaining[index].zip(self.reset[index]), family.refills);
            let allowance = found.map(|(remaining, (reset, is_rounded))| Allowance {
                remaining,
                reset,
                limit,
                refills,
                is_rounded,
            });
            self.announce(allowance, family.tokens);
        }
        self.hints.header_wait = self.exact_wait.or(self.hints.header_wait);
        self.hints.gateway =
            self.gateway_reason.map(|reason| GatewayReport::read(reason, self.gateway_applied));
        (self.hints, self.error_code)
    }
}

fn text(value: &[u8]) -> Option<&str> {
    str::from_utf8(value.trim_ascii()).ok().filter(|_| value.len() <= LONGEST_VALUE)
}
