//! What the server saw.

use std::borrow::Cow;
use std::collections::BTreeMap;

use bytes::Bytes;
use serde::{Serialize, Serializer};

use crate::Fault;

/// One request, and what it was given.
#[derive(Clone, Debug, Serialize)]
pub struct Seen {
    /// When it arrived, in seconds since the first request.
    pub at: f64,
    /// Which connection carried it, counting from 1.
    pub connection: u64,
    /// Whether it came over HTTP/2.
    pub http2: bool,
    /// Its method.
    pub method: String,
    /// Its path, as sent.
    pub path: String,
    /// Its query, as sent and without the `?`.
    pub query: String,
    /// Its headers, by lower-case name; repeats are joined by `, `.
    pub headers: BTreeMap<String, String>,
    /// As much of its body as arrived; text in JSON.
    #[serde(serialize_with = "as_text")]
    pub body: Bytes,
    /// The status of the answer.
    pub status: u16,
    /// How the answer was broken.
    pub fault: Option<Fault>,
}

fn as_text<S: Serializer>(body: &Bytes, to: S) -> Result<S::Ok, S::Error> {
    to.serialize_str(&String::from_utf8_lossy(body))
}

impl Seen {
    /// A header's value.
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(&name.to_ascii_lowercase()).map(String::as_str)
    }

    /// The body as text.
    pub fn text(&self) -> Cow<'_, str> {
        String::from_utf8_lossy(&self.body)
    }

    /// The path with its query.
    pub fn target(&self) -> String {
        match self.query.as_str() {
            "" => self.path.clone(),
            query => format!("{}?{query}", self.path),
        }
    }
}

/// Counts over all requests.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Stats {
    /// Requests received.
    pub requests: u64,
    /// Connections that carried a request.
    pub connections: u64,
    /// Unbroken 2xx answers.
    pub ok: u64,
    /// 429 answers.
    pub throttled: u64,
    /// Requests that arrived during an outage.
    pub in_outage: u64,
    /// Seconds from the end of the latest outage that was hit to the next request.
    pub resumed_after: Option<f64>,
    /// The most requests that awaited their answer at once.
    pub most_in_flight: u64,
    /// Seconds from the first request to the last.
    pub seconds: f64,
}
