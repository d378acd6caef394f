//! The licenses that a job asks for.

use std::collections::BTreeMap;

/// How many of each license a job needs, by name.
pub type LicenseCounts = BTreeMap<String, u32>;

#[derive(Debug, thiserror::Error)]
#[error("write names with counts above zero, such as matlab or ansys:4,matlab")]
pub struct ParseLicensesError;

/// Parses a list such as `ansys:4,matlab`. The counts of a name that is repeated add up.
pub fn parse_licenses(text: &str) -> Result<LicenseCounts, ParseLicensesError> {
    let mut all = LicenseCounts::new();
    for item in text.to_ascii_lowercase().split([',', ';']) {
        let (name, count) = item.split_once([':', '*']).unwrap_or((item, "1"));
        let name = name.trim();
        let is_name = !name.is_empty() && !name.contains([' ', '|']);
        let count = count.trim().parse::<u32>().ok().filter(|&count| count > 0 && is_name);
        let sum = all.entry(name.into()).or_default();
        *sum = count.and_then(|count| sum.checked_add(count)).ok_or(ParseLicensesError)?;
    }
    Ok(all)
}

/// Formats licenses as [`parse_licenses`] reads them.
pub fn format_licenses(all: &LicenseCounts) -> String {
    all.iter().map(|(name, count)| format!("{name}:{count}")).collect::<Vec<_>>().join(",")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn licenses_have_a_count_of_one_unless_told_and_repeats_add_up() {
        let all = parse_licenses("MATLAB, nastran@db:12,matlab*2").unwrap();
        assert_eq!(format_licenses(&all), "matlab:3,nastran@db:12");
        for text in ["", "a,", ":2", "a:0", "a:-1", "a:many", "a|b", "a:4294967295,a"] {
            assert!(parse_licenses(text).is_err(), "{text}");
        }
    }
}
