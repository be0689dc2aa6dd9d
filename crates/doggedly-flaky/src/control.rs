//! The paths under `/_flaky/`, through which other processes steer and read the server.

use std::collections::BTreeMap;
use std::error::Error;

use serde_json::{Value, from_slice, json};

use crate::server::Shared;
use crate::{Reply, Scenario, Seen, scenarios};

/// Answers the request if it is for a control path.
pub(crate) fn answer(shared: &Shared, seen: &Seen) -> Option<Reply> {
    let target = seen.target();
    let command = target.strip_prefix("/_flaky/")?;
    Some(match obey(shared, command, &seen.body) {
        Ok(answer) => Reply::ok(answer.to_string()),
        Err(error) => Reply::status(400).body(error.to_string()),
    })
}

fn obey(shared: &Shared, command: &str, body: &[u8]) -> Result<Value, Box<dyn Error>> {
    match command.split_once('/').unwrap_or((command, "")) {
        ("config", "") => shared.behaviour().configure(from_slice(body)?),
        ("script", "") => {
            for (path, replies) in from_slice::<BTreeMap<String, Vec<Reply>>>(body)? {
                shared.behaviour().script(path, replies);
            }
        }
        ("log", "") => return Ok(json!(shared.behaviour().log)),
        ("log", path) => return Ok(json!(shared.behaviour().requests(&format!("/{path}")))),
        ("stats", "") => return Ok(json!(shared.behaviour().stats)),
        ("urls", "") => return Ok(json!(shared.origins)),
        ("scenarios", "") => return Ok(json!(scenarios())),
        ("start", name) => return Ok(json!(named(name)?.script(shared))),
        ("check", name) => return Ok(json!(named(name)?.compare(shared, &from_slice(body)?))),
        _ => return Err(format!("no control path {command:?}").into()),
    }
    Ok(Value::Null)
}

fn named(name: &str) -> Result<&'static Scenario, String> {
    let found = scenarios().iter().find(|scenario| scenario.name == name);
    found.ok_or_else(|| format!("no scenario {name:?}"))
}
