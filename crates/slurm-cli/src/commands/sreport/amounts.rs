//! The resources that a report can count, and the ways in which it prints an amount.

use anthill_protocol::api::usage::UsageRow;
use anthill_protocol::api::utilization::{ResourceTime, Utilization};
use anthill_protocol::api::view::NodeView;

use crate::args::getopt::resolve_keyword;

const BYTES_PER_MEBIBYTE: f64 = (1 << 20) as f64;

/// A trackable resource (TRES).
#[derive(Clone, Copy)]
pub(super) struct Tres {
    pub(super) name: &'static str,
    /// The amount that jobs were allocated, multiplied by the seconds for which they held it.
    pub(super) allocated: fn(&UsageRow) -> f64,
    pub(super) offered: fn(&NodeView) -> f64,
    pub(super) time: fn(&Utilization) -> ResourceTime,
}

pub(super) const CPU: Tres = Tres {
    name: "cpu",
    allocated: |row| row.cpu_seconds_allocated,
    offered: |node| node.cpus.into(),
    time: |all| all.cpus,
};
const ALL_TRES: [Tres; 3] = [
    CPU,
    Tres {
        name: "mem",
        allocated: |row| row.memory_byte_seconds_allocated / BYTES_PER_MEBIBYTE,
        offered: |node| node.memory_bytes as f64 / BYTES_PER_MEBIBYTE,
        time: |all| in_mebibytes(all.memory_bytes),
    },
    Tres {
        name: "gres/gpu",
        allocated: |row| row.gpu_seconds_allocated,
        offered: |node| node.gpus.into(),
        time: |all| all.gpus,
    },
];

fn in_mebibytes(bytes: ResourceTime) -> ResourceTime {
    ResourceTime {
        allocated: bytes.allocated / BYTES_PER_MEBIBYTE,
        down: bytes.down / BYTES_PER_MEBIBYTE,
        planned_down: bytes.planned_down / BYTES_PER_MEBIBYTE,
        idle: bytes.idle / BYTES_PER_MEBIBYTE,
    }
}

/// Parses the value of `--tres`.
pub(super) fn parse_tres(list: &str) -> Result<Vec<Tres>, &'static str> {
    if list.eq_ignore_ascii_case("all") {
        return Ok(ALL_TRES.into());
    }
    let find = |name: &str| ALL_TRES.into_iter().find(|it| it.name.eq_ignore_ascii_case(name));
    list.split(',').map(|name| find(name).ok_or("write cpu, mem, gres/gpu or all")).collect()
}

/// How amounts are printed: in a unit of time, as a percentage of a total, or both.
#[derive(Clone, Copy)]
pub(super) struct TimeFormat {
    /// The unit's name, and its length in seconds.
    unit: Option<(&'static str, f64)>,
    has_percentage: bool,
}

impl TimeFormat {
    pub(super) const PERCENT: Self = Self { unit: None, has_percentage: true };

    /// Parses the value of `-t`.
    pub(super) fn parse(text: &str) -> Result<Self, &'static str> {
        let names = ["seconds", "minutes", "hours", "percent", "secper", "minper", "hourper"];
        let name = resolve_keyword(text, &names)
            .ok_or("write Seconds, Minutes, Hours, Percent, SecPer, MinPer or HourPer")?;
        let unit = match name {
            "seconds" | "secper" => Some(("Seconds", 1.0)),
            "minutes" | "minper" => Some(("Minutes", 60.0)),
            "hours" | "hourper" => Some(("Hours", 3600.0)),
            _ => None,
        };
        Ok(Self { unit, has_percentage: name.contains("per") })
    }

    /// Returns the format for a total, which needs no percentage beside it.
    pub(super) fn without_percentage(self) -> Self {
        Self { has_percentage: false, ..self }
    }

    pub(super) fn has_percentage(self) -> bool {
        self.has_percentage
    }

    pub(super) fn has_unit(self) -> bool {
        self.unit.is_some()
    }

    /// Describes the format for a report's heading. `resource` goes before the name of a unit.
    pub(super) fn describe(self, resource: &str) -> String {
        let unit = self.unit.map(|(name, _)| format!("{resource}{name}"));
        let parts =
            unit.into_iter().chain(self.has_percentage.then(|| "Percentage of Total".into()));
        parts.collect::<Vec<_>>().join("/")
    }

    pub(super) fn format(self, seconds: f64, total_seconds: f64) -> String {
        let percentage = format!("{:.2}%", 100.0 * seconds / total_seconds.max(1.0));
        match self.unit {
            Some((_, unit)) if self.has_percentage => {
                format!("{:.0}({percentage})", seconds / unit)
            }
            Some((_, unit)) => format!("{:.0}", seconds / unit),
            None => percentage,
        }
    }

    /// Returns the width of a column whose amounts go up to `seconds`.
    pub(super) fn width(self, seconds: f64) -> usize {
        let has_both = self.unit.is_some() && self.has_percentage;
        format!("{seconds:.0}").len().max(8) + if has_both { 9 } else { 0 }
    }
}

impl Default for TimeFormat {
    fn default() -> Self {
        Self { unit: Some(("Minutes", 60.0)), has_percentage: false }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn amounts_are_printed_as_slurm_prints_them() {
        let shown = |name| TimeFormat::parse(name).unwrap().format(7200.0, 28_800.0);
        let names = ["S", "min", "Hour", "percent", "HourPer"];
        assert_eq!(names.map(shown), ["7200", "120", "2", "25.00%", "2(25.00%)"]);
        let described = |name| TimeFormat::parse(name).unwrap().describe("CPU ");
        assert_eq!(described("minper"), "CPU Minutes/Percentage of Total");
        assert_eq!(described("percent"), "Percentage of Total");
        assert!(TimeFormat::parse("days").is_err());
    }
}
