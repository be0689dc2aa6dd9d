//! When an exit stops working, however its provider puts it.

use std::time::Duration;

use doggedly_core::Tick;
use jiff::Timestamp;
use jiff::civil::DateTime;
use jiff::tz::TimeZone;
use serde::Deserialize;

/// What a small number in the `expires` field counts.
#[derive(Clone, Copy, Default, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Unit {
    Milliseconds,
    #[default]
    Seconds,
    Minutes,
    Hours,
}

#[derive(Clone)]
pub(super) struct Expiry {
    pub unit: Unit,
    pub zone: Option<TimeZone>,
    /// For exits whose provider says nothing.
    pub lifetime: Option<Duration>,
}

impl Expiry {
    /// Reads the `expires` field of an answer to a request that was sent at `sent`.
    pub fn read(&self, text: &str, sent: Tick) -> Result<Option<Tick>, &'static str> {
        if text.is_empty() {
            return Ok(self.lifetime.map(|lifetime| sent + lifetime));
        }
        let seconds_left = match text.parse::<f64>() {
            // No exit is sold for thirty years, so these are points in time.
            Ok(milliseconds) if milliseconds >= 1e12 => milliseconds / 1e3 - seconds(sent),
            Ok(epoch) if epoch >= 1e9 => epoch - seconds(sent),
            Ok(count) => match self.unit {
                Unit::Milliseconds => count / 1e3,
                Unit::Seconds => count,
                Unit::Minutes => count * 60.0,
                Unit::Hours => count * 3600.0,
            },
            Err(_) => self.date(text)?.as_millisecond() as f64 / 1e3 - seconds(sent),
        };
        if seconds_left > 0.0 {
            let left = Duration::try_from_secs_f64(seconds_left).unwrap_or(Duration::MAX);
            Ok(Some(sent + left))
        } else {
            Err("it has already expired; check `timezone`, `expires_unit` and this machine's clock")
        }
    }

    fn date(&self, text: &str) -> Result<Timestamp, &'static str> {
        const UNREADABLE: &str =
            "its expiry is neither a number nor a date like 2030-01-31 23:59:00";
        if let Ok(instant) = text.parse() {
            return Ok(instant);
        }
        let local: DateTime = text.replace('/', "-").parse().map_err(|_| UNREADABLE)?;
        let zone = self.zone.as_ref().ok_or(
            "its expiry names no time zone; set `timezone` in the source, as in \"+08:00\" or \"Asia/Shanghai\"",
        )?;
        zone.to_timestamp(local).map_err(|_| UNREADABLE)
    }
}

fn seconds(time: Tick) -> f64 {
    time.0 as f64 / 1e9
}
