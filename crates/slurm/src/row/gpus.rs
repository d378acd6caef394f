//! Counts the GPUs in Slurm's lists of trackable resources (TRES).
//!
//! The spelling depends on the version and the field: `gpu:2`, `gres:gpu:a100:2`, `gres/gpu:2`,
//! `gres/gpu:a100=2`, or `gres/gpu` for one.

/// Returns the number of GPUs in a TRES list, or `None` if it names none.
pub(super) fn count(list: &str) -> Option<u32> {
    let entries: Vec<Entry> = list.split(',').filter_map(Entry::parse).collect();
    // An allocation lists the total as well as each type's count, so prefer the total.
    let total = entries.iter().find(|entry| !entry.has_type).map(|entry| entry.count);
    total.or_else(|| entries.iter().map(|entry| entry.count).reduce(u32::saturating_add))
}

struct Entry {
    has_type: bool,
    count: u32,
}

impl Entry {
    fn parse(text: &str) -> Option<Self> {
        let text = text.trim().to_ascii_lowercase();
        let mut words = text.split(['/', ':', '=']).map(str::trim).skip_while(|it| *it == "gres");
        if words.next()? != "gpu" {
            return None;
        }
        let words: Vec<&str> = words.collect();
        Some(match words.last().and_then(|word| word.parse().ok()) {
            Some(count) => Self { has_type: words.len() > 1, count },
            None => Self { has_type: !words.is_empty(), count: 1 },
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_is_counted_once() {
        for (list, gpus) in [
            ("gpu:2", Some(2)),
            ("gres:gpu", Some(1)),
            ("gres:gpu:a100", Some(1)),
            ("gres:nic:4,gres:gpu:2080:3", Some(3)),
            ("cpu=2,gres/gpu=4", Some(4)),
            ("gres/gpu:a100=1,gres/gpu:v100=2,gres/gpu=3", Some(3)),
            ("gres/gpu:a100=1,gres/gpu:1g.5gb=2", Some(3)),
            ("cpu=2,gres/gpumem=80,license/gpu=1", None),
        ] {
            assert_eq!(count(list), gpus, "{list}");
        }
    }
}
