//! Expands file name patterns, such as `%j` in the path of a job's log.

use super::slurm::SlurmCompat;
use crate::ids::{JobId, Name};

/// The value that Slurm gives `%a` outside an array.
const NO_INDEX: u64 = 4_294_967_294;
const MAX_WIDTH: usize = 10;

/// The values that a pattern can refer to. Unless `slurm` is set, only `%j`, `%A`, `%a` and `%%`
/// are expanded.
#[derive(Clone, Copy)]
pub struct PatternVars<'a> {
    pub job: JobId,
    pub slurm: Option<&'a SlurmCompat>,
    pub name: &'a str,
    pub user: &'a str,
    /// The node, with its index among the job's or the step's nodes.
    pub node: Option<(&'a Name, usize)>,
    pub step: Option<u64>,
    pub rank: u32,
}

impl PatternVars<'_> {
    pub fn for_job(job: JobId) -> Self {
        Self { job, slurm: None, name: "", user: "", node: None, step: None, rank: 0 }
    }

    fn value(&self, letter: char, width: usize) -> Option<String> {
        let job = self.job;
        let padded = |number: u64| format!("{number:0width$}");
        Some(match (letter, self.slurm) {
            ('%', _) if width == 0 => "%".into(),
            (_, None) if width > 0 => return None,
            ('A', _) => padded(job.number()),
            ('j', None) => job.to_string(),
            ('a', None) => job.index().unwrap_or(0).to_string(),
            (_, None) => return None,
            ('a', _) => padded(job.index().map_or(NO_INDEX, u64::from)),
            ('J', Some(slurm)) if self.step.is_some() => {
                format!("{}.{}", padded(slurm.number(job)), self.step?)
            }
            ('j' | 'J', Some(slurm)) => padded(slurm.number(job)),
            ('s', _) => self.step.map_or("batch".into(), padded),
            ('t', _) => padded(self.rank.into()),
            ('n', _) => padded(self.node.map_or(0, |(_, place)| place as u64)),
            ('N', _) => self.node?.0.to_string(),
            ('u', _) => self.user.into(),
            ('x', _) => self.name.into(),
            _ => return None,
        })
    }

    pub fn expand(&self, pattern: &str) -> String {
        if self.slurm.is_some() && pattern.contains('\\') {
            return pattern.replace('\\', "");
        }
        let mut filled = String::new();
        let mut rest = pattern;
        while let Some((text, tail)) = rest.split_once('%') {
            let letters = tail.trim_start_matches(|c: char| c.is_ascii_digit());
            let width = tail[..tail.len() - letters.len()].parse().unwrap_or(0).min(MAX_WIDTH);
            let value = letters.chars().next().and_then(|letter| self.value(letter, width));
            rest = if value.is_some() { &letters[1..] } else { tail };
            filled.extend([text, value.as_deref().unwrap_or("%")]);
        }
        filled + rest
    }
}

/// Whether the pattern has a `%` placeholder with any of these letters.
pub fn has_placeholder(pattern: &str, letters: &str) -> bool {
    let text = pattern.replace("%%", "");
    let mut placeholders =
        text.split('%').skip(1).map(|tail| tail.trim_start_matches(char::is_numeric));
    placeholders.any(|tail| tail.starts_with(|letter| letters.contains(letter)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slurm_placeholders_expand_only_for_slurm_compatible_jobs() {
        let compat = SlurmCompat::default();
        let node = "n1".parse().unwrap();
        let ours = PatternVars { name: "é", user: "u", ..PatternVars::for_job(JobId::new(5)) };
        let pattern = "%x-%4j-%N-%u-%t-%a-%A-%J-%n-%s-%q-%%j-%é%";
        assert_eq!(ours.expand(pattern), "%x-%4j-%N-%u-%t-0-5-%J-%n-%s-%q-%j-%é%");
        let batch = PatternVars { slurm: Some(&compat), node: Some((&node, 0)), ..ours };
        assert_eq!(batch.expand(pattern), "é-0005-n1-u-0-4294967294-5-5-0-batch-%q-%j-%é%");
        assert_eq!(
            PatternVars { step: Some(2), rank: 7, ..batch }.expand("%J-%s-%3t"),
            "5.2-2-007"
        );
        assert_eq!(batch.expand(r"\%j"), "%j");
        assert!(has_placeholder("a%03t", "t") && !has_placeholder("a%%t%j", "t"));
    }
}
