//! Checking JSON and putting it on one line, 64 bytes at a time.
//!
//! Every response's body comes this way, and a parser that looks at one byte at a time is slower than
//! the network. Here each rule of the grammar is applied to a whole block at once, through masks
//! that have a bit for each of its bytes, the first byte's lowest. The tests compare it with serde_json.

use std::mem;

use fearless_simd::prelude::*;
use fearless_simd::{Level, dispatch, mask8x64, mask64x8, u8x64, u64x8};

/// How deep JSON may nest. Deeper values would break the programs that read the results.
pub const MAX_JSON_DEPTH: usize = 120;

/// The bytes that one mask stands for.
const BLOCK: usize = 64;
/// The masks of so many blocks are worked on as one.
const GROUP: usize = 8;

/// Whether this is one JSON value, which nests no deeper than [`MAX_JSON_DEPTH`].
pub fn is_json(text: &str) -> bool {
    let scan = Scan::of(text);
    scan.flaws == 0 && scan.depth == 0 && scan.in_string == 0 && !text.trim_ascii().is_empty()
}

/// Whether this valid JSON nests deeper than [`MAX_JSON_DEPTH`].
pub fn nests_too_deeply(json: &str) -> bool {
    memchr::memchr2_iter(b'[', b'{', json.as_bytes()).nth(MAX_JSON_DEPTH).is_some()
        && Scan::of(json).is_too_deep
}

/// The length of the value with which this valid JSON goes on: none at a closing bracket.
pub(super) fn value_length(json: &str) -> usize {
    let json = json.as_bytes();
    let length = match json.first() {
        Some(b'"') => string_length(json),
        Some(b'[' | b'{') => dispatch!(Level::new(), simd => bracketed_length(simd, json)),
        _ => json.iter().position(|byte| matches!(byte, b',' | b']' | b'}' | ..=b' ')),
    };
    length.unwrap_or(json.len())
}

fn string_length(json: &[u8]) -> Option<usize> {
    let is_escaped =
        |at: usize| json[..at].iter().rev().take_while(|it| **it == b'\\').count() % 2 == 1;
    memchr::memchr_iter(b'"', json).skip(1).find(|at| !is_escaped(*at)).map(|at| at + 1)
}

#[inline(always)]
fn bracketed_length<S: Simd>(simd: S, json: &[u8]) -> Option<usize> {
    let (mut scan, (blocks, rest), mut last) = (Scan::default(), json.as_chunks(), None);
    for index in 0..=blocks.len() {
        let block = blocks.get(index).unwrap_or_else(|| last.insert(padded(rest, b' ')));
        let block = Block(u8x64::load_array_ref(simd, block));
        let (_, strings) = scan.strings(block, &json[index * BLOCK..]);
        let (opens, closes) = block.brackets(strings);
        for at in positions(opens | closes) {
            scan.depth = scan.depth + 2 * (opens >> at & 1) as usize - 1;
            if scan.depth == 0 {
                return Some(index * BLOCK + at + 1);
            }
        }
    }
    None
}

/// Removes the line breaks from valid JSON, each with the white space after it. It takes the text
/// in parts, all but the last of which are whole blocks.
#[derive(Default)]
pub(crate) struct Unbreaker {
    is_after_break: bool,
}

impl Unbreaker {
    pub fn push(&mut self, part: &[u8], line: &mut Vec<u8>) {
        if !self.is_after_break && memchr::memchr2(b'\n', b'\r', part).is_none() {
            return line.extend_from_slice(part);
        }
        let start = line.len();
        line.resize(start + part.len() + BLOCK, 0);
        let written = dispatch!(Level::new(), simd => self.write(simd, part, &mut line[start..]));
        line.truncate(start + written);
    }

    #[inline(always)]
    fn write<S: Simd>(&mut self, simd: S, part: &[u8], line: &mut [u8]) -> usize {
        let ((blocks, rest), mut written) = (part.as_chunks(), 0);
        let last = (!rest.is_empty()).then(|| padded(rest, b'\n'));
        for block in blocks.iter().chain(&last) {
            let block = Block(u8x64::load_array_ref(simd, block));
            // In valid JSON a line break stands between tokens, never inside a string.
            let (breaks, blank) = (block.is(b'\n') | block.is(b'\r'), block.below(b' ' + 1));
            // The sum clears each run of white space from its first break on.
            let before_break;
            (before_break, self.is_after_break) = breaks.carrying_add(blank, self.is_after_break);
            let kept = !breaks & (!blank | before_break);
            let bytes = block.0.compress(mask8x64::from_bitmask(simd, kept));
            bytes.store_slice(&mut line[written..][..BLOCK]);
            written += kept.count_ones() as usize;
        }
        written
    }
}

