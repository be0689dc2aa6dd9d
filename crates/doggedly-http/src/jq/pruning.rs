//! Cutting JSON down to what an expression can reach, before it is parsed.

use std::borrow::Cow;

use super::reach::{Parts, Reach};
use crate::input::json_parts::{items, members};
use crate::input::unquoted;

/// What matters of this valid JSON.
pub(super) fn pruned<'a>(json: &'a str, reach: &Reach) -> Cow<'a, str> {
    let mut kept = String::new();
    match prune(json, reach, &mut kept) {
        Some(plain) => plain.into(),
        None => kept.into(),
    }
}

/// Appends what matters to `kept`, or else gives it, if it takes no new text.
fn prune<'a>(json: &'a str, reach: &Reach, kept: &mut String) -> Option<&'a str> {
    let bracket = match (reach, json.as_bytes().first()) {
        (Reach::Nothing, _) => return Some("0"),
        (Reach::Parts(_), Some(b'{')) => {
            kept.push('{');
            for (name, value) in members(json) {
                if let Some(reach) = reach.of_member(&unquoted(name).unwrap_or_default()) {
                    kept.extend([name, ":"]);
                    add(value, reach, kept);
                }
            }
            '}'
        }
        (Reach::Parts(parts), Some(b'[')) if !parts.quotes_list => {
            kept.push('[');
            add_items(json, parts, kept);
            ']'
        }
        _ => return Some(json),
    };
    kept.truncate(kept.strip_suffix(',').unwrap_or(kept).len());
    kept.push(bracket);
    None
}

fn add(json: &str, reach: &Reach, kept: &mut String) {
    let plain = prune(json, reach, kept);
    kept.extend([plain.unwrap_or_default(), ","]);
}

/// The items between the indices from the start and those from the end may go, as none moves.
fn add_items(list: &str, parts: &Parts, kept: &mut String) {
    let (lowest, highest) = (parts.items.keys().min(), parts.items.keys().max());
    let (lowest, highest) = (*lowest.unwrap_or(&0), *highest.unwrap_or(&-1));
    let length = if lowest < 0 { items(list).count() as isize } else { isize::MAX };
    let rest = parts.rest.as_deref();
    let last = if rest.is_none() && lowest >= 0 { highest } else { length };
    for (index, item) in (0..=last).zip(items(list)) {
        match (parts.items.get(&index), parts.items.get(&(index - length))) {
            (Some(one), Some(other)) => add(item, &one.clone().and(other.clone()), kept),
            (Some(reach), None) | (None, Some(reach)) => add(item, reach, kept),
            _ if rest.is_none() && index > highest && index - length < lowest => {}
            _ => add(item, rest.unwrap_or(&Reach::Nothing), kept),
        }
    }
}

#[cfg(test)]
mod tests {
    use fastrand::Rng;

    use super::*;
    use crate::jq::{Expression, Subject, Wanted};

    /// `T` stands for another term.
    const TERMS: &str = r#"T | T ¦ T | T ¦ T | T ¦ T | T ¦ T, T ¦ T // T ¦ T and T ¦ T or T ¦ T == T ¦
        T < T ¦ T == null ¦ T > 1 ¦ "a" < T ¦ T == [] ¦ [] < T ¦ T + T ¦ -T ¦ [T] ¦ [T] | T ¦ {a: T} ¦
        {T: T} ¦ "x\(T)" ¦ @json "\(T)" ¦ T? ¦ try T catch T ¦ if T then T end ¦ T[T] ¦ T[T:] ¦ T.a ¦ T[] ¦
        if T then T elif T then T else T end ¦ T as $x | T ¦ T as $x | [$x, {$x}, T] ¦ T as [$x] | $x ¦
        reduce T as $x (T; [., $x]) ¦ foreach T as $x (T; T; [., $x]) ¦ select(T) ¦ select(T) | T ¦
        map(T) ¦ map(T) | T ¦ any(T) ¦ all(T) ¦ any(T; T) ¦ all(T; T) ¦ first(T) ¦ last(T) ¦ isempty(T) ¦
        add(T) ¦ error(T) ¦ has(T) ¦ [path(T)] ¦ .a = T ¦ def length: .b; T"#;
    const LEAVES: &str = r#". ¦ .a ¦ .a ¦ .b ¦ .a? ¦ .b? ¦ .a.b ¦ .a[] ¦ .["é"] ¦ ."\u0061" ¦ .[] ¦ .[]? ¦
        .[].a? ¦ .[0] ¦ .[2] ¦ .[-1] ¦ .[-3] ¦ .[-0] ¦ .[1]?.a? ¦ .[1.0] ¦ .[1:] ¦ .. ¦ 1 ¦ "a" ¦ [] ¦ {a} ¦
        {"b"} ¦ null ¦ true ¦ empty ¦ not ¦ type ¦ length ¦ keys ¦ keys_unsorted ¦ objects ¦ objects.a ¦
        arrays ¦ values ¦ nulls ¦ strings ¦ numbers ¦ booleans ¦ first ¦ last ¦ has("a") ¦ error ¦ @json"#;
    const SCALARS: &str =
        r#"null ¦ true ¦ false ¦ 0 ¦ 1 ¦ -1.50e1 ¦ "a" ¦ "" ¦ "]}\"[{,:" ¦ "\\" ¦ "é\\\"""#;
    const NAMES: &str = r#""a" ¦ "a" ¦ "b" ¦ "b" ¦ "\u0061" ¦ "é" ¦ "}\"" ¦ """#;

