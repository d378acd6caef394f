//! Decides which jobs' stacks are kept. Stack archives never expire, and users can create any
//! number of them by running jobs. Without a bound, the archives could push everyone's samples out
//! of the disk budget.

/// The size limit of an archive while room is scarce. The limit grows by `SCARCE_BYTES_PER_SECOND`
/// for each second that the job ran on each node.
const SCARCE_BYTES: f64 = 16_384.0;
const SCARCE_BYTES_PER_SECOND: f64 = 64.0;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum StackRoom {
    #[default]
    Ample,
    Scarce,
    Exhausted,
}

impl StackRoom {
    /// Judges the room from the disk budget and `kept_bytes`, which is the size of the journal and
    /// the checkpoints. Neither of those expires with age.
    pub(crate) fn new(kept_bytes: u64, budget_bytes: u64) -> Self {
        if kept_bytes > budget_bytes / 4 {
            Self::Exhausted
        } else if kept_bytes > budget_bytes / 8 {
            Self::Scarce
        } else {
            Self::Ample
        }
    }

    /// Whether there is room for the archive of a job that ran for `node_seconds` on all its nodes.
    pub(crate) fn admits(self, bytes: usize, node_seconds: f64) -> bool {
        match self {
            Self::Ample => true,
            Self::Scarce => bytes as f64 <= SCARCE_BYTES + SCARCE_BYTES_PER_SECOND * node_seconds,
            Self::Exhausted => false,
        }
    }

    /// What `anthill status` says after this collector's name.
    pub(crate) fn warning(self) -> Option<String> {
        let (lost, share) = match self {
            Self::Ample => return None,
            Self::Scarce => ("short jobs' large call stacks", "an eighth"),
            Self::Exhausted => ("new jobs' call stacks", "a quarter"),
        };
        Some(format!(
            "does not keep {lost}, because jobs' records and stacks take over {share} of its disk \
             budget; raise the budget or enlarge the disk"
        ))
    }
}

#[cfg(test)]
mod tests {
    use super::StackRoom::{self, Ample, Exhausted, Scarce};

    #[test]
    fn room_for_stacks_is_scarce_past_an_eighth_of_the_budget_and_ends_past_a_quarter() {
        let rooms = [100, 101, 200, 201].map(|bytes| StackRoom::new(bytes, 800));
        assert_eq!(rooms, [Ample, Scarce, Scarce, Exhausted]);
        assert_eq!([22_784, 22_785].map(|bytes| Scarce.admits(bytes, 100.0)), [true, false]);
        assert!(Ample.admits(2 << 20, 0.0) && !Exhausted.admits(1, 1e6));
    }
}