fn padded(rest: &[u8], padding: u8) -> [u8; BLOCK] {
    let mut block = [padding; BLOCK];
    block[..rest.len()].copy_from_slice(rest);
    block
}

#[derive(Clone, Copy)]
struct Block<S: Simd>(u8x64<S>);

impl<S: Simd> Block<S> {
    #[inline(always)]
    fn is(self, byte: u8) -> u64 {
        self.0.simd_eq(byte).to_bitmask()
    }

    #[inline(always)]
    fn below(self, byte: u8) -> u64 {
        self.0.simd_lt(byte).to_bitmask()
    }

    /// Without the one bit that tells a bracket from a brace, and `E` from `e`.
    #[inline(always)]
    fn folded(self) -> Self {
        Self(self.0 | 0x20)
    }

    /// Those that open and those that close.
    #[inline(always)]
    fn brackets(self, strings: u64) -> (u64, u64) {
        (self.folded().is(b'{') & !strings, self.folded().is(b'}') & !strings)
    }
}

/// Moves marks forward, and keeps the one that passes the end of a group for the next.
#[derive(Clone, Copy, Default)]
struct Carry(u64);

impl Carry {
    /// Moves each mark by one byte.
    #[inline(always)]
    fn next<S: Simd>(&mut self, marks: u64x8<S>) -> u64x8<S> {
        let last = marks >> 63;
        marks << 1 | last.shift_elements_right::<1>(mem::replace(&mut self.0, last[GROUP - 1]))
    }

    /// Moves each mark that is in a run to the byte after that run, as adding them does.
    #[inline(always)]
    fn skip<S: Simd>(&mut self, marks: u64x8<S>, runs: u64x8<S>) -> u64x8<S> {
        let sums = (marks & runs) + runs;
        // A block that overflows adds one to the next, and one that is all ones passes that on.
        let (overflows, full) = (sums.simd_lt(runs).to_bitmask(), sums.simd_eq(!0).to_bitmask());
        let carries = ((overflows << 1 | self.0) + full) ^ full;
        self.0 = carries >> GROUP;
        let sums = mask64x8::from_bitmask(marks.simd, carries).select(sums + 1, sums);
        (sums | marks) & !runs
    }
}

/// For each block of a group, the bytes of each class. Beyond the text's end all is white space.
#[derive(Default)]
struct Classes {
    quotes: [u64; GROUP],
    /// With the opening quote, and without the closing one.
    strings: [u64; GROUP],
    /// All but the white space between tokens.
    solid: [u64; GROUP],
    opens: [u64; GROUP],
    closes: [u64; GROUP],
    colons: [u64; GROUP],
    commas: [u64; GROUP],
    /// Those whose innermost open bracket is an object's.
    in_object: [u64; GROUP],
    // These may be within strings too.
    digits: [u64; GROUP],
    zeros: [u64; GROUP],
    minuses: [u64; GROUP],
    pluses: [u64; GROUP],
    dots: [u64; GROUP],
    exponents: [u64; GROUP],
}

/// The positions of a mask's bits.
#[inline(always)]
fn positions(mut mask: u64) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let at = (mask != 0).then_some(mask.trailing_zeros() as usize)?;
        mask &= mask - 1;
        Some(at)
    })
}

/// What the blocks so far have left for the next.
#[derive(Default)]
struct Scan {
    /// Not zero once a rule is broken.
    flaws: u64,
    is_too_deep: bool,
    depth: usize,
    /// A bit for each open bracket, set if it is an object's. The innermost is the lowest.
    objects: u128,
    /// All ones or all zeros.
    in_string: u64,
    /// One if the block begins with an escaped byte.
    escaped: u64,
    tokens: [Carry; 12],
    numbers: [Carry; 8],
}

