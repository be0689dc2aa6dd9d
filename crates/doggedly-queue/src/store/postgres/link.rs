//! A connection that comes back when it is lost.

use std::thread;
use std::time::{Duration, Instant};

use super::address::Address;
use super::fault::{Fault, Outcome};
use super::session::Session;
use crate::store::GiveUp;

const FIRST_WAIT: Duration = Duration::from_millis(50);
const LONGEST_WAIT: Duration = Duration::from_millis(500);

pub(super) struct Link {
    address: Address,
    session: Option<Session>,
    reconnected: Option<Instant>,
    give_up: GiveUp,
}

impl Link {
    /// Tries once, so that a wrong URL is reported at once.
    pub fn open(url: &str, give_up: GiveUp) -> Outcome<Self> {
        let address = Address::parse(url).map_err(Fault::Other)?;
        let session = Some(Session::connect(address.clone(), give_up.clone())?);
        Ok(Self { address, session, reconnected: None, give_up })
    }

    /// Runs `body`, and again on a new connection while the server is away, for up to `patience`.
    /// An earlier run may have taken effect.
    pub fn retrying<T>(
        &mut self,
        patience: Duration,
        mut body: impl FnMut(&Session) -> Outcome<T>,
    ) -> Outcome<T> {
        let (mut first_failure, mut wait) = (None, Duration::ZERO);
        loop {
            let fault = match self.session().and_then(&mut body) {
                Err(fault) if fault.is_passing() => fault,
                outcome => return outcome,
            };
            self.session = None;
            let away = first_failure.get_or_insert_with(Instant::now).elapsed();
            if away >= patience || self.give_up.is_set() {
                return Err(fault);
            }
            thread::sleep(wait);
            wait = (wait * 2).clamp(FIRST_WAIT, LONGEST_WAIT);
        }
    }

    /// A connection that has just answered, for work that cannot be repeated.
    pub fn checked(&mut self, patience: Duration) -> Outcome<&Session> {
        self.retrying(patience, |session| session.run("SELECT"))?;
        self.session()
    }

    fn session(&mut self) -> Outcome<&Session> {
        let session = match self.session.take() {
            Some(session) => session,
            None => {
                let session = Session::connect(self.address.clone(), self.give_up.clone())?;
                self.reconnected = Some(Instant::now());
                session
            }
        };
        Ok(self.session.insert(session))
    }

    pub fn reconnected_within(&self, span: Duration) -> bool {
        self.session.is_none() || self.reconnected.is_some_and(|at| at.elapsed() < span)
    }
}
