//! Measures the time that the Python interpreter took, as opposed to compiled libraries.

use anthill_protocol::job::stacks::{Activity, CodeKind, Frame, FrameKind};
use serde::{Deserialize, Serialize};

use super::places::{Place, Places};
use super::sum_where;
use super::totals::Totals;
use crate::tables::EMPTY_STACK;

/// The functions with which pandas and NumPy run Python code for each row or element.
const ROW_WISE_FUNCTIONS: [&str; 5] =
    ["iterrows", "itertuples", "apply_standard", "map_array", "_vectorize_call"];

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Interpreted {
    /// The time spent interpreting, other than for imports, as a share of the wall time.
    share: f64,
    /// The share of the wall time that was interpreted in or under `place`.
    place_share: f64,
    place: Option<Place>,
    /// Whether the time in `place` was in the user's own lines.
    is_own: bool,
    /// Whether a quarter of the time or more was in a library's loop over rows or elements.
    is_row_wise: bool,
}

impl Interpreted {
    pub(super) fn without_names(self) -> Self {
        Self { place: None, ..self }
    }
}

fn is_python(frame: &Frame) -> bool {
    frame.kind == FrameKind::Python
}

pub(super) fn interpreted(places: &Places, totals: &Totals) -> Option<Interpreted> {
    let profile = places.profile;
    let row_wise = profile.innermost(|it| is_python(it) && ROW_WISE_FUNCTIONS.contains(&&*it.name));
    let is_row_wise = |stack: usize| row_wise[stack] != EMPTY_STACK;
    let is_interpreted = |stack: usize| {
        // Compiled code counts only as the overhead of a library's loop, and not where the loop has
        // called the user's function or a maths library. A longer prefix has a higher number.
        let working = profile.leaf(places.working[stack]);
        let is_overhead = row_wise[stack] > places.users[stack] && working.code != CodeKind::Maths;
        (is_python(working) || is_overhead)
            && is_python(profile.leaf(places.users[stack]))
            && places.importing[stack] == EMPTY_STACK
    };
    let computing = totals.stacks(Activity::Computing).iter().copied();
    let stacks = Vec::from_iter(computing.filter(|it| is_interpreted(it.0 as usize)));
    let hotspot = places.hotspot(&stacks)?;
    let seconds = sum_where(&stacks, |_| true);
    Some(Interpreted {
        share: totals.share(seconds),
        place_share: totals.share(hotspot.seconds),
        place: Some(hotspot.place),
        is_own: hotspot.is_own,
        is_row_wise: sum_where(&stacks, is_row_wise) >= 0.25 * seconds,
    })
}
