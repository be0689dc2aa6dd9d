//! Keeping connections alive for the hosts that are in use, and for no others.

use std::cell::RefCell;
use std::collections::HashMap;
use std::time::Instant;

use url::{Position, Url};
use xxhash_rust::xxh3::xxh3_64;

use crate::client::{ClientError, ClientOptions, IDLE_TIMEOUT};

/// So many hosts are given kept-alive connections from their first request on.
const KEPT_AT_FIRST_SIGHT: usize = 16;
/// So many are in all. The others have to come back soon to earn them.
const KEPT: usize = 256;
const REMEMBERED: usize = 4096;

/// The HTTP library limits idle connections per host only, so a list of 100,000 hosts would use
/// up the sockets. Hosts beyond a few therefore go through a client that keeps none.
pub(super) struct Clients {
    keeping: reqwest::Client,
    closing: reqwest::Client,
    hosts: RefCell<Hosts>,
}

struct Hosts {
    /// When each host with kept connections was last used.
    kept: HashMap<u64, Instant>,
    /// Hosts seen lately, each in the place that its hash gives.
    seen: Vec<u64>,
    swept: Instant,
}

impl Clients {
    pub fn new(options: &ClientOptions) -> Result<Self, ClientError> {
        Ok(Self {
            keeping: options.build()?,
            closing: options.build_without_keep_alive()?,
            hosts: RefCell::new(Hosts {
                kept: HashMap::new(),
                seen: vec![0; REMEMBERED],
                swept: Instant::now(),
            }),
        })
    }

    pub fn for_url(&self, url: &Url, now: Instant) -> &reqwest::Client {
        let host = xxh3_64(url[Position::BeforeHost..Position::AfterPort].as_bytes());
        if self.hosts.borrow_mut().keeps(host, now) { &self.keeping } else { &self.closing }
    }
}

impl Hosts {
    fn keeps(&mut self, host: u64, now: Instant) -> bool {
        if let Some(used) = self.kept.get_mut(&host) {
            *used = now;
            return true;
        }
        if now - self.swept > IDLE_TIMEOUT {
            self.swept = now;
            self.kept.retain(|_, used| now - *used < IDLE_TIMEOUT);
        }
        let came_back = std::mem::replace(&mut self.seen[host as usize % REMEMBERED], host) == host;
        let admitted = self.kept.len() < if came_back { KEPT } else { KEPT_AT_FIRST_SIGHT };
        if admitted {
            self.kept.insert(host, now);
        }
        admitted
    }
}
