//! The text of a Nagios check that is failing.
//!
//! The text travels as a label of the series `check_text`. It therefore reaches reactions together
//! with the check's status, wherever they run, and stays in history for a replay.

use std::time::{Duration, Instant};

use anthill_formats::export::printable;

const MAX_CHARS: usize = 160;
/// How long a text is kept while the status stays the same. A check often prints a figure that
/// differs each time, and each new text is a new series.
const MIN_LIFETIME: Duration = Duration::from_secs(60);

#[derive(Clone, Debug, PartialEq)]
pub(super) struct CheckText {
    pub(super) status: i32,
    pub(super) text: String,
}

impl CheckText {
    /// Takes the first line of the check's output, without its performance data. Returns `None`
    /// for a check that passed or printed nothing. Health checks that were not written for Nagios
    /// often complain on standard error, so its last line is the fallback.
    pub(super) fn of(status: i32, output: &str, errors: &str) -> Option<Self> {
        let is_filled = |line: &&str| !line.trim().is_empty();
        let summary = output.lines().find(is_filled).and_then(|line| line.split('|').next());
        let line = summary.filter(is_filled).or_else(|| errors.lines().rfind(is_filled))?;
        let words: Vec<&str> = line.split_whitespace().take(MAX_CHARS).collect();
        let text = printable(&words.join(" ")).chars().take(MAX_CHARS).collect();
        (status != 0).then_some(Self { status, text })
    }
}

/// The text that samples carry for one check, and since when.
#[derive(Default)]
pub(super) struct PublishedText(Option<(CheckText, Instant)>);

impl PublishedText {
    /// Returns the text to publish, given that of the latest reading.
    pub(super) fn update(
        &mut self,
        latest: Option<&CheckText>,
        now: Instant,
    ) -> Option<&CheckText> {
        let stands = self.0.as_ref().zip(latest).is_some_and(|((old, since), new)| {
            old == new || old.status == new.status && now.duration_since(*since) < MIN_LIFETIME
        });
        if !stands {
            self.0 = latest.map(|text| (text.clone(), now));
        }
        self.0.as_ref().map(|(text, _)| text)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn text(status: i32, output: &str, errors: &str) -> Option<String> {
        CheckText::of(status, output, errors).map(|found| found.text)
    }

    #[test]
    fn the_text_is_the_first_line_of_a_failing_check_as_plain_text() {
        let output = "\nCRITICAL:\t/scratch is not mounted | free=0B\r\nmore\n";
        assert_eq!(text(2, output, "noise").unwrap(), "CRITICAL: /scratch is not mounted");
        assert_eq!(text(1, "| load=9", "first\nERROR: no swap\n\n").unwrap(), "ERROR: no swap");
        assert_eq!(text(2, "a\x1b[2Jb\u{202e}", "").unwrap(), r"a\u{1b}[2Jb\u{202e}");
        assert_eq!(text(0, "OK", ""), None);
        assert_eq!(text(2, "", " \n"), None);
    }

    #[test]
    fn a_checks_text_is_cut_at_160_characters() {
        for length in [160, 161, 100_000] {
            assert_eq!(text(2, &"é".repeat(length), "").unwrap(), "é".repeat(160));
        }
    }

    #[test]
    fn a_checks_text_changes_with_its_status_and_otherwise_once_a_minute() {
        let start = Instant::now();
        let mut published = PublishedText::default();
        let mut at = |seconds, status, output: &str| {
            let latest = CheckText::of(status, output, "");
            let now = start + Duration::from_secs(seconds);
            published.update(latest.as_ref(), now).map(|found| found.text.clone())
        };
        assert_eq!(at(0, 1, "load 8").unwrap(), "load 8");
        assert_eq!(at(59, 1, "load 9").unwrap(), "load 8");
        assert_eq!(at(60, 1, "load 9").unwrap(), "load 9");
        assert_eq!(at(61, 2, "load 90").unwrap(), "load 90");
        assert_eq!(at(62, 0, "load 1"), None);
    }
}
