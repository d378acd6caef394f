//! The menus that choose whose stacks are shown.

use anthill_formats::export::stacks::labels;
use anthill_protocol::api::stacks::{Clock, StackChoices};
use anthill_protocol::api::view::{JobView, RankView};

use crate::pages::selection::Selection;

pub(super) struct Menu {
    pub(super) label: &'static str,
    /// The query parameter that the menu sets.
    pub(super) name: &'static str,
    /// Each option's value and text.
    pub(super) options: Vec<(String, String)>,
    pub(super) chosen: String,
    /// The busiest rank, which a comparison shows if the user has chosen only a baseline.
    pub(super) busiest: Option<u32>,
}

/// Builds a menu whose first option, `none`, selects nothing. A menu with no real choice is left out.
fn menu<T: ToString>(
    [label, name, none]: [&'static str; 3],
    values: &[T],
    chosen: &Option<T>,
) -> Option<Menu> {
    let options = values.iter().map(|value| (value.to_string(), value.to_string()));
    (values.len() > 1 || chosen.is_some()).then(|| Menu {
        label,
        name,
        options: [(String::new(), none.into())].into_iter().chain(options).collect(),
        chosen: chosen.as_ref().map(T::to_string).unwrap_or_default(),
        busiest: None,
    })
}

pub(super) fn clock(chosen: Clock) -> Menu {
    let options = [Clock::Cpu, Clock::Wall].map(|one| (one.to_string(), labels::clock(one).into()));
    let chosen = chosen.to_string();
    Menu { label: "Show", name: "clock", options: options.into(), chosen, busiest: None }
}

/// Builds a saved report's menu of periods, from their values and texts.
pub(super) fn periods(mut options: Vec<(String, String)>) -> Option<Menu> {
    (!options.is_empty()).then(|| {
        options.insert(0, (String::new(), "whole run".into()));
        Menu { label: "Period", name: "period", options, chosen: String::new(), busiest: None }
    })
}

pub(super) fn for_job(
    job: &JobView,
    choices: &StackChoices,
    selection: &Selection,
    chosen_clock: Clock,
) -> Vec<Menu> {
    let work = |rank: &RankView| rank.work_seconds.unwrap_or(0.0);
    let ranks = job.analysis.iter().flat_map(|analysis| &analysis.ranks);
    let busiest = ranks.max_by(|a, b| work(a).total_cmp(&work(b))).map(|rank| rank.rank);
    let rank = menu(["Rank", "rank", "all"], &choices.ranks, &selection.rank);
    let against = selection.rank.and(selection.against);
    let menus = [
        Some(clock(chosen_clock)),
        rank.map(|rank| Menu { busiest, ..rank }),
        menu(["Compared with rank", "against", "none"], &choices.ranks, &against),
        menu(["Command", "command", "all"], &choices.commands, &selection.command),
        menu(["Thread", "thread", "all"], &choices.threads, &selection.thread),
        menu(["Step", "step", "all"], &choices.steps, &selection.step),
    ];
    menus.into_iter().flatten().collect()
}
