//! Keeping connections alive for the hosts that are in use, and for no others.

use std::cell::RefCell;
use std::time::Instant;

use http::uri::{Authority, Uri};
use hyper_util::client::proxy::matcher::Matcher;
use rustc_hash::FxHashMap;
use xxhash_rust::xxh3::xxh3_64;

use super::exchange::Carrier;
use crate::client::direct::DirectClient;
use crate::client::{ClientError, ClientOptions, IDLE_TIMEOUT};

/// So many hosts are given kept-alive connections from their first request on.
const KEPT_AT_FIRST_SIGHT: usize = 16;
/// So many are in all. The others have to come back soon to earn them.
const KEPT: usize = 256;
const REMEMBERED: usize = 4096;

/// The HTTP library limits idle connections per host only, so a list of 100,000 hosts would use
/// up the sockets. Hosts beyond a few therefore go through a client that keeps none.
pub(super) struct Clients {
    /// Each pair is a client that closes its connections, and one that keeps them.
    direct: [DirectClient; 2],
    proxied: [reqwest::Client; 2],
    /// Which requests the proxy variables apply to. reqwest reads them in the same way.
    environment: Matcher,
    hosts: RefCell<Hosts>,
}

struct Hosts {
    /// When each host with kept connections was last used.
    kept: FxHashMap<u64, Instant>,
    /// Hosts seen lately, each in the place that its hash gives.
    seen: Vec<u64>,
    swept: Instant,
}

impl Clients {
    pub fn new(options: &ClientOptions) -> Result<Self, ClientError> {
        Ok(Self {
            direct: [false, true].map(|keep_alive| DirectClient::new(options, keep_alive)),
            proxied: [options.build_without_keep_alive()?, options.build()?],
            environment: Matcher::from_system(),
            hosts: RefCell::new(Hosts {
                kept: FxHashMap::default(),
                seen: vec![0; REMEMBERED],
                swept: Instant::now(),
            }),
        })
    }

    pub fn for_uri(&self, uri: &Uri, now: Instant) -> Carrier<'_> {
        let host = xxh3_64(uri.authority().map_or("", Authority::as_str).as_bytes());
        let keeps = usize::from(self.hosts.borrow_mut().keeps(host, now));
        match self.environment.intercept(uri) {
            Some(_) => Carrier::Proxied(&self.proxied[keeps]),
            None => Carrier::Direct(&self.direct[keeps]),
        }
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
