//! The part of a job that its page shows, which is kept in the page's link.

use anthill_protocol::api::stacks::{Clock, StackSelection, TreeSize};
use serde::{Deserialize, Serialize};

use crate::server::error::HttpError;
use crate::server::parameters::{self, Zoom};

#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Selection {
    pub(super) from: Option<String>,
    pub(super) to: Option<String>,
    /// The metric that the heat map shows.
    pub(super) heat: Option<String>,
    pub(super) clock: Option<Clock>,
    pub(super) rank: Option<u32>,
    /// The rank that `rank` is compared with.
    pub(super) against: Option<u32>,
    pub(super) thread: Option<u32>,
    pub(super) step: Option<String>,
    pub(super) command: Option<String>,
}

impl Selection {
    pub(super) fn zoom(&self) -> Zoom {
        Zoom { from: self.from.clone(), to: self.to.clone() }
    }

    pub(super) fn is_zoomed(&self) -> bool {
        self.from.is_some() || self.to.is_some()
    }

    pub(super) fn is_whole_job(&self) -> bool {
        let has_name = self.step.is_some() || self.command.is_some();
        !self.is_zoomed() && self.rank.or(self.thread).is_none() && !has_name
    }

    /// Returns the query for this selection's stacks, with a tree for the flame graph.
    pub(super) fn stacks(&self, clock: Clock) -> Result<StackSelection, HttpError> {
        let [from, to] = parameters::period(&self.from, &self.to, None)?;
        let Self { rank, thread, step, command, .. } = self.clone();
        let tree = TreeSize::Pruned;
        Ok(StackSelection { rank, thread, step, command, node: None, from, to, clock, tree })
    }

    /// Returns a link to the current page, with a changed selection.
    pub(super) fn link(&self, change: impl FnOnce(&mut Self)) -> String {
        let mut changed = self.clone();
        change(&mut changed);
        format!("?{}", parameters::written(&changed))
    }

    pub(super) fn link_to_period(&self, from: impl ToString, to: impl ToString) -> String {
        self.link(|selection| {
            selection.from = Some(from.to_string());
            selection.to = Some(to.to_string());
        })
    }
}
