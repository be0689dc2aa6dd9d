//! One exit, lent for one request, and whose fault it is if that request fails.

use std::fmt;
use std::sync::Arc;

use doggedly::clock;
use doggedly_core::{Cause, Failure, Kind, Sent};
use http::StatusCode;

use super::Shared;
use super::handle::Handle;
use crate::proxy::address::Proxy;
use crate::proxy::roster::{Ticket, Trouble};

/// Whose doing the end of a request was.
#[derive(Clone, Copy, Debug)]
pub enum Blame {
    /// The target's, for all that is known. Judge it as if there had been no proxy.
    Target,
    /// It never got past the proxy, so it is safe to send again. Give the engine this failure: its
    /// kind is `proxy`, unless other exits cannot reach that target either.
    Proxy(Failure),
    /// The proxy refused the login. Nothing reached the target; send it through another exit.
    Login,
}

/// One exit, lent for one request. Say how that went; dropping the lease says nothing.
pub struct Lease {
    pub(super) shared: Arc<Shared>,
    pub(super) handle: Arc<Handle>,
    pub(super) ticket: Option<Ticket>,
    pub(super) keep_alive: bool,
}

impl Lease {
    /// The proxy. Give its [`url`](Proxy::url) to a client of your own.
    pub fn proxy(&self) -> &Proxy {
        &self.handle.exit.proxy
    }

    /// A name for the exit that is safe to log.
    pub fn label(&self) -> &str {
        &self.handle.label
    }

    /// Where its traffic comes out, if that is known.
    pub fn region(&self) -> Option<&str> {
        self.handle.exit.region.as_deref()
    }

    /// A client that sends everything through this exit and keeps its connections between leases.
    /// It neither retries nor follows redirects.
    pub fn client(&self) -> &reqwest::Client {
        self.handle.client(&self.shared.client, self.keep_alive)
    }

    /// A whole answer came, with this status. A 403 or a 429 shows that the exit works.
    pub fn answered(&mut self, status: StatusCode) -> Blame {
        match status.as_u16() {
            // Inside a tunnel the proxy cannot speak.
            _ if self.tunnelled() => self.worked(),
            407 => return self.report(Trouble::Login, Sent::No),
            500 | 502..=504 => return self.report(Trouble::Broken, Sent::Maybe),
            _ => self.worked(),
        }
        Blame::Target
    }

    /// The request, or the reading of its body, ended in this error.
    pub fn failed(&mut self, error: &reqwest::Error) -> Blame {
        if let Some(status) = error.status() {
            return self.answered(status);
        }
        if error.is_builder() || error.is_redirect() {
            return Blame::Target;
        }
        if !error.is_connect() {
            return self.report(
                if error.is_timeout() { Trouble::Silent } else { Trouble::Broken },
                Sent::Maybe,
            );
        }
        let trouble =
            if self.forwarded() { Trouble::Unreachable } else { handshake_trouble(error) };
        let is_tls = |failure: Failure| failure.cause == Cause::Kind(Kind::Tls);
        match self.report(trouble, Sent::No) {
            // Every exit sees the same certificate, so it is the target's own.
            Blame::Proxy(failure)
                if failure.cause != Cause::Kind(Kind::Proxy)
                    && is_tls(doggedly::reqwest::failure(error)) =>
            {
                Blame::Target
            }
            blame => blame,
        }
    }

    /// The caller's own time limit cut the request short.
    pub fn timed_out(&mut self) -> Blame {
        self.report(Trouble::Silent, Sent::Maybe)
    }

    /// For a client of your own: the exit carried an answer.
    pub fn worked(&mut self) {
        self.finish(Ok(()));
    }

    /// For a client of your own: the request failed in this way. Only a lease's first report counts.
    pub fn report(&mut self, trouble: Trouble, sent: Sent) -> Blame {
        let target_is_likelier = self.finish(Err(trouble));
        let kind = match trouble {
            Trouble::Login => return Blame::Login,
            _ if sent != Sent::No => return Blame::Target,
            _ if !target_is_likelier => Kind::Proxy,
            Trouble::Silent => Kind::ConnectTimeout,
            _ => Kind::Connection,
        };
        Blame::Proxy(Failure::of(kind).with_sent(Sent::No))
    }

    fn finish(&mut self, result: Result<(), Trouble>) -> bool {
        let Some(ticket) = self.ticket.take() else {
            return false;
        };
        let mut state = self.shared.state();
        let target_is_likelier = state.roster.report(clock::now(), ticket, result);
        self.shared.wake(&mut state);
        target_is_likelier
    }

    fn target_tls(&self) -> Option<bool> {
        Some(self.ticket.as_ref()?.target.as_ref()?.tls)
    }

    fn tunnelled(&self) -> bool {
        self.proxy().scheme.is_socks() || self.target_tls() == Some(true)
    }

    /// Whether the only connection that the request needs is the one to the proxy.
    fn forwarded(&self) -> bool {
        !self.proxy().scheme.is_socks() && self.target_tls() == Some(false)
    }
}

/// hyper-util keeps its tunnel and SOCKS errors private, so only their words tell them apart.
fn handshake_trouble(error: &reqwest::Error) -> Trouble {
    let causes =
        std::iter::successors(Some(error as &dyn std::error::Error), |error| error.source());
    let mut causes = causes.map(ToString::to_string);
    let cause = causes
        .find(|cause| cause.starts_with("tunnel error: ") || cause.starts_with("SOCKS error: "));
    let says = |words: &[&str]| {
        cause.as_ref().is_some_and(|cause| words.iter().any(|word| cause.contains(word)))
    };
    if says(&["authorization", "authentication", "credentials"]) {
        Trouble::Login
    } else if says(&["underlying connection"]) {
        Trouble::Unreachable
    } else if error.is_timeout() {
        Trouble::Silent
    } else {
        Trouble::NoRoute
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        if let Some(ticket) = self.ticket.take() {
            let mut state = self.shared.state();
            state.roster.release(ticket);
            self.shared.wake(&mut state);
        }
    }
}

impl fmt::Debug for Lease {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "Lease({})", self.label())
    }
}
