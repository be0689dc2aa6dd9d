use std::time::{Duration, UNIX_EPOCH};

use doggedly_core::{Chain, FinalState, Kind, Next, Reason, Record};

const LINE: &str = concat!(
    r#"{"time":"2027-01-02T08:00:00.250Z","chain":"target","request_id":"a\"b","#,
    r#""endpoint":"https://example.com/items","filters":{"page":"2"},"status":503,"#,
    r#""error_type":"server","attempt":4,"wait_ms":0,"result_count":null,"elapsed_ms":12,"#,
    r#""final_state":"attempts","version":1}"#,
    "\n"
);

#[test]
fn a_record_is_one_line_that_reads_back() {
    let record = Record {
        time: UNIX_EPOCH + Duration::from_millis(1_798_876_800_250),
        request_id: "a\"b".into(),
        endpoint: "https://example.com/items".into(),
        filters: [("page".to_owned(), "2".to_owned())].into(),
        status: Some(503),
        error_type: Some(Kind::Server),
        attempt: 4,
        elapsed_ms: 12,
        final_state: FinalState::Stopped(Reason::Attempts),
        ..Record::default()
    };
    let mut line = Vec::new();
    record.write_line(&mut line);
    assert_eq!(str::from_utf8(&line).unwrap(), LINE);
    assert_eq!(Record::from_line(LINE).unwrap(), record);
}

#[test]
fn a_line_that_cannot_be_read_says_why() {
    for (from, to, advice) in [
        (r#""version":1"#, r#""version":2"#, "upgrade doggedly"),
        ("attempts", "tired", "final_state `tired`"),
        ("2027-01-02T", "noon ", "is not a UTC time"),
    ] {
        let error = Record::from_line(&LINE.replace(from, to)).unwrap_err();
        assert!(error.to_string().contains(advice), "{error}");
    }
}

#[test]
fn chains_and_states_are_shown_in_the_words_of_a_record() {
    for chain in [Chain::Target, Chain::Extraction] {
        assert_eq!(serde_json::json!(chain), chain.to_string());
    }
    for state in [FinalState::Done, FinalState::Retry, FinalState::Stopped(Reason::CircuitOpen)] {
        assert_eq!(serde_json::from_str::<FinalState>(&format!("\"{state}\"")).unwrap(), state);
    }
}

#[test]
fn what_comes_next_gives_a_record_its_state_and_wait() {
    let (wait, reason) = (Duration::from_secs(2), Reason::Budget);
    assert_eq!(
        [Next::Retry { wait }, Next::Stop(reason)].map(|next| (next.final_state(), next.wait())),
        [(FinalState::Retry, wait), (FinalState::Stopped(reason), Duration::ZERO)]
    );
}
