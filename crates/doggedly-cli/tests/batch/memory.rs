//! The memory that large responses take.

use std::fs;

use doggedly_flaky::{Reply, Server};
use parquet::data_type::ByteArrayType;
use parquet::file::properties::WriterProperties;
use parquet::file::writer::SerializedFileWriter;
use parquet::schema::parser::parse_message_type;
use serde_json::{Value, json};

use crate::workspace::{RESULTS, Workspace, wait_until};

const BODY_BYTES: usize = 12 << 20;

/// The peak of a process and of its children, in bytes.
fn peak_of(process: &str) -> usize {
    let status = fs::read_to_string(format!("/proc/{process}/status")).unwrap();
    let own = status.split("VmHWM:").nth(1).unwrap().split_whitespace().next().unwrap();
    let threads = fs::read_dir(format!("/proc/{process}/task")).unwrap().flatten();
    let children = threads.flat_map(|it| fs::read_to_string(it.path().join("children")));
    let children = children.map(|all| all.split_whitespace().map(peak_of).sum::<usize>());
    (own.parse::<usize>().unwrap() << 10) + children.sum::<usize>()
}

/// That of a batch, once it has come so far.
fn peak_when(workspace: &Workspace, arguments: &str, has_come: impl FnMut() -> bool) -> usize {
    let mut run = workspace.spawn(&format!("batch {arguments}"));
    wait_until(has_come);
    let peak = peak_of(&run.id().to_string());
    run.kill().and_then(|()| run.wait()).unwrap();
    peak
}

/// That of a batch that has stored this reply and waits for a second, and the result.
fn peak(reply: Reply, flags: &str) -> (usize, Value) {
    let server = Server::start();
    server.script("/job/0", [reply]);
    server.script("/job/1", [Reply::silence()]);
    let workspace = Workspace::with_jobs(&server, 2);
    let is_stored = || fs::read(workspace.path(RESULTS)).is_ok_and(|it| it.ends_with(b"\n"));
    (peak_when(&workspace, &format!("in.txt {flags}"), is_stored), workspace.results().remove(0))
}

#[test]
fn an_expression_takes_no_memory_for_what_it_does_not_read() {
    let item = format!(r#"{{"id":1,"vector":[{}1]}},"#, "0.125,".repeat(2000));
    let items = item.repeat(BODY_BYTES / item.len());
    let body = format!(r#"{{"data":[{items}{{"id":2}}],"usage":{{"tokens":3}},"done":true}}"#);
    let plain = peak(Reply::ok(body.clone()), "").0;
    for flags in [
        "--cost .json.usage.tokens --fail-if server 'any(.json.data[]; .id == null)'",
        "--next 'select(.json.data[-1].id > 2) | .url'",
        "--poll .json.url --until .json.done",
    ] {
        let peak = peak(Reply::ok(body.clone()), flags).0;
        assert!(peak < plain + BODY_BYTES * 3 / 4, "{peak} against {plain} with {flags}");
    }
}

#[test]
fn another_encoding_adds_only_the_body_as_it_came() {
    let times = BODY_BYTES / 5;
    let text = "東京a".repeat(times);
    let plain = peak(Reply::ok(text.clone()), "").0;
    let reply = Reply::ok(b"\x93\x8c\x8b\x9ea".repeat(times));
    let (peak, result) = peak(reply.header("content-type", "text/plain; charset=shift_jis"), "");
    assert!(result["text"] == text);
    assert!(peak < plain + BODY_BYTES * 7 / 4, "{peak} against {plain}");
}

#[test]
fn long_rows_of_parquet_are_not_all_read_at_once() {
    let (rows, row_bytes, workspace) = (200, 256 << 10, Workspace::new());
    let texts = || (0..rows).map(|row| format!("{row:04}").repeat(row_bytes / 4));
    workspace.write_lines("in.jsonl", texts().map(|text| json!({ "text": text })));
    let schema = parse_message_type("message rows { required binary text (STRING); }").unwrap();
    let pages = WriterProperties::builder().set_dictionary_enabled(false).set_write_batch_size(1);
    let file = fs::File::create(workspace.path("in.parquet")).unwrap();
    let mut file = SerializedFileWriter::new(file, schema.into(), pages.build().into()).unwrap();
    let mut group = file.next_row_group().unwrap();
    let mut column = group.next_column().unwrap().unwrap();
    let values = Vec::from_iter(texts().map(|text| text.into_bytes().into()));
    column.typed::<ByteArrayType>().write_batch(&values, None, None).unwrap();
    column.close().and_then(|()| group.close()).and_then(|_| file.close()).unwrap();

    let [plain, peak] = ["jsonl", "parquet"].map(|format| {
        let server = Server::start();
        let url = server.script("/", [Reply::silence()]);
        let batch = format!("in.{format} -o {format} -c 1 --url {url} --body '{{text}}'");
        peak_when(&workspace, &batch, || server.stats().requests > 0)
    });
    assert!(peak < plain + rows * row_bytes / 2, "{peak} against {plain}");
}