impl Scan {
    fn of(text: &str) -> Self {
        dispatch!(Level::new(), simd => Self::run(simd, text.as_bytes()))
    }

    #[inline(always)]
    fn run<S: Simd>(simd: S, text: &[u8]) -> Self {
        let (mut scan, (blocks, rest)) = (Self::default(), text.as_chunks());
        // A value is due at the start, as it is after a comma.
        scan.tokens[0] = Carry(1);
        // There is always some padding, which ends the last token.
        let (last, mut classes) = (padded(rest, b' '), Classes::default());
        for first in (0..=blocks.len()).step_by(GROUP) {
            let count = GROUP.min(blocks.len() + 1 - first);
            if count < GROUP {
                classes = Classes::default();
            }
            for lane in 0..count {
                let block = u8x64::load_array_ref(simd, blocks.get(first + lane).unwrap_or(&last));
                scan.classify(Block(block), &text[(first + lane) * BLOCK..], &mut classes, lane);
            }
            scan.check_tokens(simd, &classes, &text[first * BLOCK..]);
        }
        scan
    }

    /// Checks the strings and the brackets of the block with which `text` begins.
    #[inline(always)]
    fn classify<S: Simd>(&mut self, block: Block<S>, text: &[u8], into: &mut Classes, lane: usize) {
        let (quotes, strings) = self.strings(block, text);
        let blank = block.is(b' ') | block.is(b'\n') | block.is(b'\r') | block.is(b'\t');
        let (folded, (opens, closes)) = (block.folded(), block.brackets(strings));
        let commas = block.is(b',') & !strings;
        let braces = block.0.simd_eq(folded.0).to_bitmask();
        let (in_object, in_none) = self.brackets(opens, closes, braces);
        self.flaws |= (strings & block.below(b' ')) | (commas & in_none);

        into.quotes[lane] = quotes;
        into.strings[lane] = strings;
        into.solid[lane] = strings | !blank;
        into.opens[lane] = opens;
        into.closes[lane] = closes;
        into.colons[lane] = block.is(b':') & !strings;
        into.commas[lane] = commas;
        into.in_object[lane] = in_object;
        into.digits[lane] = Block(block.0 - b'0').below(10);
        into.zeros[lane] = block.is(b'0');
        into.minuses[lane] = block.is(b'-');
        into.pluses[lane] = block.is(b'+');
        into.dots[lane] = block.is(b'.');
        into.exponents[lane] = folded.is(b'e');
    }

    /// The quotes of the block with which `text` begins, and its [strings](Classes::strings).
    #[inline(always)]
    fn strings<S: Simd>(&mut self, block: Block<S>, text: &[u8]) -> (u64, u64) {
        let quotes = block.is(b'"') & !self.escapes(block.is(b'\\'), text);
        let strings =
            [1, 2, 4, 8, 16, 32].iter().fold(quotes, |odd, by| odd ^ odd << by) ^ self.in_string;
        self.in_string = (strings >> 63).wrapping_neg();
        (quotes, strings)
    }

