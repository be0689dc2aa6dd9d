//! The real engine and scheduler against simulated hosts, in virtual time.
//!
//! ```
//! use doggedly_queue::simulator::Scenario;
//!
//! let scenario = Scenario::from_toml("jobs = 500\n[[host]]\noutages = [{ to = '1m' }]")?;
//! let [default, naive] = &scenario.contenders(Vec::new())?[..] else { unreachable!() };
//! assert_eq!(scenario.run(default, 1).done, 500);
//! assert_eq!(scenario.run(naive, 1).done, 0);
//! # Ok::<(), doggedly_queue::simulator::ScenarioError>(())
//! ```

mod batch;
mod calls;
mod limiter;
mod scenario;
mod trace;
mod world;

use doggedly_core::Policy;
pub use scenario::{BUILT_IN, Scenario, ScenarioError};
pub use trace::{Point, Trace};

/// One way of retrying, to be run through a scenario.
#[derive(Clone, Debug)]
pub struct Contender {
    /// What to call it.
    pub name: String,
    /// Its policy.
    pub policy: Policy,
    /// Whether it is a hand-written loop: no guards, no scheduler and no eye for headers.
    pub naive: bool,
}

impl Scenario {
    /// Runs one contender once. The same seed gives the same trace.
    pub fn run(&self, contender: &Contender, seed: u64) -> Trace {
        if self.clients == scenario::Clients::Batch && !contender.naive {
            batch::run(self, &contender.policy, seed)
        } else {
            calls::run(self, contender, seed)
        }
    }
}
