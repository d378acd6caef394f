//! Removes from a job's view what only its owner and admins may read: its command line and its
//! paths, wherever they appear.

use super::JobView;
use crate::job::JobState;

/// Prefixes of a supervisor's message about a failed start, each with a public summary that omits
/// the path or command. The first match is used.
const FAILED_STARTS: [(&str, &str); 4] = [
    ("cannot enter ", "its working directory could not be entered"),
    ("cannot write the job's output ", "its output could not be written"),
    ("the command ", "its command could not be run"),
    ("cannot ", "it could not be started"),
];

/// Prefixes of failure reasons that quote nothing from the user.
const PUBLIC_FAILURES: [&str; 8] = [
    "killed by ",
    "reached its limit of ",
    "rank ",
    "the tasks on ",
    "its step daemon ",
    // Earlier releases stored this name for the step daemon.
    "its porter ",
    "the node knows no user ",
    "this node's ",
];

/// Returns the part of a reason that others may see. A failed job's own processes may have written
/// its reason, so that is withheld unless it has a known form.
fn public_reason(reason: String, has_failed: bool) -> Option<String> {
    if let Some((_, summary)) = FAILED_STARTS.iter().find(|(start, _)| reason.starts_with(start)) {
        return Some((*summary).into());
    }
    let is_public = !has_failed || PUBLIC_FAILURES.iter().any(|start| reason.starts_with(start));
    is_public.then_some(reason)
}

impl JobView {
    /// Returns the view for other users, and for reports that may be shared.
    pub fn redacted(mut self) -> Self {
        let has_failed = self.state == JobState::Failed && self.array.is_none();
        self.reason = self.reason.and_then(|reason| public_reason(reason, has_failed));
        let mut private = vec![std::mem::take(&mut self.command)];
        private.extend(self.output.take());
        private.extend(self.errors.take());
        private.push(std::mem::take(&mut self.folder));
        private.extend(self.requested.slurm.as_mut().and_then(|slurm| slurm.comment.take()));
        // A site's own finding can quote any of these private strings, so they are removed from
        // findings too. A single word reveals at most a program's name, so it is left in.
        private.retain(|text| text.len() > 1 && text.contains([' ', '/']));
        for finding in self.analysis.iter_mut().flat_map(|analysis| &mut analysis.findings) {
            for text in &private {
                finding.message = finding.message.replace(text, "[private]");
                finding.advice = finding.advice.replace(text, "[private]");
            }
        }
        self
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failures_reason_is_public_only_if_it_is_of_a_known_kind() {
        let shown = |reason: &str, has_failed| public_reason(reason.into(), has_failed);
        let unwritten = "cannot write the job's output to /home/a/x: Permission denied (on n2)";
        for has_failed in [true, false] {
            assert_eq!(shown(unwritten, has_failed).unwrap(), "its output could not be written");
        }
        assert_eq!(shown("/home/a/in.dat cannot be opened", true), None);
        assert_eq!(shown("killed by SIGSEGV", true).unwrap(), "killed by SIGSEGV");
        assert_eq!(shown("cancelled by a", false).unwrap(), "cancelled by a");
    }
}
