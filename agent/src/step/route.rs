//! The way from a conductor to each of its job's nodes.

use std::ffi::OsString;

use anthill_protocol::launch::Layout;
use anthill_protocol::link::{self, LinkError, StepLink};
use anthill_protocol::message::MAX_MESSAGE_BYTES;
use anthill_protocol::{JobId, Name, hosts};

use super::wire::{Call, Farewell, Line, Place};
use super::{StepError, porter};
use crate::job_dir::JobDir;
use crate::variables;

const BUFFER_BYTES: usize = 1 << 16;

pub struct Route {
    pub(super) layout: Layout,
    link: Option<StepLink>,
    /// The share that we are inside, if any.
    pub(super) here: Option<(JobDir, usize)>,
    /// Whether the job is there for the one step that takes this route.
    pub(super) owns: bool,
}

/// An attached job lasts as long as this does.
pub struct Tenancy(Line);

impl Tenancy {
    /// Completes if the job ends first.
    pub async fn lapse(&mut self) {
        let _ = link::receive::<()>(&mut self.0, MAX_MESSAGE_BYTES).await;
    }

    pub async fn end(mut self, exit_code: i32) {
        if link::send(&mut self.0, &Farewell { exit_code, reason: None }).await.is_ok() {
            self.lapse().await;
        }
    }
}

impl Route {
    pub fn from_outside(layout: Layout) -> Result<Self, StepError> {
        let link = layout.credential.as_deref().map(StepLink::new).transpose()?;
        Ok(Self { layout, link, here: None, owns: true })
    }

    /// To a job that something else keeps going.
    pub fn as_guest(layout: Layout) -> Result<Self, StepError> {
        Ok(Self { owns: false, ..Self::from_outside(layout)? })
    }

    pub async fn occupy(&self) -> Result<Tenancy, StepError> {
        let mut line = self.call(0, &Call::Own).await?;
        link::receive::<()>(&mut line, MAX_MESSAGE_BYTES).await.map_err(self.lost(0))?;
        Ok(Tenancy(line))
    }

    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    pub fn from_inside(dir: JobDir) -> Result<Self, StepError> {
        let (layout, share) = dir.layout()?;
        Ok(Self { here: Some((dir, share)), ..Self::as_guest(layout)? })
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

    /// For a step, the first node is that of its rank 0.
    pub(super) fn variables(&self, places: &[Place]) -> [(OsString, OsString); 3] {
        let first = places.first().map_or(0, |place| place.share);
        [
            ("ANTHILL_FIRST_NODE", self.node(first).to_string()),
            ("ANTHILL_FIRST_ADDRESS", variables::host(&self.layout, first).into()),
            ("ANTHILL_NODE_COUNT", places.len().to_string()),
        ]
        .map(|(name, value)| (name.into(), value.into()))
    }

    pub(super) fn lost(&self, share: usize) -> impl Fn(LinkError) -> StepError {
        move |error| StepError::Node(self.node(share).clone(), error)
    }

    pub(super) async fn call(&self, share: usize, call: &Call) -> Result<Line, StepError> {
        let connect = async {
            let mut line: Line =
                match (&self.here, self.link.as_ref().zip(self.layout.addresses.get(share))) {
                    (Some((dir, here)), _) if *here == share => {
                        let (ours, theirs) = tokio::io::duplex(BUFFER_BYTES);
                        tokio::spawn(porter::serve(Box::new(theirs), dir.clone()));
                        Box::new(ours)
                    }
                    (_, Some((link, address))) => Box::new(link.connect(address).await?),
                    (_, None) => return Err(LinkError::Closed),
                };
            link::send(&mut line, call).await.map(|()| line)
        };
        connect.await.map_err(self.lost(share))
    }
}
