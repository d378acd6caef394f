//! Slurm's node states.

use anthill_protocol::api::view::{MachineState, NodeView};
use anthill_protocol::rpc::request::DrainState;
use jiff::Timestamp;

/// Returns the long and short names of a node's allocation state.
pub fn allocation_names(node: &NodeView) -> (&'static str, &'static str) {
    match node.cpus_allocated {
        0 => ("idle", "idle"),
        held if held < node.cpus => ("mixed", "mix"),
        _ => ("allocated", "alloc"),
    }
}

/// Returns the long and short names of a node's state, as `sinfo` prints them.
pub fn names(node: &NodeView) -> (&'static str, &'static str) {
    match node.state {
        MachineState::Up => allocation_names(node),
        MachineState::Draining => ("draining", "drng"),
        MachineState::Drained => ("drained", "drain"),
        MachineState::Unreachable => ("down*", "down*"),
        MachineState::Down => ("down", "down"),
    }
}

/// Returns a node's base state and its flag, as `scontrol` and `--json` give them.
pub fn flags(node: &NodeView) -> Vec<String> {
    let base = if node.state == MachineState::Down { "down" } else { allocation_names(node).0 };
    let flag = match node.state {
        MachineState::Draining | MachineState::Drained => Some("DRAIN"),
        MachineState::Unreachable => Some("NOT_RESPONDING"),
        MachineState::Up | MachineState::Down => None,
    };
    [base].into_iter().chain(flag).map(str::to_ascii_uppercase).collect()
}

/// Returns who took a node out of service, and when. Where Slurm would name its own user, the name
/// is `anthill`.
pub fn reason_author(node: &NodeView) -> Option<(&str, Timestamp)> {
    let silent_since = node.seen_at.filter(|_| node.state == MachineState::Unreachable);
    Some((node.drained_by.as_deref().unwrap_or("anthill"), node.drained_at.or(silent_since)?))
}

/// Converts a Slurm node state such as `drained*` or `mixed^` into a drain state, or `None` if
/// ordinary jobs can start there.
pub fn drain_state(state: &str, reason: &str, max_reason_bytes: usize) -> Option<DrainState> {
    let state = state.trim().to_ascii_lowercase();
    let is = |words: &[&str]| words.iter().any(|word| state.starts_with(word));
    let is_down = is(&["down", "future"]);
    // `^` means that a reboot is under way. `@` means that one is pending, and jobs still start.
    if !(is_down || is(&["drain", "fail", "inval", "maint", "reboot"]) || state.ends_with('^')) {
        return None;
    }
    let reason = match reason.trim() {
        "" | "none" => format!("its state in Slurm is {state}"),
        reason => reason[..reason.floor_char_boundary(max_reason_bytes)].into(),
    };
    Some(DrainState { is_down, reason })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_node_is_closed_in_every_state_in_which_no_job_starts() {
        for state in ["inval", "reboot", "reboot^", "mixed^", "maint", "drained*", "failing"] {
            assert!(drain_state(state, "none", 100).is_some_and(|it| !it.is_down), "{state}");
        }
        for state in ["idle", "idle~", "mixed@", "allocated+", "completing", "planned"] {
            assert_eq!(drain_state(state, "none", 100), None, "{state}");
        }
        assert_eq!(
            drain_state("down*", "fan", 100),
            Some(DrainState { is_down: true, reason: "fan".into() })
        );
    }
}
