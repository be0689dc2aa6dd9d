//! `doggedly simulate`.

use crate::support::{Folder, json_lines};

/// Ten jobs that are all done at once, and ten that never are.
const HALF_BAD: &str = "\
about = 'Half <are> bad.'
jobs = 20
clients = 'separate'
[[host]]
bad_jobs = [{ from = 10, count = 10, status = 500 }]
";

fn with_scenario() -> Folder {
    let folder = Folder::new();
    folder.write("s.toml", HALF_BAD);
    folder
}

fn cells(line: &str) -> Vec<&str> {
    line.split("  ").map(str::trim).filter(|cell| !cell.is_empty()).collect()
}

#[test]
fn the_table_has_a_row_for_each_policy_and_no_column_of_zeros() {
    let table = with_scenario().sh("doggedly simulate s.toml").ends(0, "").stdout;
    let lines: Vec<_> = table.lines().collect();
    assert_eq!(lines[0], "Half <are> bad. 20 jobs.");
    assert_eq!(cells(lines[2]), ["policy", "requests", "done", "failed", "seconds"]);
    assert_eq!(cells(lines[3])[..4], ["default", "50", "10", "10"]);
    assert_eq!(cells(lines[4])[..4], ["naive", "50", "10", "10"]);

    let table = Folder::new().sh("doggedly simulate outage").stdout;
    assert!(table.contains("sent into outage") && table.contains("5,000"), "{table}");
}

#[test]
fn json_has_the_given_policies_first_and_in_their_order() {
    let folder = with_scenario();
    folder.write("z.toml", "attempts = 2");
    folder.write("a.toml", "attempts = 3\nwait = '10s'\njitter = 'none'");
    let ran = folder.sh("doggedly simulate s.toml --policy z.toml --policy a.toml --json");
    let mut rows = json_lines(&ran.ends(0, "").stdout);
    let seconds = rows[1]["seconds"].as_f64().unwrap();
    assert!((30.0..30.2).contains(&seconds), "{seconds}");
    rows.iter_mut().for_each(|row| drop(row.as_object_mut().unwrap().remove("seconds").unwrap()));
    let expected = [("z.toml", 30), ("a.toml", 40), ("default", 50), ("naive", 50)];
    let expected = expected.map(|(policy, requests)| {
        serde_json::json!({
            "policy": policy, "requests": requests, "done": 10, "failed": 10,
            "pending": 0, "throttled": 0, "into_outage": 0,
        })
    });
    assert_eq!(rows, expected);
}

#[test]
fn a_printed_scenario_gives_the_same_figures_and_another_seed_does_not() {
    for name in ["flaky", "outage", "rate-limit", "contention", "metastable"] {
        let folder = Folder::new();
        folder.sh(&format!("doggedly simulate {name} --print >copy.toml")).ends(0, "");
        let figures = |what: &str| {
            folder.sh(&format!("doggedly simulate {what} --runs 1 --json")).ends(0, "").stdout
        };
        let built_in = figures(name);
        assert_eq!(figures("copy.toml"), built_in, "{name}");
        assert_ne!(figures("copy.toml --seed 2"), built_in, "{name}");
    }
}

#[test]
fn bad_input_exits_2_and_names_its_place() {
    let folder = with_scenario();
    folder.write("bad.toml", "jobs = 5\n[[host]]\nlatency = 'soon'\n");
    let ran = folder.sh("doggedly simulate bad.toml").ends(2, "bad.toml").ends(2, "line 3");
    assert_eq!(ran.stdout, "");
    folder.write("p.toml", "wait = 1\nmax_retries = 3\n");
    folder.sh("doggedly simulate s.toml --policy p.toml").ends(2, "p.toml").ends(2, "attempts=4");
    folder.sh("doggedly simulate outtage").ends(2, "try flaky, outage");
    folder.sh("doggedly simulate s.toml --html no/page.html").ends(2, "cannot write no/page.html");
}

#[test]
fn no_input_is_overwritten() {
    let folder = with_scenario();
    folder.sh("doggedly simulate s.toml --html ./s.toml").ends(2, "both an input and --html");
    folder.sh("doggedly simulate outage --policy s.toml --svg s.toml").ends(2, "and --svg");
    assert_eq!(folder.text("s.toml"), HALF_BAD);
}

#[test]
fn the_page_and_the_picture_are_self_contained_and_keep_text_as_text() {
    let folder = Folder::new();
    folder.write("s.toml", format!("{HALF_BAD}outages = [{{ from = 1 }}]\n[compare.'<b>']\n"));
    folder.sh("doggedly simulate s.toml --html page.html --svg picture.svg").ends(0, "");
    for file in [folder.text("page.html"), folder.text("picture.svg")] {
        for wanted in ["Half &lt;are&gt; bad.", "&lt;b&gt;", "Load on the service", "Successes"] {
            assert!(file.contains(wanted), "{wanted}: {file}");
        }
        assert_eq!(file.lines().filter(|line| *line == "outage").count(), 2);
        assert_eq!(file.matches("stroke=\"#D55E00\"").count(), 2, "naive is in both charts");
        assert!(["<script", "href", "src=", "url("].iter().all(|link| !file.contains(link)));
    }
    assert!(folder.text("picture.svg").contains("10 of 20 jobs done, with 50 requests"));
}
