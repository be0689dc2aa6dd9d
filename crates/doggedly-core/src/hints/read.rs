//! From a response's status, headers and body to its hints.

use std::time::SystemTime;

use super::body::Body;
use super::table::{Envelope, ROWS, Row};
use super::{Hints, events, headers};
use crate::Kind;

impl Hints {
    /// Reads a response's headers, given as pairs in any letter case (`&http::HeaderMap` will do).
    ///
    /// Malformed values are ignored. Dates are measured from the response's own `Date`, so a wrong
    /// local clock does no harm; `now` stands in when there is none, and for a limit's reset if the two agree.
    ///
    /// ```
    /// use std::time::{Duration, SystemTime};
    /// use doggedly_core::{Hints, Kind};
    ///
    /// let body = br#"{"errors": [{"extensions": {"code": "THROTTLED"}}]}"#;
    /// let hints = Hints::parse(200, [("Retry-After", "2")], SystemTime::now()).with_body(200, body);
    /// assert_eq!(hints.kind, Some(Kind::Throttled));
    /// assert_eq!(hints.retry_after, Some(Duration::from_secs(2)));
    /// ```
    pub fn parse<N: AsRef<str>, V: AsRef<[u8]>>(
        status: u16,
        headers: impl IntoIterator<Item = (N, V)>,
        now: SystemTime,
    ) -> Hints {
        let (mut hints, error_code) = headers::read(status, headers, now);
        let is_limiters_own = status < 400 && hints.allowance.is_some();
        if status >= 300 && !is_limiters_own {
            let spent = || hints.reset_if_spent().filter(|_| matches!(status, 403 | 429));
            hints.retry_after = hints.header_wait.or_else(spent);
        }
        if let Some(kind) = hints.kind {
            hints = hints.with_kind(kind);
        }
        match error_code {
            Some(code) => hints.with_error(status, &Body::of_code(&code), ROWS),
            None => hints,
        }
    }

    /// Adds what the start of the body says. With a 2xx status, only GraphQL's `errors` count.
    #[must_use]
    pub fn with_body(self, status: u16, body: &[u8]) -> Hints {
        let body = Body::read(status, body);
        Hints { sent_at: None, ..body.map_or(self, |body| self.with_error(status, &body, ROWS)) }
    }

    /// Adds what a service says in the body of a success.
    pub(crate) fn with_envelope(self, envelope: &Envelope, status: u16, body: &[u8]) -> Hints {
        envelope.open(body).map_or(self, |body| self.with_error(status, &body, envelope.rows))
    }

    /// As [`with_kind`](Self::with_kind) for the user's rule, given the start of the body, which may hold part of a result.
    #[must_use]
    pub fn with_rule(self, kind: Kind, status: u16, body: &[u8]) -> Hints {
        let partial = self.partial || Body::read(status, body).is_some_and(|it| it.is_partial());
        Hints { partial, ..self.with_kind(kind) }
    }

    /// Adds what the end of a whole `text/event-stream` says. An error there makes it a failure.
    #[must_use]
    pub fn with_events(self, stream: &[u8]) -> Hints {
        let Some((status, error)) = events::last_error(stream) else { return self };
        let hints = self.with_body(status, &error);
        let kind = hints.kind.unwrap_or(match status {
            401 | 403 => Kind::Auth,
            429 => Kind::Throttled,
            500.. => Kind::Server,
            _ => Kind::BadRequest,
        });
        Hints { partial: true, ..hints.with_kind(kind) }
    }

    fn with_error(mut self, status: u16, body: &Body, rows: &[Row]) -> Hints {
        let wait_in = |is_refusal| self.header_wait.or_else(|| body.wait(is_refusal, self.sent_at));
        let names_wait = self.retry_after.or_else(|| wait_in(true)).is_some();
        let row = rows.iter().find(|row| row.matches(status, body, names_wait));
        let kind = row.map(|row| row.kind).or(self.kind);
        if kind.is_some() || status >= 400 {
            let is_refusal = kind.map_or(status == 429, |kind| kind == Kind::Throttled);
            self.retry_after = wait_in(is_refusal).or(self.retry_after);
        }
        let Some(row) = row else { return self };
        let hints = self.with_kind(row.kind);
        Hints { retry_after: hints.retry_after.or(row.wait), partial: body.is_partial(), ..hints }
    }
}
