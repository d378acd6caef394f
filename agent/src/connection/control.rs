//! The control streams to a collector: receives its orders and queries, and reports the progress of
//! attempts.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::io;
use std::sync::Arc;

use anthill_protocol::AttemptId;
use anthill_protocol::job::attempt_profile::{AgentQuery, AgentReply};
use anthill_protocol::job::clock_step::ClockStep;
use anthill_protocol::job::launch::Progress;
use anthill_protocol::node::Inventory;
use anthill_protocol::rpc::message::{
    AttemptReport, Hello, MAX_MESSAGE_BYTES, Order, StreamHeader,
};
use anthill_transport::blocking::run_blocking;
use anthill_transport::error::LinkError;
use anthill_transport::link;
use bytes::Bytes;
use quinn::{Connection, RecvStream, SendStream};
use tokio::sync::{Mutex, watch};

/// The progress of each attempt that this node still tracks.
pub type HeldAttempts = BTreeMap<AttemptId, Progress>;

/// The clock steps of each attempt during which the node's clock was set.
pub(crate) type StepsByAttempt = BTreeMap<AttemptId, Vec<ClockStep>>;

/// Runs a node's jobs. The agent implements this with supervisors, and the simulation with a
/// stand-in.
pub trait JobRunner: Send + Sync {
    fn held(&self) -> watch::Receiver<HeldAttempts>;

    /// Carries out an order from a collector. This may block.
    fn handle_order(self: Arc<Self>, order: Order);

    /// Answers a query from a collector. This may block.
    fn answer_query(&self, query: AgentQuery) -> AgentReply;

    /// Returns the jumps of the node's clock during each attempt. After a new jump, the receiver
    /// from [`Self::held`] reports a change.
    fn clock_steps(&self) -> StepsByAttempt {
        StepsByAttempt::new()
    }

    /// The encoded stack profile that an ended attempt left, if any. This may block.
    fn final_stack_profile(&self, attempt: AttemptId) -> Option<Bytes>;
}

fn new_report(
    attempt: AttemptId,
    progress: Progress,
    clock_steps: Vec<ClockStep>,
) -> AttemptReport {
    AttemptReport { attempt, progress, attempt_profile: None, stack_profile: None, clock_steps }
}

/// Adds the profiles that an ended attempt left to its report. This blocks.
fn with_profiles(jobs: &dyn JobRunner, mut report: AttemptReport) -> AttemptReport {
    let query = AgentQuery::AttemptProfile { attempt: report.attempt, with_output: false };
    if matches!(&report.progress, Progress::Ended(outcome) if outcome.has_attempt_profile)
        && let AgentReply::AttemptProfile(attempt_profile) = jobs.answer_query(query)
    {
        report.attempt_profile = attempt_profile;
    }
    AttemptReport { stack_profile: jobs.final_stack_profile(report.attempt), ..report }
}

pub(crate) struct ControlChannel {
    inventory: Inventory,
    jobs: Arc<dyn JobRunner>,
    /// Locked while an order is being carried out, which may outlast the connection that it came
    /// on.
    order_lock: Arc<Mutex<()>>,
}

impl ControlChannel {
    pub(crate) fn new(inventory: Inventory, jobs: Arc<dyn JobRunner>) -> Self {
        Self { inventory, jobs, order_lock: Arc::default() }
    }

    pub(crate) async fn run(&self, connection: &Connection) -> Result<Infallible, LinkError> {
        // Wait until any order from the previous collector has been carried out, so that the first
        // message to this one lists the attempts that the node really holds.
        drop(self.order_lock.lock().await);
        let (mut reports, orders) = connection.open_bi().await?;
        let held = self.jobs.held().borrow().keys().copied().collect();
        let hello = Hello { inventory: self.inventory.clone(), held };
        link::send(&mut reports, &StreamHeader::Control(hello.into())).await?;
        tokio::select! {
            failure = self.report(reports) => failure,
            failure = self.receive_orders(orders) => failure,
            failure = self.serve_queries(connection) => failure,
        }
    }

    /// Reports each stage of an attempt once per connection, until an order says to forget the
    /// attempt.
    async fn report(&self, mut stream: SendStream) -> Result<Infallible, LinkError> {
        let mut held = self.jobs.held();
        let mut reported = BTreeMap::new();
        let mut reported_steps = StepsByAttempt::new();
        loop {
            let mut reports = Vec::new();
            {
                let held = held.borrow_and_update();
                let is_reportable = |progress: &Progress| *progress != Progress::Launched;
                reported.retain(|attempt, _| held.get(attempt).is_some_and(is_reportable));
                for (&attempt, progress) in
                    held.iter().filter(|(_, progress)| is_reportable(progress))
                {
                    if reported.insert(attempt, progress.has_ended()) != Some(progress.has_ended())
                    {
                        reports.push(new_report(attempt, progress.clone(), Vec::new()));
                    }
                }
            }
            // Clock steps are sent first, since a collector ignores those of an attempt that has
            // ended.
            let steps = self.jobs.clock_steps();
            for (&attempt, own) in &steps {
                if reported_steps.get(&attempt) != Some(own) {
                    let report = new_report(attempt, Progress::Launched, own.clone());
                    link::send(&mut stream, &report).await?;
                }
            }
            reported_steps = steps;
            for mut report in reports {
                if report.progress.has_ended() {
                    let jobs = self.jobs.clone();
                    report = run_blocking(move || with_profiles(&*jobs, report)).await;
                }
                link::send(&mut stream, &report).await?;
            }
            held.changed().await.map_err(io::Error::other)?;
        }
    }

    async fn serve_queries(&self, connection: &Connection) -> Result<Infallible, LinkError> {
        loop {
            let (mut send, mut receive) = connection.accept_bi().await?;
            let jobs = self.jobs.clone();
            tokio::spawn(async move {
                let query = link::receive(&mut receive, MAX_MESSAGE_BYTES).await?;
                if let AgentQuery::StackProfile(_) = query {
                    let _ = send.set_priority(link::LOW_PRIORITY);
                }
                link::send(&mut send, &run_blocking(move || jobs.answer_query(query)).await).await
            });
        }
    }

    async fn receive_orders(&self, mut stream: RecvStream) -> Result<Infallible, LinkError> {
        loop {
            let order = link::receive(&mut stream, MAX_MESSAGE_BYTES).await?;
            let jobs = self.jobs.clone();
            let order_lock = self.order_lock.clone().lock_owned().await;
            run_blocking(move || {
                jobs.handle_order(order);
                drop(order_lock);
            })
            .await;
        }
    }
}
