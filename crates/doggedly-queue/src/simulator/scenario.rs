//! What is simulated, as written in a TOML file.

use std::num::NonZeroU32;
use std::time::Duration;

use doggedly_core::{
    Jitter, ParseError, PolicyError, Rate, Schedule, Settings, parse_duration, parse_share,
};
use serde::de::Error as _;
use serde::{Deserialize, Deserializer};

use super::Contender;

const MOST_JOBS: u32 = 10_000_000;
const MOST_RUNS: u32 = 10_000;

/// The built-in scenarios: each name with its TOML.
pub const BUILT_IN: [(&str, &str); 5] = [
    ("flaky", include_str!("scenarios/flaky.toml")),
    ("outage", include_str!("scenarios/outage.toml")),
    ("rate-limit", include_str!("scenarios/rate-limit.toml")),
    ("contention", include_str!("scenarios/contention.toml")),
    ("metastable", include_str!("scenarios/metastable.toml")),
];

/// A scenario that cannot be read, or makes no sense.
#[derive(Debug, thiserror::Error)]
pub enum ScenarioError {
    /// The TOML is broken, or has an unknown key or a bad value.
    #[error("{}", .0.to_string().trim_end())]
    Toml(#[from] toml::de::Error),
    /// A policy is at fault.
    #[error("policy {0}: {1}")]
    Policy(String, PolicyError),
    /// Values do not fit together, or pass a limit.
    #[error("{0}")]
    Senseless(String),
}

/// Some work, and the hosts that it is sent to.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Scenario {
    /// One line that says what happens.
    #[serde(default)]
    pub about: String,
    /// How many jobs or calls there are. They are dealt to the hosts in turn.
    pub jobs: u32,
    /// How many seeds to take the mean of.
    #[serde(default = "one")]
    pub runs: NonZeroU32,
    #[serde(default)]
    pub(super) clients: Clients,
    pub(super) concurrency: Option<NonZeroU32>,
    #[serde(default, deserialize_with = "some_rate")]
    pub(super) arrivals: Option<Rate>,
    #[serde(default, deserialize_with = "some_rate")]
    pub(super) rate: Option<Rate>,
    #[serde(default, deserialize_with = "duration")]
    pub(super) late_timers: Duration,
    #[serde(rename = "host")]
    pub(super) hosts: Vec<Host>,
    #[serde(default)]
    policy: toml::Table,
    #[serde(default)]
    compare: std::collections::BTreeMap<String, toml::Table>,
    #[serde(default)]
    naive: toml::Table,
}

