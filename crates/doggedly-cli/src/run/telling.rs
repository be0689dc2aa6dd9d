//! What stderr and the log are told of a try.

use std::io;
use std::time::{Duration, SystemTime};

use doggedly_core::{FinalState, Kind, Next, Reason, Record};
use nix::sys::signal::Signal;

use super::processes::Ending;
use super::{Run, Tried};
use crate::common::progress::say;
use crate::common::words;

impl Run<'_> {
    /// Puts a try on record. It has a verdict if it failed.
    pub(super) fn tell(&self, tried: &Tried, verdict: Option<(Kind, Next)>) -> io::Result<()> {
        if let Some(message) =
            self.message(tried, verdict.map(|(_, next)| next)).filter(|_| !self.args.quiet)
        {
            say(&message);
        }
        let Some((log, id)) = &self.log else {
            return Ok(());
        };
        let (final_state, wait) = match verdict {
            None => (FinalState::Done, Duration::ZERO),
            Some((_, Next::Retry { wait })) => (FinalState::Retry, wait),
            Some((_, Next::Stop(reason))) => (FinalState::Stopped(reason), Duration::ZERO),
        };
        log.write(&Record {
            time: SystemTime::now(),
            request_id: id.into(),
            endpoint: (&self.name).into(),
            error_type: verdict.map(|(kind, _)| kind),
            attempt: tried.number,
            wait_ms: wait.as_millis() as u64,
            elapsed_ms: tried.elapsed.as_millis() as u64,
            final_state,
            ..Record::default()
        });
        log.flush()
    }

    fn message(&self, tried: &Tried, next: Option<Next>) -> Option<String> {
        let Tried { number, obstacle, .. } = tried;
        let Some(next) = next else {
            return (*number > 1).then(|| format!("{} succeeded on try {number}", self.name));
        };
        let happened = match tried.ending {
            Ending::Exited(status) => format!("exited with {status}"),
            Ending::Killed(number) => match Signal::try_from(number) {
                Ok(signal) => format!("was killed by {signal}"),
                Err(_) => format!("was killed by signal {number}"),
            },
            Ending::TimedOut => format!("timed out after {}", words::duration(tried.elapsed)),
        };
        let follows = match (next, obstacle) {
            (Next::Stop(Reason::Cancelled), _) => return None,
            _ if tried.unread => return None,
            (Next::Retry { wait }, _) => format!("trying again in {}", words::duration(wait)),
            (Next::Stop(Reason::Unsafe), Some(obstacle)) => {
                format!("no retry (unsafe): {obstacle}")
            }
            (Next::Stop(reason @ (Reason::Permanent | Reason::Unsafe)), _) => {
                format!("no retry ({reason})")
            }
            (Next::Stop(reason), _) => format!("giving up ({reason})"),
        };
        Some(format!("{} {happened} on try {number}; {follows}", self.name))
    }
}
