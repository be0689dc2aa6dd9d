//! Durations, rates, jitter and policy files: whatever is accepted can be written back and used.

#![no_main]

use doggedly_core::{
    Call, Failure, Next, Rate, Rng, Settings, Step, Tick, Upstream, UpstreamSettings,
};
use doggedly_core::{format_duration, parse_duration};

libfuzzer_sys::fuzz_target!(|text: &str| {
    if let Ok(duration) = parse_duration(text) {
        assert!(
            parse_duration(&format_duration(duration)).expect("what we write is read") <= duration
        );
    }
    let rate = text.parse::<Rate>().ok();
    if let Some(rate) = rate {
        rate.to_string().parse::<Rate>().expect("what we write is read");
    }
    let settings = Settings::from_toml(text).unwrap_or_else(|_| {
        let mut settings = Settings::default();
        for (key, value) in
            ["jitter", "wait", "factor", "max_wait", "deadline"].iter().zip(text.split('\n'))
        {
            let _ = settings.set(key, value);
        }
        settings
    });
    let Ok(policy) = settings.build() else { return };
    let mut again = Settings::default();
    for (key, value) in settings.entries() {
        again.set(&key, &value).expect("what we write is read");
    }

    let upstream =
        Upstream::with_settings("", UpstreamSettings { rate, ..Default::default() }).unwrap();
    let (mut call, mut now, mut rng) =
        (Call::new(&policy, Some(&upstream)), Tick(1), Rng::with_seed(0));
    for _ in 0..8 {
        match call.begin(|| now) {
            Step::Go => match call.failed(now, &Failure::status(503), &mut rng).next {
                Next::Retry { wait } => {
                    assert!(
                        !settings.kinds.is_empty()
                            || settings.schedule.max_wait.is_none_or(|cap| wait <= cap)
                    );
                    now = now + wait;
                }
                Next::Stop(_) => return,
            },
            Step::WaitUntil(then) => now = then,
            _ => return,
        }
    }
});
