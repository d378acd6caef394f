//! Assigns each part of a job to a row of a report, and names and orders the rows.

use std::cmp::Ordering;

use anthill_protocol::api::usage::{
    Grouping, Groupings, NO_FINDING_KEY, PackageAccess, UNFINISHED_KEY, UNKNOWN_KEY,
};
use anthill_protocol::{JobId, User};

use super::UsagePass;
use crate::storage::job_index::{IndexedJob, Symbol};

/// A row's period, and its value for each of the report's groupings. A value is a job's id, or a
/// symbol with any further detail in its high half.
pub(super) type Key = (usize, [u64; 2]);

/// The values of the rows that have no symbol.
const UNKNOWN: u64 = u64::MAX;
const UNFINISHED: u64 = u64::MAX - 1;
const NO_FINDING: u64 = u64::MAX - 2;

impl UsagePass<'_> {
    pub(super) fn key_of(
        &self,
        groupings: Groupings,
        id: JobId,
        entry: &IndexedJob,
        node: Symbol,
    ) -> [u64; 2] {
        let value = |by| self.value(by, id, entry, node);
        [value(groupings.0), groupings.1.map_or(0, value)]
    }

    fn value(&self, by: Grouping, id: JobId, entry: &IndexedJob, node: Symbol) -> u64 {
        match (by, &entry.assessment) {
            // A user name's former holder gets a separate row, whose value has the uid plus one in
            // its high half.
            (Grouping::User, _) => {
                let former = self.index.former_uid(entry).map_or(0, |uid| u64::from(uid) + 1);
                former << Symbol::BITS | u64::from(entry.user)
            }
            (Grouping::Account, _) => entry.account.into(),
            (Grouping::Association, _) => {
                u64::from(entry.user) << Symbol::BITS | u64::from(entry.account)
            }
            (Grouping::Partition, _) => entry.partition.into(),
            (Grouping::Node, _) => node.into(),
            (Grouping::Job, _) => id.key(),
            (Grouping::Name, _) => entry.name.into(),
            (Grouping::Application | Grouping::Finding, None) => {
                if entry.state.is_finished() {
                    UNKNOWN
                } else {
                    UNFINISHED
                }
            }
            (Grouping::Application, Some(it)) => {
                let name = if self.may_name_package(entry) { it.application } else { it.command };
                name.map_or(UNKNOWN, u64::from)
            }
            (Grouping::Finding, Some(it)) => {
                it.findings.first().map_or(NO_FINDING, |(kind, _)| u64::from(*kind))
            }
        }
    }

    fn may_name_package(&self, entry: &IndexedJob) -> bool {
        match &self.query.package_access {
            PackageAccess::None => false,
            PackageAccess::OwnJobs(user) => {
                user.name == self.index.names.text(entry.user)
                    && User::uid_matches(user.uid, self.index.owner_uid(entry))
            }
            PackageAccess::All => true,
        }
    }

    /// The parts of a value's label, in the order in which rows are sorted.
    fn label_parts(&self, by: Grouping, value: u64) -> (&str, &str, u64) {
        let text = |half: u64| self.index.names.text(half as Symbol);
        match (by, value) {
            (Grouping::Job, _) => ("", "", value),
            (Grouping::Association, _) => (text(value), text(value >> Symbol::BITS), 0),
            (_, UNKNOWN) => (UNKNOWN_KEY, "", 0),
            (_, UNFINISHED) => (UNFINISHED_KEY, "", 0),
            (_, NO_FINDING) => (NO_FINDING_KEY, "", 0),
            _ => (text(value), "", value >> Symbol::BITS),
        }
    }

    pub(super) fn label(&self, by: Grouping, value: u64) -> String {
        match (by, self.label_parts(by, value)) {
            (Grouping::Job, _) => JobId::from_key(value).to_string(),
            (Grouping::Association, (account, user, _)) => format!("{account}/{user}"),
            (_, (name, _, 0)) => name.into(),
            (_, (name, _, uid_plus_one)) => format!("{name} (uid {})", uid_plus_one - 1),
        }
    }

    pub(super) fn compare_keys(&self, groupings: Groupings, ours: &Key, theirs: &Key) -> Ordering {
        let parts = |values: [u64; 2]| {
            groupings.iter().zip(values).map(|(by, value)| self.label_parts(by, value))
        };
        parts(ours.1).cmp(parts(theirs.1)).then(ours.0.cmp(&theirs.0))
    }
}
