//! An exit's clients and kept-alive connections, which its leases share.

use std::sync::{Arc, OnceLock};

use doggedly_core::Tick;

use crate::client::{ClientOptions, IDLE_TIMEOUT, Via};
use crate::proxy::address::{Exit, Scheme};
use crate::proxy::roster::Target;

/// About so many pairs of exit and host keep their connections. The HTTP library limits idle
/// connections per host only, so a list of 100,000 hosts would use up the sockets.
const KEPT_PAIRS: usize = 512;

pub(super) struct Handle {
    pub exit: Exit,
    pub label: String,
    keeping: OnceLock<reqwest::Client>,
    closing: OnceLock<reqwest::Client>,
}

impl Handle {
    pub fn client(&self, options: &ClientOptions, keep_alive: bool) -> &reqwest::Client {
        let slot = if keep_alive { &self.keeping } else { &self.closing };
        slot.get_or_init(|| {
            let mut proxy = self.exit.proxy.clone();
            // Looking names up here would be traffic that goes direct.
            if proxy.scheme == Scheme::Socks5 {
                proxy.scheme = Scheme::Socks5h;
            }
            let via = Via::Proxy(proxy.url().parse().expect("a proxy's parts were checked"));
            let options = ClientOptions { via, ..options.clone() };
            let built =
                if keep_alive { options.build() } else { options.build_without_keep_alive() };
            built.expect("the same options built a client when the pool was opened")
        })
    }
}

/// An exit that has been used, and the hosts to which it keeps connections.
pub(super) struct OpenExit {
    pub handle: Arc<Handle>,
    kept: Vec<(Target, Tick)>,
}

impl OpenExit {
    pub fn new(exit: Exit) -> Self {
        let (label, keeping, closing) = (exit.proxy.label(), OnceLock::new(), OnceLock::new());
        Self { handle: Arc::new(Handle { exit, label, keeping, closing }), kept: Vec::new() }
    }

    /// Whether its connection to `target` is to stay open, when it is one of so many `exits`.
    pub fn keeps(&mut self, now: Tick, target: &Target, exits: usize) -> bool {
        if let Some((_, used)) = self.kept.iter_mut().find(|(kept, _)| kept == target) {
            *used = now;
            return true;
        }
        self.kept.retain(|(_, used)| now - *used < IDLE_TIMEOUT);
        let room = self.kept.len() < (KEPT_PAIRS / exits.max(1)).clamp(2, 64);
        self.kept.extend(room.then(|| (target.clone(), now)));
        room
    }
}
