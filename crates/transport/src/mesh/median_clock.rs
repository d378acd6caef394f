//! The median of the collectors' wall clocks, which is a reference that all of them share.

use anthill_protocol::Name;

use super::Mesh;

/// Of two middle values, the lower one is taken, so that every collector picks the same clock.
fn median(mut skews_ms: Vec<i64>) -> i64 {
    skews_ms.sort_unstable();
    skews_ms.get(skews_ms.len().saturating_sub(1) / 2).copied().unwrap_or(0)
}

/// Converts a skew from this collector's clock to the median clock.
fn against_median(skew_seconds: i64, median_ms: i64) -> i64 {
    skew_seconds.saturating_sub(median_ms.saturating_add(500).div_euclid(1000))
}

impl Mesh {
    /// How far the median of the reachable collectors' clocks is ahead of this collector's.
    pub fn median_skew_ms(&self) -> i64 {
        median(self.reports().into_values().map(|report| report.skew_ms).collect())
    }

    /// How far a node's clock was ahead of the median clock when the node was last heard from.
    pub fn node_skew_seconds(&self, node: &Name) -> Option<i64> {
        let skew_seconds = self.live().heartbeat(node)?.steady_skew_seconds()?;
        Some(against_median(skew_seconds, self.median_skew_ms()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_collector_finds_the_same_skew_for_a_node() {
        // The node's clock is right. The collectors' clocks are this many seconds ahead.
        for (clocks, expected) in
            [(vec![0_i64, 60, 0], 0), (vec![0, -60, 0], 0), (vec![0, 60], 0), (vec![0, -60], 60)]
        {
            for &own in &clocks {
                let skews_ms = clocks.iter().map(|clock| 1000 * (clock - own)).collect();
                assert_eq!(against_median(-own, median(skews_ms)), expected, "{own} of {clocks:?}");
            }
        }
    }
}
