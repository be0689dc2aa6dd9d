//! Groups tries by endpoint, so that a million different URLs still make a short table.

use std::collections::BTreeMap;

use doggedly_core::Record;

use super::tally::{Tally, entry};

const MAX_ENDPOINTS: usize = 100;

/// The deepest path that is told apart.
const MAX_DEPTH: usize = 16;

pub struct Endpoints {
    pub tallies: BTreeMap<String, Tally>,
    /// How many path segments are kept. It shrinks whenever there are too many endpoints.
    depth: usize,
    name: String,
}

impl Default for Endpoints {
    fn default() -> Self {
        Self { tallies: BTreeMap::new(), depth: MAX_DEPTH, name: String::new() }
    }
}

impl Endpoints {
    pub fn add(&mut self, record: &Record) {
        generalise(&record.endpoint, self.depth, &mut self.name);
        if let Some(tally) = self.tallies.get_mut(&self.name) {
            return tally.add(record);
        }
        let full = self.depth == 0 && self.tallies.len() >= MAX_ENDPOINTS;
        entry(&mut self.tallies, if full { "(other hosts)" } else { &self.name }).add(record);
        while self.tallies.len() > MAX_ENDPOINTS && self.depth > 0 {
            self.depth -= 1;
            for (endpoint, tally) in std::mem::take(&mut self.tallies) {
                generalise(&endpoint, self.depth, &mut self.name);
                entry(&mut self.tallies, &self.name).merge(&tally);
            }
        }
    }
}

/// Writes the endpoint with `{id}` for each segment that names one item, and `*` past `depth`.
fn generalise(endpoint: &str, depth: usize, name: &mut String) {
    let endpoint = endpoint.split_once('?').map_or(endpoint, |(path, _)| path);
    let host_starts = endpoint.find("://").map_or(0, |scheme| scheme + 3);
    let mut parts = endpoint[host_starts..].split('/');
    name.clear();
    name.push_str(&endpoint[..host_starts]);
    name.extend(parts.next());
    for (index, segment) in parts.enumerate() {
        name.push('/');
        if index == depth {
            return name.push('*');
        }
        name.push_str(if is_id(segment) { "{id}" } else { segment });
    }
}

/// A number, or a hash or UUID; `v2` and `oauth2` are neither.
fn is_id(segment: &str) -> bool {
    let digits = segment.bytes().filter(u8::is_ascii_digit).count();
    let hexadecimal = || segment.bytes().all(|byte| byte.is_ascii_hexdigit() || byte == b'-');
    digits > 0 && (digits == segment.len() || (segment.len() >= 16 && hexadecimal()))
}
