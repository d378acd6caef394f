//! Connects a step launcher to the step daemon on each of its job's nodes.

use std::ffi::OsString;

use anthill_protocol::ids::hosts;
use anthill_protocol::job::launch::Layout;
use anthill_protocol::rpc::message::MAX_MESSAGE_BYTES;
use anthill_protocol::{JobId, Name};
use anthill_transport::error::LinkError;
use anthill_transport::link::{self, StepLink};

use super::wire::{DaemonRequest, NodePlacement, StepConnection, StepExit};
use super::{StepError, step_daemon};
use crate::attempt::environment;
use crate::attempt::job_dir::JobDir;

const BUFFER_BYTES: usize = 1 << 16;

pub struct JobRoute {
    pub(super) layout: Layout,
    link: Option<StepLink>,
    /// The job's directory and this node's index in the layout, if this process is inside the job.
    pub(super) here: Option<(JobDir, usize)>,
    /// Whether the job exists only for this step, and ends with it.
    pub(super) owns_job: bool,
}

/// Keeps an attached job alive. The job ends when this is dropped.
pub struct JobLease(StepConnection);

impl JobLease {
    /// Completes when the job ends by itself.
    pub async fn expired(&mut self) {
        let _ = link::receive::<()>(&mut self.0, MAX_MESSAGE_BYTES).await;
    }

    pub async fn end(mut self, exit_code: i32) {
        if link::send(&mut self.0, &StepExit { exit_code, reason: None }).await.is_ok() {
            self.expired().await;
        }
    }
}

impl JobRoute {
    pub fn from_outside(layout: Layout) -> Result<Self, StepError> {
        let link = layout.credential.as_deref().map(StepLink::new).transpose()?;
        Ok(Self { layout, link, here: None, owns_job: true })
    }

    /// A route to a job that this process does not own.
    pub fn without_ownership(layout: Layout) -> Result<Self, StepError> {
        Ok(Self { owns_job: false, ..Self::from_outside(layout)? })
    }

    pub async fn acquire_lease(&self) -> Result<JobLease, StepError> {
        let mut connection = self.connect(0, &DaemonRequest::Own).await?;
        link::receive::<()>(&mut connection, MAX_MESSAGE_BYTES)
            .await
            .map_err(self.node_error(0))?;
        Ok(JobLease(connection))
    }

    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    pub fn from_inside(dir: JobDir) -> Result<Self, StepError> {
        let (layout, share) = dir.layout()?;
        Ok(Self { here: Some((dir, share)), ..Self::without_ownership(layout)? })
    }

    pub fn job(&self) -> JobId {
        self.layout.attempt.job
    }

    pub fn tasks(&self) -> u32 {
        self.layout.shares.iter().map(|share| share.tasks).sum()
    }

    pub(super) fn node(&self, share: usize) -> &Name {
        &self.layout.shares[share].node
    }

    pub(super) fn share_of(&self, node: &Name) -> Result<usize, StepError> {
        self.layout.shares.iter().position(|share| share.node == *node).ok_or_else(|| {
            let nodes = hosts::fold(self.layout.shares.iter().map(|share| &share.node));
            StepError::Refused(format!("{node} is not one of the job's nodes, which are {nodes}"))
        })
    }

    /// The step's node variables. A step's first node is the one with its rank 0.
    pub(super) fn variables(&self, placements: &[NodePlacement]) -> [(OsString, OsString); 3] {
        let first = placements.first().map_or(0, |placement| placement.share);
        [
            ("ANTHILL_FIRST_NODE", self.node(first).to_string()),
            ("ANTHILL_FIRST_ADDRESS", environment::host(&self.layout, first).into()),
            ("ANTHILL_NODE_COUNT", placements.len().to_string()),
        ]
        .map(|(name, value)| (name.into(), value.into()))
    }

    pub(super) fn node_error(&self, share: usize) -> impl Fn(LinkError) -> StepError {
        move |error| StepError::Node(self.node(share).clone(), error)
    }

    pub(super) async fn connect(
        &self,
        share: usize,
        call: &DaemonRequest,
    ) -> Result<StepConnection, StepError> {
        let connecting = async {
            let mut connection: StepConnection =
                match (&self.here, self.link.as_ref().zip(self.layout.addresses.get(share))) {
                    (Some((dir, here)), _) if *here == share => {
                        let (ours, theirs) = tokio::io::duplex(BUFFER_BYTES);
                        tokio::spawn(step_daemon::serve(Box::new(theirs), dir.clone()));
                        Box::new(ours)
                    }
                    (_, Some((link, address))) => Box::new(link.connect(address).await?),
                    (_, None) => return Err(LinkError::Closed),
                };
            link::send(&mut connection, call).await.map(|()| connection)
        };
        connecting.await.map_err(self.node_error(share))
    }
}
