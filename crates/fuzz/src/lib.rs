//! Fuzzes a parser with random mutations of valid input. Other crates' tests share this crate.
//!
//! `ANTHILL_FUZZ_ROUNDS` sets the length of a run, and `ANTHILL_SEED` its random seed.

use std::panic::{AssertUnwindSafe, catch_unwind};

use fastrand::Rng;

/// Numbers at the edges of their types, and characters that separate, quote, or take several bytes.
const PIECES: &str = "0 1 -1 00 99 255 65536 2147483648 4294967295 4294967296 9223372036854775807 \
    -9223372036854775808 18446744073709551615 99999999999999999999999 1e308 1e-9 NaN inf null [] {} \
    - + . , : ; | % = # / \\ \" ' [ ] { } ( ) * x T Z \n \r \t \0 é İ ٣ ² 😀 \u{a0} \u{feff}";

fn mutate(input: &mut Vec<u8>, other: &[u8], rng: &mut Rng) {
    let start = rng.usize(..=input.len());
    let mut span = start..(start + rng.usize(..8)).min(input.len());
    let pieces: Vec<&str> = PIECES.split(' ').chain([" "]).collect();
    let piece = pieces[rng.usize(..pieces.len())].as_bytes();
    let new = match rng.u8(..8) {
        0 => Vec::new(),
        1 => span.clone().map(|_| rng.u8(..)).collect(),
        2 => input[span.clone()].repeat(rng.usize(2..20)),
        3 => other[rng.usize(..=other.len())..].iter().copied().take(rng.usize(..40)).collect(),
        4 => {
            span.end = span.start;
            piece.into()
        }
        _ => {
            let digits =
                |from: usize| input[from..].iter().take_while(|byte| byte.is_ascii_digit()).count();
            let number = (start..input.len()).find(|&at| digits(at) > 0);
            span = number.map_or(span, |at| at..at + digits(at));
            pieces[rng.usize(..21)].into()
        }
    };
    input.splice(span, new);
}

/// Calls `reads` with mutations of `seeds`. `reads` returns whether it accepted the input. It must
/// accept every seed, reject at least one mutation, and never panic.
pub fn fuzz(seeds: &[impl AsRef<[u8]>], mut reads: impl FnMut(&[u8]) -> bool) {
    let setting = |name, default| {
        std::env::var(name).map_or(default, |text| text.parse::<u64>().expect(name))
    };
    for seed in seeds.iter().map(AsRef::as_ref) {
        assert!(reads(seed), "the seed {} is refused", seed.escape_ascii());
    }
    let mut rng = Rng::with_seed(setting("ANTHILL_SEED", 0));
    let mut refused = 0;
    for _ in 0..setting("ANTHILL_FUZZ_ROUNDS", 1000) {
        let [mut input, other] =
            [(); 2].map(|()| seeds[rng.usize(..seeds.len())].as_ref().to_vec());
        for _ in 0..rng.usize(1..4) {
            mutate(&mut input, &other, &mut rng);
        }
        let Ok(is_taken) = catch_unwind(AssertUnwindSafe(|| reads(&input))) else {
            panic!("that was on {:?}", String::from_utf8_lossy(&input));
        };
        refused += u64::from(!is_taken);
    }
    assert!(refused > 0, "nothing was refused");
}

pub fn fuzz_text(seeds: &[&str], mut reads: impl FnMut(&str) -> bool) {
    fuzz(seeds, |bytes| reads(&String::from_utf8_lossy(bytes)));
}
