//! The front page with its map of the nodes, and the full list of them.

use anthill_protocol::alert::{AlertFilter, AlertView};
use anthill_protocol::request::Request;
use anthill_protocol::search::JobFilter;
use anthill_protocol::status::{NodeStatus, Status};
use anthill_protocol::units::{format_count, format_size};
use anthill_protocol::view::{JobView, MachineState, NodeView};
use askama::Template;
use axum::Extension;

use super::{Frame, Page, Tile, shown};
use crate::{Visitor, words};

const JOBS_ON_FRONT_PAGE: usize = 10;
/// Of a larger cluster, the front page lists only so many of the nodes that need attention.
const NODES_ON_FRONT_PAGE: usize = 16;

#[derive(Template)]
#[template(path = "overview.html")]
struct Overview {
    frame: Frame,
    status: Status,
    nodes: Vec<NodeView>,
    alerts: Vec<AlertView>,
    /// `None` on the page that lists all the nodes.
    jobs: Option<Vec<JobView>>,
}

impl Overview {
    /// Enrolled nodes, each with what it offers once it has joined.
    fn rows(&self) -> Vec<(&NodeStatus, Option<&NodeView>)> {
        let rows = self.status.nodes.iter().map(|agent| {
            let place = self.nodes.binary_search_by_key(&&agent.name, |node| &node.name);
            (agent, place.ok().map(|place| &self.nodes[place]))
        });
        if self.jobs.is_none() || rows.len() <= NODES_ON_FRONT_PAGE {
            return rows.collect();
        }
        let amiss = rows.filter(|(agent, node)| {
            node.is_none_or(|node| node.avoided) || agent.lost_samples > Some(0)
        });
        amiss.take(NODES_ON_FRONT_PAGE).collect()
    }

    /// With `node-2` before `node-10`.
    fn map(&self) -> Vec<&NodeView> {
        let mut nodes: Vec<&NodeView> = self.nodes.iter().collect();
        nodes.sort_by_key(|node| {
            let name = node.name.as_str();
            (name.trim_end_matches(|c: char| c.is_ascii_digit()), name.len())
        });
        nodes
    }

    fn tiles(&self) -> [Tile; 4] {
        let sum = |of: fn(&NodeView) -> u64| self.nodes.iter().map(of).fold(0, u64::saturating_add);
        let (all, cpus) = (self.status.nodes.len() as u64, sum(|node| node.cpus.into()));
        let (up, held) = (
            sum(|node| (node.state == MachineState::Up).into()),
            sum(|node| node.cpus_allocated.into()),
        );
        let (memory, memory_held) =
            (sum(|node| node.memory_bytes), sum(|node| node.memory_allocated_bytes));
        let busy: f64 = self
            .nodes
            .iter()
            .filter_map(|node| node.cpu_used_cores)
            .fold(0.0, |sum, one| sum + one);
        let tile = |name, used, against: String, part: f64, whole: u64| Tile {
            name,
            used,
            against: format!("of {against}"),
            share: Some(part / whole.max(1) as f64),
            detail: String::new(),
        };
        [
            tile("Nodes up", up.to_string(), all.to_string(), up as f64, all),
            tile("Given to jobs", held.to_string(), format_count(cpus, "CPU"), held as f64, cpus),
            tile("Busy", format!("{busy:.1}"), format_count(cpus, "CPU"), busy, cpus),
            tile(
                "Memory given to jobs",
                format_size(memory_held),
                format_size(memory),
                memory_held as f64,
                memory,
            ),
        ]
    }

    fn firing(&self) -> String {
        format_count(self.alerts.len() as u64, "alert")
    }

    fn tone(&self) -> &'static str {
        match &self.status {
            Status { survives_failure: true, .. } => "fine",
            Status { quorum: false, .. } => "critical",
            Status { collectors, .. } if collectors.len() == 1 => "hint",
            _ => "warning",
        }
    }
}

async fn page(visitor: &Visitor, title: &str, jobs: Option<Vec<JobView>>) -> Page {
    let (status, nodes) = (visitor.ask(Request::Status).await?, visitor.ask(Request::Nodes).await?);
    let alerts = visitor.ask(Request::Alerts(AlertFilter::every_firing())).await?;
    shown(Overview { frame: visitor.frame(title, true), status, nodes, alerts, jobs })
}

pub(super) async fn overview(visitor: Extension<Visitor>) -> Page {
    let filter = JobFilter {
        all: true,
        limit: Some(JOBS_ON_FRONT_PAGE),
        is_live: true,
        folds_arrays: true,
        ..JobFilter::default()
    };
    page(&visitor, "Cluster", Some(visitor.ask(Request::Jobs(filter)).await?)).await
}

pub(super) async fn nodes(visitor: Extension<Visitor>) -> Page {
    page(&visitor, "Nodes", None).await
}
