//! What `#[retry]` refuses. What it accepts is tested in the `doggedly` crate.

#[test]
fn a_bad_argument_is_a_compile_error_that_points_at_it() {
    trybuild::TestCases::new().compile_fail("tests/attribute/refused/*.rs");
}
