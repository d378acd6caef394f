//! Parses and formats Slurm-style host lists, such as `node[01-64,70],login`.

use std::collections::BTreeSet;

use super::{Name, ParseIdError};

const MAX_HOSTS: usize = 100_000;
const MAX_PATTERN_BRACKETS: usize = 8;
/// The DNS limit on a host name. It also limits the memory that a short pattern can expand to.
const MAX_HOST_BYTES: usize = 253;

pub fn parse(text: &str) -> Result<BTreeSet<Name>, ParseIdError> {
    expand_in_order(text)?.iter().map(|host| machine_name(host)).collect()
}

/// Expands a host list in the order written, keeping duplicates.
pub fn expand_in_order(text: &str) -> Result<Vec<String>, ParseIdError> {
    let bad = || ParseIdError::Hosts(text.into());
    let mut inside = false;
    let patterns = text.split(|c: char| {
        inside = c == '[' || (inside && c != ']');
        !inside && (c == ',' || c == ';' || c.is_whitespace())
    });
    let mut hosts = Vec::new();
    for pattern in patterns.filter(|pattern| !pattern.is_empty()) {
        if pattern.matches('[').count() > MAX_PATTERN_BRACKETS {
            return Err(bad());
        }
        expand("", pattern, &mut hosts).ok_or_else(bad)?;
    }
    if hosts.is_empty() { Err(bad()) } else { Ok(hosts) }
}

/// Formats hosts as a host list, in the order given: `node[01-03,07],login`. This is the inverse of
/// [`parse`].
pub fn fold<'a>(hosts: impl IntoIterator<Item = &'a Name>) -> String {
    let split =
        |host: &&'a str| host.split_at(host.trim_end_matches(|c: char| c.is_ascii_digit()).len());
    let hosts: Vec<(&str, &str)> = hosts.into_iter().map(|host| split(&host.as_str())).collect();
    let number = |digits: &str| digits.parse::<u32>().ok();
    let follows = |(_, a): &(_, &str), (_, b): &(_, &str)| {
        number(a).is_some_and(|n| format!("{:01$}", u64::from(n) + 1, a.len()) == *b)
    };
    let groups = hosts.chunk_by(|a, b| a.0 == b.0 && number(a.1).and(number(b.1)).is_some());
    let groups = groups.map(|group| {
        let ranges = group.chunk_by(follows).map(|run| match run {
            [(_, first), .., (_, last)] => format!("{first}-{last}"),
            _ => run[0].1.to_owned(),
        });
        let prefix = group[0].0;
        let ranges = ranges.collect::<Vec<_>>().join(",");
        if group.len() > 1 { format!("{prefix}[{ranges}]") } else { format!("{prefix}{ranges}") }
    });
    groups.collect::<Vec<_>>().join(",")
}

/// Formats hosts for use in a sentence. A long list is cut to its first hosts and a count of the
/// rest.
pub fn abbreviate(hosts: &[Name]) -> String {
    match fold(hosts) {
        list if list.len() <= 60 || hosts.len() < 5 => list,
        _ => format!("{} and {} more", fold(&hosts[..3]), hosts.len() - 3),
    }
}

/// Returns a machine's name, which is the first label of its host name.
pub fn machine_name(host: &str) -> Result<Name, ParseIdError> {
    host.split('.').next().unwrap_or(host).parse()
}

fn expand(prefix: &str, pattern: &str, hosts: &mut Vec<String>) -> Option<()> {
    let Some((text, rest)) = pattern.split_once('[') else {
        hosts.push([prefix, pattern].concat());
        return (hosts.len() <= MAX_HOSTS && prefix.len() + pattern.len() <= MAX_HOST_BYTES)
            .then_some(());
    };
    let (ranges, rest) = rest.split_once(']')?;
    for range in ranges.split(',') {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let width = Some(first.trim().len()).filter(|&width| width < 64)?;
        let first: u32 = first.trim().parse().ok()?;
        let last: u32 = last.trim().parse().ok()?;
        for number in (first <= last).then_some(first..=last)? {
            expand(&format!("{prefix}{text}{number:0width$}"), rest, hosts)?;
        }
    }
    Some(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_name_is_rejected_before_expansion() {
        assert!(expand_in_order(&format!("{}[1-9]", "a".repeat(252))).is_ok());
        assert!(expand_in_order(&format!("n[1-99999]{}", "a".repeat(1 << 20))).is_err());
    }

    #[test]
    fn hosts_sort_by_their_numbers_and_a_long_list_is_cut() {
        let hosts = Vec::from_iter(parse("n[10-120],n[1-9],login").unwrap());
        assert_eq!(abbreviate(&hosts), "login,n[1-120]");
        let odd: Vec<Name> = hosts.into_iter().skip(1).step_by(2).collect();
        assert_eq!(abbreviate(&odd), "n[1,3,5] and 57 more");
    }

    #[test]
    fn ranges_keep_their_width_and_nonsense_is_refused() {
        let hosts = parse("N[08-10, 12], r[1-2]c[9-10] login.example.org,").unwrap();
        assert_eq!(fold(&hosts), "login,n[08-10,12],r1c[9-10],r2c[9-10]");
        let hosts: Vec<&str> = hosts.iter().map(Name::as_str).collect();
        assert_eq!(hosts, ["login", "n08", "n09", "n10", "n12", "r1c9", "r1c10", "r2c9", "r2c10"]);
        for text in ["", "n[1-", "n[3-1]", "n[a]", "n]", "n[1-4000000000]", "n*"] {
            assert!(parse(text).is_err(), "{text}");
        }
    }
}