    /// Checks each token of the group with which `text` begins against the one before it.
    #[inline(always)]
    fn check_tokens<S: Simd>(&mut self, simd: S, classes: &Classes, text: &[u8]) {
        let Classes { quotes, strings, solid, opens, closes, colons, commas, in_object, .. } =
            classes;
        let load = |masks| u64x8::load_array_ref(simd, masks);
        let (quotes, strings, blank) = (load(quotes), load(strings), !load(solid));
        let (opens, closes, colons, commas) =
            (load(opens), load(closes), load(colons), load(commas));
        let scalars = !(strings | quotes | blank | opens | closes | colons | commas);

        // Each step has a carry of its own.
        let [a, b, c, d, e, f, g, h, i, j, k, l] = &mut self.tokens;
        let after_separator = b.skip(a.next(colons | commas), blank);
        let after_open = d.skip(c.next(opens), blank);
        let keys = f.skip(e.next((opens | commas) & load(in_object)), blank) & !closes;
        let key_ends = g.skip(keys, strings);
        let after_key = i.skip(h.next(key_ends), blank);
        let past_scalar = j.next(scalars);
        let past_value =
            k.next(closes | (quotes & !strings & !key_ends)) | (past_scalar & !scalars);
        let after_value = l.skip(past_value, blank);
        let values = opens | quotes | scalars;
        let misplaced = (after_separator & !values)
            | (after_open & !(values | closes))
            | (keys & !quotes)
            | (after_key ^ colons)
            | (after_value & !(commas | closes));

        let Classes { digits, zeros, minuses, pluses, dots, exponents, .. } = classes;
        let (digits, minuses, dots) = (load(digits), load(minuses), load(dots));
        let (signs, exponents) = (minuses | load(pluses), load(exponents));
        let starts = scalars & !past_scalar;
        let [a, b, c, d, e, f, g, h] = &mut self.numbers;
        let integer = (starts & digits) | a.next(starts & minuses);
        let after_zero = b.next(integer & load(zeros));
        let after_integer = c.skip(integer, digits);
        let fraction = d.next(after_integer & dots);
        let after_fraction = e.skip(fraction, digits) | (after_integer & !dots);
        let sign = f.next(after_fraction & exponents);
        let exponent = g.next(sign & signs) | (sign & !signs);
        let after_number = h.skip(exponent, digits) | (after_fraction & !exponents);
        let misspelled = ((integer | fraction | exponent) & !digits)
            | (after_zero & digits)
            | (after_number & scalars);
        self.flaws |= (misplaced | misspelled).simd_ne(0).to_bitmask();

        let words = starts & !(digits | minuses);
        for lane in positions(words.simd_ne(0).to_bitmask()) {
            for at in positions(words[lane]) {
                self.flaws |= u64::from(!starts_with_word(&text[lane * BLOCK + at..]));
            }
        }
    }

    /// Checks what follows each backslash, and gives those bytes.
    #[inline(always)]
    fn escapes(&mut self, backslashes: u64, text: &[u8]) -> u64 {
        let mut escaped = mem::take(&mut self.escaped);
        for at in positions(backslashes) {
            if escaped >> at & 1 == 0 {
                escaped |= 2 << at;
                self.escaped = u64::from(at == BLOCK - 1);
                self.flaws |= u64::from(!match text[at + 1..] {
                    [b'"' | b'\\' | b'/' | b'b' | b'f' | b'n' | b'r' | b't', ..] => true,
                    [b'u', a, b, c, d, ..] => {
                        [a, b, c, d].iter().fold(true, |all, it| all & IS_HEX[usize::from(*it)])
                    }
                    _ => false,
                });
            }
        }
        escaped
    }

    /// Matches the brackets. Gives the bytes whose innermost is an object's, and those within none.
    #[inline(always)]
    fn brackets(&mut self, opens: u64, closes: u64, braces: u64) -> (u64, u64) {
        let context = |scan: &Self| [scan.objects as u64 & 1, u64::from(scan.depth == 0)];
        let mut masks = context(self).map(u64::wrapping_neg);
        for at in positions(opens | closes) {
            let is_brace = braces >> at & 1;
            if opens >> at & 1 == 1 {
                (self.objects, self.depth) =
                    (self.objects << 1 | u128::from(is_brace), self.depth + 1);
                self.is_too_deep |= self.depth > MAX_JSON_DEPTH;
                self.flaws |= u64::from(self.is_too_deep);
            } else {
                self.flaws |= u64::from(self.depth == 0) | ((self.objects as u64 & 1) ^ is_brace);
                (self.objects, self.depth) = (self.objects >> 1, self.depth.saturating_sub(1));
            }
            for (mask, now) in masks.iter_mut().zip(context(self)) {
                *mask ^= (*mask ^ now.wrapping_neg()) & u64::MAX << at;
            }
        }
        masks.into()
    }
}

/// Looking digits up takes no branch, which text in `\u` escapes would keep mistaking.
const IS_HEX: [bool; 256] = {
    let (mut table, mut byte) = ([false; 256], 0_u8);
    while byte.is_ascii() {
        table[byte as usize] = byte.is_ascii_hexdigit();
        byte += 1;
    }
    table
};

#[inline(always)]
fn starts_with_word(text: &[u8]) -> bool {
    let rest = match text.split_first_chunk() {
        Some((b"true" | b"null", rest)) | Some((b"fals", [b'e', rest @ ..])) => rest,
        _ => return false,
    };
    matches!(rest, [] | [b',' | b']' | b'}' | b' ' | b'\n' | b'\r' | b'\t', ..])
}
