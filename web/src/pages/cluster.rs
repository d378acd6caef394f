//! The front page, with its map of the nodes, and the page that lists all nodes.

use anthill_protocol::alert::{AlertFilter, AlertView};
use anthill_protocol::api::search::JobFilter;
use anthill_protocol::api::status::{NodeStatus, Status};
use anthill_protocol::api::view::{JobView, MachineState, NodeView};
use anthill_protocol::ids::hosts;
use anthill_protocol::rpc::request::Request;
use anthill_protocol::units::{format_count, format_size};
use askama::Template;
use axum::Extension;
use axum::extract::RawQuery;
use serde::{Deserialize, Serialize};

use super::pager::Pager;
use super::{Frame, PageResult, Tile, format, node_map, render};
use crate::server::parameters;
use crate::server::state::Session;

const JOBS_ON_FRONT_PAGE: usize = 10;
/// The most nodes that the front page lists. In a larger cluster, only the nodes that need
/// attention are listed.
const NODES_ON_FRONT_PAGE: usize = 16;
const NODES_PER_PAGE: usize = 200;

#[derive(Template)]
#[template(path = "overview.html")]
struct Overview {
    frame: Frame,
    status: Status,
    nodes: Vec<NodeView>,
    alerts: Vec<AlertView>,
    /// The latest jobs, or `None` on the page that lists all nodes.
    jobs: Option<Vec<JobView>>,
    asked: NodeListParameters,
    /// The nodes that match `asked` and are on the page of `pager`.
    selected: Vec<NodeStatus>,
    pager: Pager,
}

#[derive(Clone, Default, Serialize, Deserialize)]
struct NodeListParameters {
    /// A state, a list such as `node-[1-4]`, or a part of a name.
    find: Option<String>,
    page: Option<usize>,
}

/// Returns the nodes that a search finds, sorted so that `node-2` comes before `node-10`.
fn found_nodes<'a>(all: &'a [NodeStatus], find: &str) -> Vec<&'a NodeStatus> {
    let text = find.trim().to_lowercase();
    let listed = hosts::parse(find.trim()).unwrap_or_default();
    let mut found = Vec::from_iter(all.iter().filter(|node| {
        listed.contains(&node.name)
            || node.name.as_str().to_lowercase().contains(&text)
            || node.state.to_string() == text
    }));
    found.sort_by_key(|node| {
        let name = node.name.as_str();
        (name.trim_end_matches(|c: char| c.is_ascii_digit()), name.len())
    });
    found
}

impl Overview {
    fn view_of(&self, agent: &NodeStatus) -> Option<&NodeView> {
        let index = self.nodes.binary_search_by_key(&&agent.name, |node| &node.name).ok()?;
        Some(&self.nodes[index])
    }

    /// Returns the enrolled nodes that this page is about, each with its resources if it has
    /// connected.
    fn selected(&self) -> impl ExactSizeIterator<Item = (&NodeStatus, Option<&NodeView>)> {
        self.selected.iter().map(|agent| (agent, self.view_of(agent)))
    }

    fn rows(&self) -> Vec<(&NodeStatus, Option<&NodeView>)> {
        let rows = self.selected();
        if self.jobs.is_none() || rows.len() <= NODES_ON_FRONT_PAGE {
            return rows.collect();
        }
        let needing_attention = rows.filter(|(agent, node)| {
            node.is_none_or(|node| node.avoided) || agent.lost_samples > Some(0)
        });
        needing_attention.take(NODES_ON_FRONT_PAGE).collect()
    }

    fn mapped_nodes(&self) -> Vec<&NodeView> {
        self.selected().filter_map(|(_, node)| node).collect()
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

    /// Returns the latest alert that needs attention, which a silenced one does not.
    fn latest_alert(&self) -> Option<&AlertView> {
        self.alerts.iter().find(|alert| !alert.silenced)
    }

    fn has_silenced_alerts(&self) -> bool {
        self.alerts.iter().any(|alert| alert.silenced)
    }

    fn count_alerts(&self, silenced: bool) -> String {
        let count = self.alerts.iter().filter(|alert| alert.silenced == silenced).count();
        format_count(count as u64, "alert")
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

async fn page(
    session: &Session,
    title: &str,
    jobs: Option<Vec<JobView>>,
    asked: NodeListParameters,
) -> PageResult {
    let status: Status = session.request(Request::Status).await?;
    let found = found_nodes(&status.nodes, asked.find.as_deref().unwrap_or_default());
    let size = if jobs.is_some() { found.len().max(1) } else { NODES_PER_PAGE };
    let pager = Pager::new(asked.page, size, found.len(), |page| {
        parameters::written(&NodeListParameters { page: Some(page), ..asked.clone() })
    });
    let selected = found[pager.rows.clone()].iter().copied().cloned().collect();
    let nodes = session.request(Request::Nodes).await?;
    let alerts = session.request(Request::Alerts(AlertFilter::all_firing())).await?;
    render(Overview {
        frame: session.frame(title, true),
        status,
        nodes,
        alerts,
        jobs,
        asked,
        selected,
        pager,
    })
}

pub(super) async fn overview(session: Extension<Session>) -> PageResult {
    let filter = JobFilter {
        all: true,
        limit: Some(JOBS_ON_FRONT_PAGE),
        is_live: true,
        includes_findings: true,
        folds_arrays: true,
        ..JobFilter::default()
    };
    page(
        &session,
        "Cluster",
        Some(session.request(Request::Jobs(filter)).await?),
        NodeListParameters::default(),
    )
    .await
}

pub(super) async fn nodes(session: Extension<Session>, RawQuery(query): RawQuery) -> PageResult {
    page(&session, "Nodes", None, parameters::read(query.as_deref())?).await
}
