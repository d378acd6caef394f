//! Removes from a job's view what only its owner and admins may read: its command line and its
//! paths, wherever they appear.

use super::{Analysis, JobView};
use crate::api::stacks::FileRow;
use crate::api::steps::StepView;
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

/// Returns the folders above a path. A top-level folder without spaces, such as `/tmp`, is left
/// out, because it is no secret and a finding's advice may name it.
fn ancestors(path: &str) -> impl Iterator<Item = &str> {
    let all = path.match_indices('/').map(|(end, _)| &path[..end]);
    all.filter(|folder| folder.rfind('/') > Some(0) || folder.contains(' '))
}

/// Returns the folders to hide: those of the absolute paths in `text`, and those at any level above
/// `files`. `text` is split at spaces, so a folder whose name has spaces can be recognised only
/// from `files`.
fn folders(files: &[FileRow], text: &str) -> Vec<String> {
    let words = text.split([' ', '`', '"', '(']).filter(|word| word.starts_with('/'));
    let paths = words.filter(|word| !word.starts_with("/dev/"));
    let paths = paths.chain(files.iter().map(|file| &*file.path));
    let folders = paths.filter_map(|path| Some(path.rsplit_once('/')?.0));
    let folders = folders.chain(files.iter().flat_map(|file| ancestors(&file.path)));
    folders.filter(|folder| folder.len() > 1 && folder.contains('/')).map(String::from).collect()
}

/// Removes the private strings and all folders from a finding's text.
fn hide(text: &str, private: &[String], files: &[FileRow]) -> String {
    let mut hidden = [private, &folders(files, text)].concat();
    // Hide the longest string first. Hiding a folder before a longer path within it would leave the
    // rest of that path visible.
    hidden.sort_by_key(|it| std::cmp::Reverse(it.len()));
    hidden.iter().fold(text.into(), |text, private| text.replace(private, "[private]"))
}

impl JobView {
    /// Returns the view for other users, and for reports that may be shared. The names of functions
    /// and files are not removed here: a shared report needs them, and they are never added to
    /// another user's view.
    pub fn redacted(mut self) -> Self {
        let has_failed = self.state == JobState::Failed && self.array.is_none();
        self.reason = self.reason.and_then(|reason| public_reason(reason, has_failed));
        let mut private = vec![std::mem::take(&mut self.command)];
        self.changes.clear();
        private.extend(self.output.take());
        private.extend(self.errors.take());
        private.push(std::mem::take(&mut self.folder));
        self.requested.mail_to = None;
        if let Some(slurm) = &mut self.requested.slurm {
            slurm.mail_user = None;
            private.extend(slurm.comment.take());
            private.extend(slurm.extra.take());
        }
        // A site's own finding can quote any of these private strings, so they are removed from
        // findings too. A single word reveals at most a program's name, so it is left in.
        private.retain(|text| text.len() > 1 && text.contains([' ', '/']));
        if let Some(Analysis { findings, files, steps, .. }) = &mut self.analysis {
            steps.iter_mut().for_each(StepView::redact);
            for text in findings.iter_mut().flat_map(|one| [&mut one.message, &mut one.advice]) {
                *text = hide(text, &private, files);
            }
        }
        self
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_finding_keeps_a_files_name_and_loses_its_folder() {
        let files = [FileRow { path: "/data/my runs/a.h5".into(), ..FileRow::default() }];
        let text = "It read /data/my runs/a.h5 and `/home/a/case/in/b.txt`. Use /dev/shm or /tmp.";
        assert_eq!(
            hide(text, &["/home/a/case".into()], &files),
            "It read [private]/a.h5 and `[private]/b.txt`. Use /dev/shm or /tmp."
        );
    }

    #[test]
    fn a_finding_loses_a_folder_with_spaces_that_is_far_above_the_files() {
        let files = [FileRow { path: "/tmp/my runs/cats/1.jpg".into(), ..FileRow::default() }];
        assert_eq!(
            hide("It opened files in /tmp/my runs, often.", &[], &files),
            "It opened files in [private], often."
        );
        assert_eq!(hide("Copy them to /tmp first.", &[], &files), "Copy them to /tmp first.");
    }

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
