//! Finds the function that takes more wall time in one job than it took in another.

use std::collections::BTreeMap;

use anthill_protocol::job::stacks::Activity;
use serde::{Deserialize, Serialize};

use super::places::{Place, Places};
use super::totals::Totals;
use super::{Diagnosis, largest, sum_by_key, sum_where};

/// The most sites that are compared between two jobs. Those with the most time are chosen.
const MAX_SITES: usize = 200;

/// The wall time of the stacks that have both the same anchor (see [`Places::anchor`]) and the same
/// innermost function outside the language's runtime.
#[derive(Debug, Clone)]
pub(super) struct Site {
    innermost: String,
    place: Place,
    seconds: f64,
}

/// The function whose wall time grew most, with its time in each job.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Growth {
    place: Place,
    seconds: f64,
    usual_seconds: f64,
}

pub(super) fn sites(places: &Places, totals: &Totals) -> Vec<Site> {
    let mut sites = BTreeMap::<_, Vec<(u32, f64)>>::new();
    let own = Activity::ALL.into_iter();
    // Leave out waits for a CPU and suspensions, which other work causes and no function does.
    let own = own.filter(|it| !matches!(it, Activity::CpuWait | Activity::Suspended));
    for &(stack, seconds) in own.flat_map(|activity| totals.stacks(activity)) {
        let parts = [places.anchor(stack), places.working[stack as usize]];
        sites.entry(parts.map(|part| places.function(part))).or_default().push((stack, seconds));
    }
    let mut sites = Vec::from_iter(sites.iter().map(|it| (it, sum_where(it.1, |_| true))));
    sites.sort_by(|a, b| b.1.total_cmp(&a.1));
    let named = sites.into_iter().take(MAX_SITES).filter_map(|((functions, stacks), seconds)| {
        let innermost = places.profile.frames[functions[1] as usize].name.clone();
        Some(Site { innermost, place: places.place(stacks)?, seconds })
    });
    named.collect()
}

impl Diagnosis {
    /// Functions are matched by name, since the program may have been rebuilt.
    pub fn growth_since(&self, earlier: &Self) -> Option<Growth> {
        if earlier.sites.is_empty() {
            return None;
        }
        let signed = || {
            let now = self.sites.iter().map(|site| (site, site.seconds));
            now.chain(earlier.sites.iter().map(|site| (site, -site.seconds)))
        };
        let (function, _) = largest(sum_by_key(signed().map(|(it, t)| (&it.place.function, t))))?;
        let is_inside = |site: &Site| site.place.function == *function;
        let inside = signed().filter(|(site, _)| is_inside(site));
        let (innermost, _) = largest(sum_by_key(inside.map(|(it, t)| (&it.innermost, t))))?;
        let site = self.sites.iter().find(|it| is_inside(it) && it.innermost == *innermost)?;
        let [seconds, usual_seconds] = [self, earlier]
            .map(|job| job.sites.iter().filter(|it| is_inside(it)).map(|it| it.seconds).sum());
        Some(Growth { place: site.place.clone(), seconds, usual_seconds })
    }
}
