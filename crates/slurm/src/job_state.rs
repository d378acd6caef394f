//! Slurm's job states, and the Anthill state that each corresponds to.

use anthill_protocol::job::JobState::{self, *};

use self::Phase::{In, Requeued, Transitional};

/// What one of Slurm's states means in Anthill.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Phase {
    In(JobState),
    /// A transitional state that does not show which state comes next.
    Transitional,
    /// An attempt after which the job was requeued.
    Requeued,
}

/// Each of Slurm's states, with its short code and its meaning. An Anthill job is shown in the
/// first state that has its meaning. A state without a code cannot be named in a filter.
const STATES: [(&str, &str, Phase); 30] = [
    ("PENDING", "PD", In(Pending)),
    ("RUNNING", "R", In(Running)),
    ("SUSPENDED", "S", In(Suspended)),
    ("COMPLETED", "CD", In(Completed)),
    ("FAILED", "F", In(Failed)),
    ("CANCELLED", "CA", In(Cancelled)),
    ("TIMEOUT", "TO", In(Timeout)),
    ("OUT_OF_MEMORY", "OOM", In(OutOfMemory)),
    ("NODE_FAIL", "NF", In(NodeFail)),
    ("PREEMPTED", "PR", In(Preempted)),
    ("CONFIGURING", "CF", In(Pending)),
    ("REQUEUE_HOLD", "RH", In(Pending)),
    ("REQUEUE_FED", "RF", In(Pending)),
    ("RESV_DEL_HOLD", "RD", In(Pending)),
    ("SPECIAL_EXIT", "SE", In(Pending)),
    ("STOPPED", "ST", In(Suspended)),
    ("LAUNCH_FAILED", "", In(Failed)),
    ("REVOKED", "RV", In(Cancelled)),
    ("DEADLINE", "DL", In(Timeout)),
    // `sacct` cuts OUT_OF_MEMORY short in a column of the default width.
    ("OUT_OF_ME", "", In(OutOfMemory)),
    ("BOOT_FAIL", "BF", In(NodeFail)),
    ("REQUEUED", "RQ", Requeued),
    ("COMPLETING", "CG", Transitional),
    ("RESIZING", "RS", Transitional),
    ("SIGNALING", "SI", Transitional),
    ("STAGE_OUT", "SO", Transitional),
    ("UPDATE_DB", "", Transitional),
    ("POWER_UP_NODE", "", Transitional),
    ("RECONFIG_FAIL", "", Transitional),
    ("EXPEDITING", "", Transitional),
];

#[derive(Debug, thiserror::Error)]
#[error("{0} is not a job's state")]
pub struct UnknownState(String);

impl Phase {
    /// Parses a state as Slurm prints it, such as `CANCELLED by 1000` or `OUT_OF_ME+`.
    pub(crate) fn parse(text: &str) -> Option<Self> {
        let word = text.split([' ', '+']).next()?;
        STATES.iter().find(|(name, ..)| name.eq_ignore_ascii_case(word)).map(|&(.., phase)| phase)
    }
}

/// Returns Slurm's name and short code for a state. Slurm shows a job on an unresponsive node as
/// running.
pub fn name_and_code(state: JobState) -> (&'static str, &'static str) {
    let phase = In(if state == Unreachable { Running } else { state });
    STATES.iter().find(|row| row.2 == phase).map_or(("", ""), |&(name, code, _)| (name, code))
}

/// Parses a filter such as `PD,running` or `all` into the states that are shown by those names. It
/// may also name states that no Anthill job is ever shown in, such as `COMPLETING`.
pub fn parse_filter(list: &str) -> Result<Vec<JobState>, UnknownState> {
    let mut states = Vec::new();
    for word in list.to_ascii_uppercase().split(',').map(str::trim) {
        let is_named =
            |name: &str, code: &str| !code.is_empty() && ["ALL", name, code].contains(&word);
        let mut named = STATES.iter().filter(|(name, code, _)| is_named(name, code)).peekable();
        if named.peek().is_none() {
            return Err(UnknownState(word.into()));
        }
        for &(name, _, phase) in named {
            if let In(state) = phase
                && name_and_code(state).0 == name
            {
                states.push(state);
                states.extend((state == Running).then_some(Unreachable));
            }
        }
    }
    Ok(states)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_filter_selects_the_states_that_are_shown_by_its_names() {
        assert_eq!(parse_filter("pd, RUNNING").unwrap(), [Pending, Running, Unreachable]);
        assert!(parse_filter("CF,completing,stopped").unwrap().is_empty());
        assert_eq!(parse_filter("all").unwrap().len(), 11);
        assert!(["", "done", "UPDATE_DB"].iter().all(|list| parse_filter(list).is_err()));
    }
}
