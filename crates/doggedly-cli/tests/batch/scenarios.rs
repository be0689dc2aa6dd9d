//! The table of scenarios that every driver passes.

use doggedly_flaky::{Outcome, Scenario, Server, scenarios};
use serde_json::json;

use crate::workspace::Workspace;

fn check(scenario: &Scenario) {
    let (server, workspace) = (Server::start(), Workspace::new());
    let request = &scenario.request;
    let job = json!({
        "url": scenario.start(&server),
        "method": request.method,
        "headers": request.headers,
        "body": request.body,
    });
    workspace.write_lines("in.jsonl", [job]);
    workspace.write("policy.toml", scenario.policy_toml());
    // Without halts a job ends as a call does.
    let ran = workspace.run("batch in.jsonl --policy policy.toml --keep-going");
    let (results, failures) = (workspace.results(), workspace.failures());
    assert_eq!(results.len() + failures.len(), 1, "{}: {}", scenario.name, ran.stderr);
    ran.exits(failures.len() as i32);
    let end = results.first().or(failures.first()).unwrap();
    let outcome = Outcome {
        status: end["status"].as_u64().map(|status| status as u16),
        kind: end["kind"].as_str().map(String::from),
        reason: end["reason"].as_str().map(String::from),
        attempts: end["attempts"].as_u64().map(|attempts| attempts as u32),
    };
    scenario.check(&server, &outcome);
}

#[test]
fn every_scenario_ends_as_it_must() {
    std::thread::scope(|threads| {
        for share in scenarios().chunks(scenarios().len().div_ceil(6)) {
            threads.spawn(|| share.iter().for_each(check));
        }
    });
}
