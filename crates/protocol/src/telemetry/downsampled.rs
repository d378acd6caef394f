//! A job's series, downsampled to a size that a page can draw however long the job ran and on
//! however many nodes.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// One value for each interval. A gap is `None`, never zero.
pub type Line = Vec<Option<f32>>;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct DownsampledSeries {
    /// The first point's Unix second.
    pub from: i64,
    pub interval_seconds: u64,
    pub points: usize,
    /// One track for each metric, by name.
    pub tracks: BTreeMap<String, Track>,
    /// If present, why the gaps may hide samples that exist.
    pub incomplete: Option<String>,
}

/// One metric, over all of a job's nodes, ranks or GPUs.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Track {
    /// The unit, if the metric's name does not give it.
    pub unit: Option<String>,
    /// How many nodes, ranks or GPUs the track covers.
    pub members: usize,
    /// The lowest sample from any member.
    pub min: Line,
    /// The median of the members' means.
    pub median: Line,
    /// The highest sample from any member, so that no spike is lost.
    pub max: Line,
    /// The means of each node, rank or GPU, or of groups of neighbouring ones. Only some metrics
    /// have rows.
    pub rows: Vec<TrackRow>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct TrackRow {
    pub name: String,
    pub values: Line,
}

impl Track {
    /// Every line, with the function that merges two of its points.
    fn lines(&mut self) -> impl Iterator<Item = (&mut Line, fn(f32, f32) -> f32)> {
        let mean: fn(f32, f32) -> f32 = f32::midpoint;
        let rows = self.rows.iter_mut().map(move |row| (&mut row.values, mean));
        [(&mut self.median, mean), (&mut self.min, f32::min), (&mut self.max, f32::max)]
            .into_iter()
            .chain(rows)
    }
}

impl DownsampledSeries {
    pub fn second(&self, point: usize) -> i64 {
        self.from + point as i64 * self.interval_seconds as i64
    }

    /// Halves the number of points by doubling the interval.
    pub fn halve(&mut self) {
        for (line, merge) in self.tracks.values_mut().flat_map(Track::lines) {
            *line =
                line.chunks(2).map(|pair| pair.iter().flatten().copied().reduce(merge)).collect();
        }
        self.points = self.points.div_ceil(2);
        self.interval_seconds *= 2;
    }

    /// Keeps the points that overlap these seconds.
    pub fn crop(&mut self, from: i64, to: i64) {
        let point = |second: i64| {
            (second.saturating_sub(self.from).max(0) as u64, self.interval_seconds.max(1))
        };
        let (from, interval) = point(from);
        let (to, _) = point(to);
        let end = (to.div_ceil(interval) as usize).min(self.points);
        let first = ((from / interval) as usize).min(end);
        for (line, _) in self.tracks.values_mut().flat_map(Track::lines) {
            *line = line[first..end].into();
        }
        self.from = self.second(first);
        self.points = end - first;
    }

    /// Drops the last point if the job has no data for it, because it has not arrived yet or falls
    /// after the job's end.
    pub fn trim(&mut self) {
        let mut own = self
            .tracks
            .iter()
            .filter(|(metric, _)| !metric.starts_with(super::metric::NODE_PREFIX));
        if self.points > 1 && own.all(|(_, track)| track.max.last() == Some(&None)) {
            self.crop(self.from, self.second(self.points - 1));
        }
    }

    /// Appends `later`, which must have the same interval and begin where this series ends.
    pub fn append(&mut self, later: Self) {
        let before = self.points;
        let after = self.points + later.points;
        let join = |line: &mut Line, more: Line| {
            line.resize(before, None);
            line.extend(more);
        };
        for (metric, more) in later.tracks {
            let track = self.tracks.entry(metric).or_default();
            track.members = track.members.max(more.members);
            join(&mut track.min, more.min);
            join(&mut track.median, more.median);
            join(&mut track.max, more.max);
            for TrackRow { name, values } in more.rows {
                let index =
                    track.rows.iter().position(|row| row.name == name).unwrap_or(track.rows.len());
                track.rows.extend(
                    (index == track.rows.len()).then(|| TrackRow { name, values: Line::new() }),
                );
                join(&mut track.rows[index].values, values);
            }
        }
        for (line, _) in self.tracks.values_mut().flat_map(Track::lines) {
            line.resize(after, None);
        }
        self.points = after;
        self.incomplete = later.incomplete;
    }
}
