//! What a log adds up to. The chains share no statistic.

use std::collections::{BTreeMap, BTreeSet};
use std::time::SystemTime;

use doggedly_core::{Chain, FinalState, Record};
use serde::Serialize;

use super::endpoints::Endpoints;
use super::tally::{Tally, entry};
use super::timeline::Timeline;

/// Values shown for one filter.
const MAX_FILTER_VALUES: usize = 20;

#[derive(Default)]
pub struct Summary {
    pub target: Totals,
    pub extraction: Totals,
    /// The earliest and the latest try.
    pub period: Option<(SystemTime, SystemTime)>,
}

impl Summary {
    pub fn add(&mut self, record: &Record) {
        let (first, last) = self.period.unwrap_or((record.time, record.time));
        self.period = Some((first.min(record.time), last.max(record.time)));
        if record.chain == Chain::Extraction {
            self.extraction.add(record);
            self.extraction.add_filters(record);
        } else {
            self.target.add(record);
        }
    }

    /// The chains that saw a try, by name.
    pub fn chains(&self) -> impl Iterator<Item = (Chain, &Totals)> {
        let both = [(Chain::Target, &self.target), (Chain::Extraction, &self.extraction)];
        both.into_iter().filter(|(_, chain)| !chain.endpoints.tallies.is_empty())
    }
}

#[derive(Default)]
pub struct Totals {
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

impl Totals {
    fn add(&mut self, record: &Record) {
        self.endpoints.add(record);
        self.timeline.add(record);
        for (breakdown, name) in
            [(&mut self.proxies, &record.proxy), (&mut self.regions, &record.region)]
        {
            if let Some(name) = name {
                let traffic = entry(breakdown, name);
                traffic.requests += 1;
                traffic.done += u64::from(record.final_state == FinalState::Done);
            }
        }
    }

    fn add_filters(&mut self, record: &Record) {
        for (name, value) in &record.filters {
            let values = entry(&mut self.filters, name);
            if values.len() < MAX_FILTER_VALUES {
                values.insert(value.clone());
            }
        }
    }

    pub fn total(&self) -> Tally {
        let mut total = Tally::default();
        self.endpoints.tallies.values().for_each(|tally| total.merge(tally));
        total
    }

    /// The endpoints, the busiest first.
    pub fn endpoints(&self) -> Vec<(&String, &Tally)> {
        let mut endpoints: Vec<_> = self.endpoints.tallies.iter().collect();
        endpoints.sort_by_key(|(_, tally)| std::cmp::Reverse(tally.requests));
        endpoints
    }
}