    fn one_of(rng: &mut Rng, choices: &'static str) -> &'static str {
        rng.choice(Vec::from_iter(choices.split('¦'))).unwrap().trim()
    }

    fn term(rng: &mut Rng, depth: u32) -> String {
        let form = if depth == 0 || rng.u8(..5) == 0 { LEAVES } else { TERMS };
        let mut pieces = one_of(rng, form).split('T');
        let first = pieces.next().unwrap().to_owned();
        pieces.fold(first, |all, piece| format!("{all}({}){piece}", term(rng, depth - 1)))
    }

    fn document(rng: &mut Rng, depth: u32) -> String {
        let (form, gap) =
            (if depth == 0 { 0 } else { rng.u8(..6) }, ["", "", " \n"][rng.usize(..3)]);
        if form == 0 {
            return one_of(rng, SCALARS).to_owned();
        }
        let parts = Vec::from_iter((0..rng.usize(..6)).map(|_| {
            let name = if form > 2 { format!("{}{gap}:", one_of(rng, NAMES)) } else { "".into() };
            format!("{gap}{name}{gap}{}{gap}", document(rng, depth - 1))
        }));
        let (open, close) = if form > 2 { ('{', '}') } else { ('[', ']') };
        format!("{open}{}{gap}{close}", parts.join(","))
    }

    #[test]
    fn pruning_changes_no_value_and_no_error() {
        let (mut compared, mut shortened) = (0, 0);
        for seed in 0..2000 {
            let mut rng = Rng::with_seed(seed);
            let source = format!(".json | {}", term(&mut rng, 1 + seed as u32 % 3));
            let expression: Expression = source.parse().expect(&source);
            for _ in 0..20 {
                let line = format!(r#"{{"status":200,"json":{}}}"#, document(&mut rng, 3));
                let subject = Subject::new(line.as_bytes(), None);
                for wanted in [Wanted::Values, Wanted::Truth] {
                    let run = |input| expression.run(input, wanted).map_err(|error| error.0);
                    let whole = run(jaq_json::read::parse_single(line.as_bytes()).unwrap());
                    let view = subject.view(expression.reach(wanted)).unwrap();
                    let kept = view.json();
                    assert_eq!(
                        run(view.value().unwrap()),
                        whole,
                        "seed {seed}: {source} on {line}"
                    );
                    compared += 1;
                    shortened += usize::from(whole.is_ok() && kept.len() < line.len() / 2);
                }
            }
        }
        assert!(shortened > compared / 5, "{shortened} of {compared}");
    }

    #[test]
    fn the_usual_expressions_keep_little() {
        let json =
            r#"{"data": [{"id": 1, "v": [1]}, {"id": 2}, {"id": 3}], "usage": {"n": 9, "m": 8}}"#;
        let doubling = "(.a, .b) | ".repeat(60) + ".";
        for (source, kept) in [
            (".usage.n * 2", r#"{"usage":{"n":9}}"#),
            ("{query: {after: .data[-1].id}}", r#"{"data":[{"id":3}]}"#),
            (".data | length == 0", r#"{"data":[0,0,0]}"#),
            ("any(.data[]; .id == null)", r#"{"data":[{"id":1},{"id":2},{"id":3}]}"#),
            (".data.error?", r#"{"data":[]}"#),
            ("select(.data) | .usage.m", r#"{"data":[],"usage":{"m":8}}"#),
        ] {
            let expression: Expression = source.parse().unwrap();
            assert_eq!(pruned(json, expression.reach(Wanted::Values)), kept, "{source}");
        }
        assert!(doubling.parse::<Expression>().is_ok());
    }
}
