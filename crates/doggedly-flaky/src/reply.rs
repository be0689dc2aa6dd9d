//! One answer of the server, good or bad.

use std::collections::BTreeMap;
use std::time::Duration;

use bytes::Bytes;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// A way to fail that no status describes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Fault {
    /// Reads the request, then closes the connection.
    HangUp,
    /// Reads the request, then resets the connection.
    Reset,
    /// Reads the request and never answers.
    Silence,
    /// Sends part of the body, then closes the connection (on HTTP/2, the stream).
    Cut,
    /// Sends part of the body, then nothing.
    Stall,
    /// Sends a body that never ends, as fast as it is read.
    Endless,
    /// Sends a body that never ends, a byte every 20 ms.
    Drip,
}

/// One answer. In JSON and TOML every field is optional: `{"status": 503, "delay": 0.1}`.
///
/// In header values `{self}`, `{other}` and `{closed}` stand for the server's three origins.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Reply {
    /// 200 unless set.
    pub status: u16,
    /// Response headers.
    pub headers: BTreeMap<String, String>,
    /// Unless set, `{"status": STATUS, "path": PATH}`, without the query.
    #[serde(serialize_with = "write_text", deserialize_with = "read_text")]
    pub body: Option<Bytes>,
    /// Sends this many `x` as the body.
    pub size: Option<usize>,
    /// Sends the request, as [`Seen`](crate::Seen) in JSON, as the body.
    pub echo: bool,
    /// Compresses the body, asked or not.
    pub gzip: bool,
    /// Seconds before the answer starts.
    pub delay: f64,
    /// Sends `Retry-After` as a date at least this many seconds ahead.
    pub retry_after_date: Option<u64>,
    /// How the answer breaks.
    pub fault: Option<Fault>,
    /// Bytes of the body sent before it is cut or stalls; half of it unless set.
    pub after: Option<usize>,
}

fn write_text<S: Serializer>(body: &Option<Bytes>, to: S) -> Result<S::Ok, S::Error> {
    body.as_deref().map(String::from_utf8_lossy).serialize(to)
}

fn read_text<'de, D: Deserializer<'de>>(from: D) -> Result<Option<Bytes>, D::Error> {
    Ok(Option::<String>::deserialize(from)?.map(Bytes::from))
}

impl Default for Reply {
    fn default() -> Self {
        Self::status(200)
    }
}

impl From<u16> for Reply {
    fn from(status: u16) -> Self {
        Self::status(status)
    }
}

impl Reply {
    /// An answer with this status and a small JSON body.
    pub fn status(status: u16) -> Self {
        Self {
            status,
            headers: BTreeMap::new(),
            body: None,
            size: None,
            echo: false,
            gzip: false,
            delay: 0.0,
            retry_after_date: None,
            fault: None,
            after: None,
        }
    }

    /// A 200 with this body.
    pub fn ok(body: impl Into<Bytes>) -> Self {
        Self::default().body(body)
    }

    /// A 200 whose JSON body describes the request.
    pub fn echo() -> Self {
        Self { echo: true, ..Self::default() }
    }

    /// A redirect.
    pub fn redirect(status: u16, location: impl ToString) -> Self {
        Self::status(status).header("location", location)
    }

    /// See [`Fault::HangUp`].
    pub fn hang_up() -> Self {
        Self::default().fault(Fault::HangUp)
    }

    /// See [`Fault::Reset`].
    pub fn reset() -> Self {
        Self::default().fault(Fault::Reset)
    }

    /// See [`Fault::Silence`].
    pub fn silence() -> Self {
        Self::default().fault(Fault::Silence)
    }

    /// Breaks this answer.
    pub fn fault(self, fault: Fault) -> Self {
        Self { fault: Some(fault), ..self }
    }

    /// Cuts the body after this many bytes.
    pub fn cut_after(self, bytes: usize) -> Self {
        Self { after: Some(bytes), ..self.fault(Fault::Cut) }
    }

    /// Stalls the body after this many bytes.
    pub fn stall_after(self, bytes: usize) -> Self {
        Self { after: Some(bytes), ..self.fault(Fault::Stall) }
    }

    /// Sets the body.
    pub fn body(self, body: impl Into<Bytes>) -> Self {
        Self { body: Some(body.into()), ..self }
    }

    /// Sets a header.
    pub fn header(mut self, name: &str, value: impl ToString) -> Self {
        self.headers.insert(name.to_ascii_lowercase(), value.to_string());
        self
    }

    /// Sets `Retry-After`.
    pub fn retry_after(self, value: impl ToString) -> Self {
        self.header("retry-after", value)
    }

    /// Waits before answering.
    pub fn delay(self, delay: Duration) -> Self {
        Self { delay: delay.as_secs_f64(), ..self }
    }

    /// Compresses the body.
    pub fn gzip(self) -> Self {
        Self { gzip: true, ..self }
    }
}
