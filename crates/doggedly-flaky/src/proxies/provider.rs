//! An extraction API that sells local proxies.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use serde_json::json;

use super::{Fleet, MockExit, Mode};
use crate::{Reply, Seen, Server};

/// What a provider sells, and how reliably.
#[derive(Clone, Debug, Default)]
pub struct Offer {
    /// Every so many requests, one gets a 503.
    pub fails_every: Option<usize>,
    /// How its exits behave, in turn. Unless set, they all work.
    pub modes: Vec<Mode>,
    /// How long an exit lives. The answer says so.
    pub lifetime: Option<Duration>,
}

/// A provider at `/get?key=KEY&num=N`, which reports its errors inside a 200.
///
/// It sells nothing twice under one `Idempotency-Key`.
pub struct Provider {
    /// Its server, for scripts and for the log.
    pub server: Server,
    sold: Arc<Mutex<Vec<MockExit>>>,
}

impl Provider {
    /// The only key that it takes.
    pub const KEY: &str = "provider-key-5c1e9d";

    /// What every exit's password starts with.
    pub const PASSWORD: &str = "exit-password-";

    /// Starts a provider.
    pub fn start(offer: Offer) -> Self {
        let (server, sold) = (Server::start(), Arc::default());
        let mut shop = Shop {
            offer,
            fleet: Fleet::start(),
            sold: Arc::clone(&sold),
            requests: 0,
            by_key: HashMap::new(),
        };
        server.handle(move |seen| Some(shop.answer(seen)));
        Self { server, sold }
    }

    /// A source file for it, with `key` as it is to stand in the URL.
    pub fn source(&self, key: &str) -> String {
        let url = self.server.url("/get");
        format!(
            r#"url = "{url}?key={key}&country=US&num={{count}}"
items = "/data"
host = "ip"
expires = "seconds_left"
code = "/code"
codes = {{ 0 = "ok", 113 = "auth", 114 = "bad_request" }}
"#
        )
    }

    /// Every exit that it has sold, oldest first.
    pub fn sold(&self) -> Vec<MockExit> {
        self.sold.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }
}

struct Shop {
    offer: Offer,
    fleet: Fleet,
    sold: Arc<Mutex<Vec<MockExit>>>,
    requests: usize,
    by_key: HashMap<String, Reply>,
}

impl Shop {
    fn answer(&mut self, seen: &Seen) -> Reply {
        let query: HashMap<_, _> = url::form_urlencoded::parse(seen.query.as_bytes()).collect();
        let error = |code: u32, message: String| {
            Reply::ok(json!({ "code": code, "msg": message }).to_string())
        };
        let key = query.get("key").cloned().unwrap_or_default();
        self.requests += 1;
        if self.offer.fails_every.is_some_and(|every| self.requests.is_multiple_of(every)) {
            return Reply::status(503);
        }
        if key != Provider::KEY {
            return error(113, format!("{key} is not a valid key"));
        }
        let Some(count @ 1..=200) = query.get("num").and_then(|num| num.parse::<usize>().ok())
        else {
            return error(114, "num must be from 1 to 200".into());
        };
        let intent = seen.header("idempotency-key");
        if let Some(earlier) = intent.and_then(|intent| self.by_key.get(intent)) {
            return earlier.clone();
        }
        let mut sold = self.sold.lock().unwrap_or_else(PoisonError::into_inner);
        let mut data = Vec::new();
        for number in sold.len()..sold.len() + count {
            let Offer { modes, lifetime, .. } = &self.offer;
            let mode = modes.get(number % modes.len().max(1)).copied().unwrap_or_default();
            let (user, password) =
                (format!("user{number}"), format!("{}{number}", Provider::PASSWORD));
            let exit = self.fleet.add_in(mode, Some((&user, &password)));
            lifetime.iter().for_each(|&lifetime| exit.set_after(lifetime, Mode::Dead));
            data.push(json!({
                "ip": exit.address().ip(),
                "port": exit.address().port(),
                "user": user,
                "password": password,
                "region": (["US-CA", "US-NY", "US-TX"][number % 3]),
                "seconds_left": lifetime.map(|lifetime| lifetime.as_secs_f64()),
            }));
            sold.push(exit);
        }
        let reply = Reply::ok(json!({ "code": 0, "data": data }).to_string());
        self.by_key.extend(intent.map(|intent| (intent.to_owned(), reply.clone())));
        reply
    }
}
