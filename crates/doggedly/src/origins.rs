//! The guards that HTTP integrations keep for each origin.

use std::collections::HashMap;
use std::sync::{Mutex, PoisonError};

use crate::engine::Upstream;

/// How many of the most recently used origins are sure to be remembered.
const GENERATION: usize = 1024;

/// A budget and a pacer for each origin in use. A crawl of a million hosts does not make it grow:
/// an origin is forgotten once more than a thousand others have been used since.
#[derive(Debug)]
pub struct Origins<U = Upstream>(Mutex<[HashMap<Box<str>, U>; 2]>);

impl<U> Default for Origins<U> {
    fn default() -> Self {
        Origins(Mutex::default())
    }
}

impl<U: Clone + From<Upstream>> Origins<U> {
    /// The guards for an origin such as `https://example.com:8443`.
    pub fn get(&self, origin: &str) -> U {
        let mut generations = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let [recent, older] = &mut *generations;
        if let Some(upstream) = recent.get(origin) {
            return upstream.clone();
        }
        let upstream = older.remove(origin).unwrap_or_else(|| Upstream::for_origin(origin).into());
        if recent.len() >= GENERATION {
            *older = std::mem::take(recent);
        }
        recent.insert(origin.into(), upstream.clone());
        upstream
    }
}