/// Who does the work.
#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq)]
#[serde(rename_all = "snake_case")]
pub(super) enum Clients {
    /// The scheduler of a batch.
    #[default]
    Batch,
    /// Library calls that share an upstream for each host.
    Shared,
    /// Library calls that share nothing.
    Separate,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub(super) struct Host {
    #[serde(deserialize_with = "duration")]
    pub latency: Duration,
    #[serde(deserialize_with = "share")]
    pub fail: f64,
    #[serde(deserialize_with = "share")]
    pub stray_429: f64,
    #[serde(deserialize_with = "duration")]
    pub stray_retry_after: Duration,
    #[serde(deserialize_with = "some_rate")]
    pub capacity: Option<Rate>,
    pub versioned: bool,
    pub limit: Option<Limit>,
    pub outages: Vec<Outage>,
    pub bad_jobs: Vec<BadJobs>,
}

impl Default for Host {
    fn default() -> Self {
        Self {
            latency: Duration::from_millis(10),
            fail: 0.0,
            stray_429: 0.0,
            stray_retry_after: Duration::ZERO,
            capacity: None,
            versioned: false,
            limit: None,
            outages: Vec::new(),
            bad_jobs: Vec::new(),
        }
    }
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Limit {
    #[serde(deserialize_with = "rate")]
    pub rate: Rate,
    #[serde(default = "one")]
    pub burst: NonZeroU32,
    /// With this, requests are counted in fixed windows and `burst` plays no part.
    #[serde(default, deserialize_with = "duration")]
    pub window: Duration,
    #[serde(default)]
    pub retry_after: bool,
    #[serde(default)]
    pub announced: bool,
    #[serde(default)]
    pub changes: Vec<Change>,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Change {
    #[serde(deserialize_with = "duration")]
    pub at: Duration,
    #[serde(deserialize_with = "rate")]
    pub rate: Rate,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Outage {
    #[serde(default, deserialize_with = "duration")]
    pub from: Duration,
    #[serde(default = "for_ever", deserialize_with = "duration")]
    pub to: Duration,
    #[serde(default, rename = "as")]
    pub symptom: Symptom,
}

#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq)]
#[serde(rename_all = "snake_case")]
pub(super) enum Symptom {
    /// A 503.
    #[default]
    Errors,
    Refusal,
    Silence,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct BadJobs {
    #[serde(default)]
    pub from: u32,
    pub count: u32,
    pub status: u16,
}

impl Scenario {
    /// Reads and checks a scenario.
    pub fn from_toml(text: &str) -> Result<Self, ScenarioError> {
        let scenario: Self = toml::from_str(text)?;
        let problem = if !(1..=MOST_JOBS).contains(&scenario.jobs) {
            format!("jobs must be from 1 to {MOST_JOBS}")
        } else if scenario.runs.get() > MOST_RUNS {
            format!("runs must be at most {MOST_RUNS}")
        } else if scenario.hosts.is_empty() {
            "add at least one [[host]]".to_owned()
        } else if scenario.arrivals.is_some() && scenario.clients == Clients::Batch {
            "a batch has all its jobs from the start; with arrivals, set clients to \"shared\" or \"separate\"".to_owned()
        } else if scenario
            .hosts
            .iter()
            .flat_map(|host| &host.outages)
            .any(|outage| outage.to <= outage.from)
        {
            "an outage's `to` must be later than its `from`".to_owned()
        } else if scenario
            .hosts
            .iter()
            .flat_map(|host| &host.bad_jobs)
            .any(|bad| !(400..600).contains(&bad.status))
        {
            "the status of bad_jobs must be from 400 to 599".to_owned()
        } else {
            return Ok(scenario);
        };
        Err(ScenarioError::Senseless(problem))
    }

    /// When each host is down.
    pub fn outages(&self) -> impl Iterator<Item = std::ops::Range<Duration>> {
        self.hosts.iter().flat_map(|host| &host.outages).map(|outage| outage.from..outage.to)
    }

    /// The given policies, then the scenario's own or else the defaults, then a naive loop. Each
    /// is laid over the scenario's `[policy]`.
    pub fn contenders(
        &self,
        given: Vec<(String, Settings)>,
    ) -> Result<Vec<Contender>, ScenarioError> {
        let read = |name: &str, table| {
            Settings::from_table(table)
                .map_err(|error| ScenarioError::Policy(name.to_owned(), error))
        };
        let base = read("[policy]", &self.policy)?;
        let mut all = given;
        for (name, table) in &self.compare {
            all.push((name.clone(), read(name, table)?));
        }
        if self.compare.is_empty() {
            all.push(("default".to_owned(), Settings::default()));
        }
        let same_wait =
            Schedule { factor: Some(1.0), jitter: Some(Jitter::None), ..Schedule::default() };
        let naive = Settings { schedule: same_wait, ..Settings::default() }
            .overlay(&read("[naive]", &self.naive)?);
        let contender =
            |name: String, settings: Settings, naive| match base.overlay(&settings).build() {
                Ok(policy) => Ok(Contender { name, policy, naive }),
                Err(error) => Err(ScenarioError::Policy(name, error)),
            };
        let all = all.into_iter().map(|(name, settings)| contender(name, settings, false));
        all.chain([contender("naive".to_owned(), naive, true)]).collect()
    }
}

fn one() -> NonZeroU32 {
    NonZeroU32::MIN
}

fn for_ever() -> Duration {
    Duration::MAX
}

/// Reads a string or a bare number with one of the engine's parsers.
fn parsed<'de, D: Deserializer<'de>, T>(
    from: D,
    parse: fn(&str) -> Result<T, ParseError>,
) -> Result<T, D::Error> {
    let value = toml::Value::deserialize(from)?;
    value.as_str().map_or_else(|| parse(&value.to_string()), parse).map_err(D::Error::custom)
}

fn duration<'de, D: Deserializer<'de>>(from: D) -> Result<Duration, D::Error> {
    parsed(from, parse_duration)
}

fn share<'de, D: Deserializer<'de>>(from: D) -> Result<f64, D::Error> {
    parsed(from, parse_share)
}

fn rate<'de, D: Deserializer<'de>>(from: D) -> Result<Rate, D::Error> {
    parsed(from, str::parse)
}

fn some_rate<'de, D: Deserializer<'de>>(from: D) -> Result<Option<Rate>, D::Error> {
    rate(from).map(Some)
}
