//! The front page, with its map of the nodes, and the page that lists all nodes.

use anthill_protocol::alert::{AlertFilter, AlertView};
use anthill_protocol::api::search::JobFilter;
use anthill_protocol::api::status::{NodeStatus, Status};
use anthill_protocol::api::view::{JobView, MachineState, NodeView};
use anthill_protocol::rpc::request::Request;
use anthill_protocol::units::{format_count, format_size};
use askama::Template;
use axum::Extension;

use super::{Frame, PageResult, Tile, format, render};
use crate::server::state::Session;

const JOBS_ON_FRONT_PAGE: usize = 10;
/// The most nodes that the front page lists. In a larger cluster, only the nodes that need
/// attention are listed.
const NODES_ON_FRONT_PAGE: usize = 16;

#[derive(Template)]
#[template(path = "overview.html")]
struct Overview {
    frame: Frame,
    status: Status,
    nodes: Vec<NodeView>,
    alerts: Vec<AlertView>,
    /// The latest jobs, or `None` on the page that lists all nodes.
    jobs: Option<Vec<JobView>>,
}

impl Overview {
    /// Returns the enrolled nodes to list, each with its resources if it has connected.
    fn rows(&self) -> Vec<(&NodeStatus, Option<&NodeView>)> {
        let rows = self.status.nodes.iter().map(|agent| {
            let index = self.nodes.binary_search_by_key(&&agent.name, |node| &node.name);
            (agent, index.ok().map(|index| &self.nodes[index]))
        });
        if self.jobs.is_none() || rows.len() <= NODES_ON_FRONT_PAGE {
            return rows.collect();
        }
        let needing_attention = rows.filter(|(agent, node)| {
            node.is_none_or(|node| node.avoided) || agent.lost_samples > Some(0)
        });
        needing_attention.take(NODES_ON_FRONT_PAGE).collect()
    }

    /// Returns the nodes for the map, sorted so that `node-2` comes before `node-10`.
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
        let all = self.status.nodes.len() as u64;
        let cpus = sum(|node| node.cpus.into());
        let up = sum(|node| (node.state == MachineState::Up).into());
        let held = sum(|node| node.cpus_allocated.into());
        let memory = sum(|node| node.memory_bytes);
        let memory_held = sum(|node| node.memory_allocated_bytes);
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

async fn page(session: &Session, title: &str, jobs: Option<Vec<JobView>>) -> PageResult {
    let status = session.request(Request::Status).await?;
    let nodes = session.request(Request::Nodes).await?;
    let alerts = session.request(Request::Alerts(AlertFilter::all_firing())).await?;
    render(Overview { frame: session.frame(title, true), status, nodes, alerts, jobs })
}

pub(super) async fn overview(session: Extension<Session>) -> PageResult {
    let filter = JobFilter {
        all: true,
        limit: Some(JOBS_ON_FRONT_PAGE),
        is_live: true,
        folds_arrays: true,
        ..JobFilter::default()
    };
    page(&session, "Cluster", Some(session.request(Request::Jobs(filter)).await?)).await
}

pub(super) async fn nodes(session: Extension<Session>) -> PageResult {
    page(&session, "Nodes", None).await
}
