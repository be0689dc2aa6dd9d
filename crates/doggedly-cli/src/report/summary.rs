//! What a log adds up to. The chains share no statistic.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use serde::Serialize;
use serde_json::{Map, Value};

use super::endpoints::Endpoints;
use super::read::Try;
use super::tally::{Tally, entry};
use super::timeline::Timeline;

pub const EXTRACTION: &str = "extraction";

/// Values shown for one filter.
const MAX_FILTER_VALUES: usize = 20;

#[derive(Default)]
pub struct Summary {
    pub target: Chain,
    pub extraction: Chain,
    /// The earliest and the latest try.
    pub period: Option<(Timestamp, Timestamp)>,
}

impl Summary {
    pub fn add(&mut self, record: &Try) {
        let (first, last) = self.period.unwrap_or((record.time, record.time));
        self.period = Some((first.min(record.time), last.max(record.time)));
        if record.chain == EXTRACTION {
            self.extraction.add(record);
            self.extraction.add_filters(record);
        } else {
            self.target.add(record);
        }
    }

    /// The chains that saw a try, by name.
    pub fn chains(&self) -> impl Iterator<Item = (&'static str, &Chain)> {
        let both = [("target", &self.target), (EXTRACTION, &self.extraction)];
        both.into_iter()
            .filter(|(_, chain)| !chain.endpoints.tallies.is_empty())
    }
}

#[derive(Default)]
pub struct Chain {
    pub endpoints: Endpoints,
    pub timeline: Timeline,
    pub filters: BTreeMap<String, BTreeSet<String>>,
    pub proxies: BTreeMap<String, Traffic>,
    pub regions: BTreeMap<String, Traffic>,
}

/// The tries that went through one proxy or region.
#[derive(Default, Serialize)]
pub struct Traffic {
    pub requests: u64,
    pub done: u64,
}

impl Chain {
    fn add(&mut self, record: &Try) {
        self.endpoints.add(record);
        self.timeline.add(record);
        for (breakdown, name) in [
            (&mut self.proxies, &record.proxy),
            (&mut self.regions, &record.region),
        ] {
            if let Some(name) = name {
                let traffic = entry(breakdown, &name.0);
                traffic.requests += 1;
                traffic.done += u64::from(record.final_state == "done");
            }
        }
    }

    fn add_filters(&mut self, record: &Try) {
        let filters = record
            .filters
            .and_then(|raw| serde_json::from_str::<Map<_, _>>(raw.get()).ok());
        for (name, value) in filters.unwrap_or_default() {
            let values = entry(&mut self.filters, &name);
            if values.len() < MAX_FILTER_VALUES {
                values.insert(match value {
                    Value::String(text) => text,
                    other => other.to_string(),
                });
            }
        }
    }

    pub fn total(&self) -> Tally {
        let mut total = Tally::default();
        self.endpoints
            .tallies
            .values()
            .for_each(|tally| total.merge(tally));
        total
    }

    /// The endpoints, the busiest first.
    pub fn endpoints(&self) -> Vec<(&String, &Tally)> {
        let mut endpoints: Vec<_> = self.endpoints.tallies.iter().collect();
        endpoints.sort_by_key(|(_, tally)| std::cmp::Reverse(tally.requests));
        endpoints
    }
}
