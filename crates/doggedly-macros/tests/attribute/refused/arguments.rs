use doggedly_macros::retry;

type Outcome = std::io::Result<()>;

#[retry(wait = "1s", max_retries = 3)]
fn another_tools_word() -> Outcome {
    Ok(())
}

#[retry(wait = "1s", attempts = 0)]
fn never_called() -> Outcome {
    Ok(())
}

#[retry(wait = "soon")]
fn not_a_duration() -> Outcome {
    Ok(())
}

#[retry(wait = "60s", max_wait = "30s")]
fn cap_below_the_wait() -> Outcome {
    Ok(())
}

#[retry(attempts = TRIES)]
fn not_a_literal() -> Outcome {
    Ok(())
}

#[retry(attempts = 2, attempts = 3)]
fn twice() -> Outcome {
    Ok(())
}

#[retry(policy = POLICY, attempts = 2)]
fn two_policies() -> Outcome {
    Ok(())
}

#[retry]
fn cannot_fail() {}

#[retry]
struct NoFunction;

fn main() {}
