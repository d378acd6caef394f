//! Parses the words that follow a report's name, such as `start=2027-03-01 users=ann,bob`.

use anthill_slurm::time::parse_instant;
use anyhow::{Context, Result, bail};
use jiff::Timestamp;
use jiff::tz::TimeZone;

use crate::args::getopt::resolve_keyword;
use crate::cluster::ensure_this_cluster;

const HOUR_SECONDS: i64 = 3600;
const DEFAULT_TOP_COUNT: usize = 10;
const DEFAULT_SIZE_BOUNDS: [u64; 4] = [50, 250, 500, 1000];

pub(super) struct Conditions {
    pub(super) from: Timestamp,
    /// The end of the period, exclusive.
    pub(super) to: Timestamp,
    pub(super) users: Vec<String>,
    pub(super) accounts: Vec<String>,
    pub(super) partitions: Vec<String>,
    pub(super) format: Option<String>,
    pub(super) top_count: usize,
    /// The numbers of CPUs at which a new column of job sizes begins. `None` gives each size a
    /// column of its own.
    pub(super) size_bounds: Option<Vec<u64>>,
    pub(super) counts_jobs: bool,
    pub(super) groups_accounts: bool,
    pub(super) is_tree: bool,
}

/// Rounds to the nearest hour of local time. Slurm rounds to the nearest minute first.
fn nearest_hour(at: Timestamp, zone: &TimeZone) -> Result<Timestamp> {
    let offset = i64::from(zone.to_offset(at).seconds());
    let hours = (at.as_second() + offset + 30 + HOUR_SECONDS / 2).div_euclid(HOUR_SECONDS);
    Ok(Timestamp::from_second(hours * HOUR_SECONDS - offset)?)
}

fn parse_size_bounds(list: &str) -> Result<Option<Vec<u64>>> {
    if resolve_keyword(list, &["individual"]).is_some() {
        return Ok(None);
    }
    let bounds: Option<Vec<u64>> = list.split(',').map(|item| item.parse().ok()).collect();
    let is_rising = |all: &Vec<u64>| all.first() > Some(&0) && all.is_sorted_by(|a, b| a < b);
    bounds.filter(is_rising).map(Some).context("write rising numbers of CPUs, or individual")
}

impl Conditions {
    /// Parses the words. As in Slurm, the period is yesterday by default, and consists of at least
    /// one whole hour.
    pub(super) fn parse(words: &[String]) -> Result<Self> {
        let mut conditions = Self {
            from: parse_instant("yesterday", false)?,
            to: parse_instant("today", false)?,
            users: Vec::new(),
            accounts: Vec::new(),
            partitions: Vec::new(),
            format: None,
            top_count: DEFAULT_TOP_COUNT,
            size_bounds: Some(DEFAULT_SIZE_BOUNDS.into()),
            counts_jobs: false,
            groups_accounts: false,
            is_tree: false,
        };
        for word in words {
            conditions.add(word).with_context(|| format!("{word:.100?}"))?;
        }
        let zone = TimeZone::system();
        conditions.from = nearest_hour(conditions.from, &zone)?;
        let earliest_end = Timestamp::from_second(conditions.from.as_second() + HOUR_SECONDS)?;
        conditions.to = nearest_hour(conditions.to.min(Timestamp::now()), &zone)?.max(earliest_end);
        Ok(conditions)
    }

    fn add(&mut self, word: &str) -> Result<()> {
        let Some((key, value)) = word.split_once('=') else {
            let switches =
                ["all_clusters", "acctasparent", "flatview", "group", "printjobcount", "tree"];
            // A very short word is not taken as an abbreviation, since it could be a user's name.
            match resolve_keyword(word, &switches).filter(|_| word.len() >= 4) {
                Some("group") => self.groups_accounts = true,
                Some("printjobcount") => self.counts_jobs = true,
                Some("tree") => self.is_tree = true,
                // There is one cluster, and accounts have no parents.
                Some(_) => {}
                None => self.users.extend(word.split(',').map(String::from)),
            }
            return Ok(());
        };
        let keys = [
            "accounts",
            "acct",
            "clusters",
            "end",
            "format",
            "grouping",
            "partitions",
            "start",
            "topcount",
            "users",
        ];
        let list = value.split(',').filter(|item| !item.is_empty());
        match resolve_keyword(key, &keys) {
            Some("accounts" | "acct") => self.accounts.extend(list.map(str::to_ascii_lowercase)),
            Some("clusters") => ensure_this_cluster(value)?,
            Some("end") => self.to = parse_instant(value, false)?,
            Some("format") => self.format = Some(value.into()),
            Some("grouping") => self.size_bounds = parse_size_bounds(value)?,
            Some("partitions") => self.partitions.extend(list.map(str::to_ascii_lowercase)),
            Some("start") => self.from = parse_instant(value, false)?,
            Some("topcount") if value == "-1" => self.top_count = usize::MAX,
            Some("topcount") => self.top_count = value.parse().context("write a number")?,
            Some("users") => self.users.extend(list.map(String::from)),
            _ => bail!("Anthill's sreport has only the conditions {}", keys.join(", ")),
        }
        Ok(())
    }

    pub(super) fn seconds(&self) -> i64 {
        self.to.as_second() - self.from.as_second()
    }

    pub(super) fn selects(&self, account: &str, user: &str) -> bool {
        let lists = [(&self.accounts, account), (&self.users, user)];
        lists.iter().all(|(wanted, own)| wanted.is_empty() || wanted.iter().any(|it| it == own))
    }

    pub(super) fn names_users(&self) -> bool {
        !self.users.is_empty()
    }

    pub(super) fn names_accounts(&self) -> bool {
        !self.accounts.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(line: &str) -> Result<Conditions> {
        Conditions::parse(&Vec::from_iter(line.split_whitespace().map(String::from)))
    }

    #[test]
    fn a_period_is_rounded_to_whole_hours_and_lasts_at_least_one() {
        let hours = |line| parse(line).unwrap().seconds() / HOUR_SECONDS;
        assert_eq!(hours("start=2020-01-15T10:29:29 End=2020-01-15T12:29:30"), 3);
        assert_eq!(hours("s=2020-01-15T10:29:30 e=2020-01-15T13:00"), 2);
        assert_eq!(hours("start=2020-01-15 end=2020-01-01"), 1);
        assert!((23..=25).contains(&hours("")));
    }

    #[test]
    fn a_bare_word_is_a_switch_or_else_a_user() {
        let conditions = parse("Tree g ann Account=Lab").unwrap();
        assert!(conditions.is_tree && !conditions.groups_accounts);
        assert!(conditions.selects("lab", "g") && conditions.selects("lab", "ann"));
        assert!(!conditions.selects("lab", "bob") && !conditions.selects("other", "ann"));
    }

    #[test]
    fn fuzzed_conditions_are_read_or_refused() {
        for wrong in ["grouping=5,5", "grouping=0", "wckeys=a", "start=soon", "topcount=many"] {
            assert!(parse(wrong).is_err(), "{wrong}");
        }
        let seed = "start=03/01/27-14:00 end=now-2days users=a,b grouping=4,16 topcount=3 group";
        anthill_fuzz::fuzz_text(&[seed], |text| parse(text).is_ok());
    }
}
