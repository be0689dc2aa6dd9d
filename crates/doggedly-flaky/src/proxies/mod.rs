//! A mock proxy provider and local proxies.
//!
//! ```
//! use doggedly_flaky::proxies::{Fleet, Mode};
//!
//! let fleet = Fleet::start();
//! let exit = fleet.add(Some(("ali", "sesame")));
//! assert!(exit.url("socks5").starts_with("socks5://ali:sesame@127.0.0.1:"));
//! exit.set(Mode::Dead);
//! ```

mod fleet;
mod provider;
mod relay;

pub use fleet::{Fleet, MockExit, Mode};
pub use provider::{Offer, Provider};
