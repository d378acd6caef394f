//! A job's series, boiled down to what a page can draw however long and wide the job is.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// One value for each interval. A gap is `None`, never zero.
pub type Line = Vec<Option<f32>>;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Sketch {
    /// The first point's Unix second.
    pub from: i64,
    pub interval_seconds: u64,
    pub points: usize,
    /// By metric.
    pub tracks: BTreeMap<String, Track>,
    /// Why its gaps may hide samples that exist.
    pub incomplete: Option<String>,
}

/// One metric, over all of a job's nodes, ranks or GPUs.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Track {
    /// For a metric whose name does not say.
    pub unit: Option<String>,
    /// How many nodes, ranks or GPUs it is over.
    pub members: usize,
    /// The lowest sample of any of them.
    pub min: Line,
    /// The median of their means.
    pub median: Line,
    /// The highest sample of any of them, so that no spike is lost.
    pub max: Line,
    /// The means of each, or of groups of neighbours. Only some metrics have these.
    pub rows: Vec<Row>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Row {
    pub name: String,
    pub values: Line,
}

impl Track {
    /// Each with the way in which two of its points become one.
    fn lines(&mut self) -> impl Iterator<Item = (&mut Line, fn(f32, f32) -> f32)> {
        let mean: fn(f32, f32) -> f32 = f32::midpoint;
        let rows = self.rows.iter_mut().map(move |row| (&mut row.values, mean));
        [(&mut self.median, mean), (&mut self.min, f32::min), (&mut self.max, f32::max)]
            .into_iter()
            .chain(rows)
    }
}

impl Sketch {
    pub fn second(&self, point: usize) -> i64 {
        self.from + point as i64 * self.interval_seconds as i64
    }

    /// Doubles the interval.
    pub fn halve(&mut self) {
        for (line, merge) in self.tracks.values_mut().flat_map(Track::lines) {
            *line =
                line.chunks(2).map(|pair| pair.iter().flatten().copied().reduce(merge)).collect();
        }
        (self.points, self.interval_seconds) = (self.points.div_ceil(2), 2 * self.interval_seconds);
    }

    /// Keeps the points that overlap these seconds.
    pub fn crop(&mut self, from: i64, to: i64) {
        let point = |second: i64| {
            (second.saturating_sub(self.from).max(0) as u64, self.interval_seconds.max(1))
        };
        let ((from, interval), (to, _)) = (point(from), point(to));
        let end = (to.div_ceil(interval) as usize).min(self.points);
        let first = ((from / interval) as usize).min(end);
        self.tracks
            .values_mut()
            .flat_map(Track::lines)
            .for_each(|(line, _)| *line = line[first..end].into());
        (self.from, self.points) = (self.second(first), end - first);
    }

    /// Drops a last point that is still on its way, or that fell after the job's end.
    pub fn trim(&mut self) {
        let mut own =
            self.tracks.iter().filter(|(metric, _)| !metric.starts_with(crate::metric::WHOLE_NODE));
        if self.points > 1 && own.all(|(_, track)| track.max.last() == Some(&None)) {
            self.crop(self.from, self.second(self.points - 1));
        }
    }

    /// `later` has the same interval, and begins where this ends.
    pub fn append(&mut self, later: Self) {
        let (before, after) = (self.points, self.points + later.points);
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
            for Row { name, values } in more.rows {
                let place =
                    track.rows.iter().position(|row| row.name == name).unwrap_or(track.rows.len());
                track
                    .rows
                    .extend((place == track.rows.len()).then(|| Row { name, values: Line::new() }));
                join(&mut track.rows[place].values, values);
            }
        }
        self.tracks
            .values_mut()
            .flat_map(Track::lines)
            .for_each(|(line, _)| line.resize(after, None));
        (self.points, self.incomplete) = (after, later.incomplete);
    }
}
