use doggedly_core::DatabaseCode::{Mysql, Sqlite};
use doggedly_core::{DatabaseCode, Failure, Hints, Kind, Next, Progress, Reason, Rng, Tick, Work};

use crate::{come_back, policy};

/// The kind, and whether it is retried.
fn judged(toml: &str, failure: Failure) -> (Kind, bool) {
    let mut progress = Progress { attempts: 1, ..Progress::default() };
    let verdict = progress.judge(
        &policy(toml),
        Work::default(),
        &failure,
        Tick::ZERO,
        None,
        &mut Rng::with_seed(1),
    );
    (verdict.kind, verdict.next != Next::Stop(Reason::Permanent))
}

#[test]
fn statuses_have_their_kinds() {
    for (statuses, kind, retried) in [
        (&[500, 502, 503, 504, 520, 521, 522, 523, 524, 529, 425][..], Kind::Server, true),
        (&[501, 505, 511], Kind::Server, false),
        (&[429], Kind::Throttled, true),
        (&[408], Kind::ReadTimeout, true),
        (&[401, 403], Kind::Auth, false),
        (&[407], Kind::ProxyAuth, false),
        (&[400, 404, 409, 410, 412, 413, 422], Kind::BadRequest, false),
        (&[304], Kind::Other, false),
    ] {
        for status in statuses {
            assert_eq!(judged("", Failure::status(*status)), (kind, retried), "{status}");
        }
    }
}

#[test]
fn only_transient_kinds_are_retried_by_default() {
    let retried: Vec<_> = Kind::ALL
        .into_iter()
        .filter(|kind| judged("", Failure::of(*kind)).1)
        .map(Kind::as_str)
        .collect();
    assert_eq!(
        retried,
        [
            "connect_timeout",
            "read_timeout",
            "connection",
            "throttled",
            "server",
            "conflict",
            "proxy"
        ]
    );
    assert_eq!(judged("", Failure::unmet()), (Kind::Other, true));
}

#[test]
fn what_an_answer_says_changes_its_kind() {
    let hinted = |status, hints| judged("", Failure::status(status).with_hints(hints));
    let none = Hints::default();
    assert_eq!(judged("", come_back(403, 1.0)), (Kind::Throttled, true));
    assert_eq!(judged("", come_back(413, 1.0)), (Kind::Throttled, true));
    assert_eq!(judged("", come_back(400, 1.0)), (Kind::Throttled, true));
    assert_eq!(judged("", come_back(400, 0.0)), (Kind::BadRequest, false));
    assert_eq!(judged("", come_back(401, 1.0)), (Kind::Auth, false));
    assert_eq!(judged("statuses = [503]", come_back(429, 1.0)), (Kind::Throttled, false));
    assert_eq!(hinted(429, none.with_kind(Kind::Quota)), (Kind::Quota, false));
    let throttled = none.with_kind(Kind::Throttled);
    assert_eq!(
        [200, 400, 503].map(|status| hinted(status, throttled)),
        [(Kind::Throttled, true); 3]
    );
    let left_out = judged("statuses = [503]", Failure::status(429).with_hints(throttled));
    assert_eq!(left_out, (Kind::Throttled, false));
    assert_eq!(hinted(500, Hints { should_retry: Some(false), ..none }), (Kind::Server, false));
    assert_eq!(hinted(409, Hints { should_retry: Some(true), ..none }), (Kind::Conflict, true));
}

#[test]
fn the_policy_and_the_caller_have_their_say() {
    assert_eq!(judged("statuses = [404]", Failure::status(404)), (Kind::Server, true));
    assert_eq!(judged("statuses = [404]", Failure::status(503)), (Kind::Server, false));
    assert_eq!(judged("statuses = [404]", Failure::status(408)), (Kind::BadRequest, false));
    assert_eq!(judged("kind.empty.attempts = 2", Failure::of(Kind::Empty)), (Kind::Empty, true));
    assert_eq!(judged("kind.empty.attempts = 1", Failure::of(Kind::Empty)), (Kind::Empty, false));
    assert_eq!(judged("kind.server.attempts = 9", Failure::status(501)), (Kind::Server, false));
    assert_eq!(judged("", Failure::of(Kind::Other).with_wanted(true)), (Kind::Other, true));
    assert_eq!(judged("", Failure::status(503).with_wanted(false)), (Kind::Server, false));
}

#[test]
fn database_codes_have_their_kinds() {
    let pg = |state| DatabaseCode::postgres(state).unwrap();
    for (codes, kind) in [
        (
            vec![pg("40001"), pg("40P01"), pg("55P03"), Mysql(1213), Sqlite(5), Sqlite(517)],
            Kind::Conflict,
        ),
        (vec![pg("57P03"), pg("53300"), Mysql(1040)], Kind::Server),
        (vec![pg("08001"), Mysql(2003)], Kind::Connection),
        (vec![pg("28P01"), Mysql(1045)], Kind::Auth),
        (vec![pg("08P01"), pg("23505"), Mysql(1062), Sqlite(6), Sqlite(2067)], Kind::Other),
    ] {
        for code in codes {
            assert_eq!(
                judged("", Failure::database(code)),
                (kind, kind.is_transient()),
                "{code:?}"
            );
        }
    }
}

#[test]
fn kinds_and_reasons_read_back_from_their_words() {
    assert_eq!("Read-Timeout".parse(), Ok(Kind::ReadTimeout));
    assert!(Reason::ALL.into_iter().all(|reason| reason.to_string().parse() == Ok(reason)));
    assert!("slow".parse::<Kind>().unwrap_err().to_string().contains("read_timeout"));
}
