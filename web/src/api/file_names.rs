//! Names a usage export after what it holds, so that several can lie in one folder.

use anthill_protocol::api::usage::{UsagePeriod, UsageQuery};
use anthill_protocol::units::parse_zone;
use jiff::civil::Time;
use jiff::tz::TimeZone;
use jiff::{SignedDuration, Timestamp};

/// Returns a name without an extension, such as `usage_by-user_2027-01-01_to_2027-01-31`. The last
/// date is the last day that the period includes.
pub(super) fn usage(query: &UsageQuery, now: Timestamp) -> String {
    let zone = parse_zone(query.zone.as_deref()).unwrap_or(TimeZone::UTC);
    let stamp = |at: Timestamp, last_included: Timestamp| match zone.to_datetime(at) {
        local if local.time() == Time::midnight() => {
            zone.to_datetime(last_included).date().to_string()
        }
        local => local.strftime("%FT%H%M").to_string(),
    };
    let groupings: Vec<String> = query.groupings().iter().map(|by| by.to_string()).collect();
    let mut parts = vec!["usage".to_owned(), format!("by-{}", groupings.join("-"))];
    parts.extend(query.every.map(|every| match every {
        UsagePeriod::Day => "daily".to_owned(),
        UsagePeriod::Month => "monthly".to_owned(),
    }));
    let filters = [&query.user, &query.account, &query.partition, &query.finding];
    parts.extend(filters.into_iter().flatten().map(|name| portable(name)));
    parts.extend(query.from.map(|from| stamp(from, from)));
    let to = query.to.unwrap_or(now);
    let last_included = to.checked_sub(SignedDuration::from_secs(1)).unwrap_or(to);
    parts.push(format!("to_{}", stamp(to, last_included)));
    parts.join("_")
}

/// Keeps only the characters that are safe in a header and on any file system.
fn portable(text: &str) -> String {
    text.chars().take(32).map(|c| if c.is_ascii_alphanumeric() { c } else { '-' }).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_usage_export_is_named_after_its_grouping_filters_and_period() {
        let now = "2027-03-01T12:34:56Z".parse().unwrap();
        let query = UsageQuery { zone: Some("JST-9".into()), ..UsageQuery::default() };
        assert_eq!(usage(&query, now), "usage_by-user_to_2027-03-01T2134");
        let january = UsageQuery {
            every: Some(UsagePeriod::Day),
            account: Some("a\"/\r\né".into()),
            from: "2026-12-31T15:00Z".parse().ok(),
            to: "2027-01-31T15:00Z".parse().ok(),
            ..query
        };
        assert_eq!(usage(&january, now), "usage_by-user_daily_a-----_2027-01-01_to_2027-01-31");
    }
}
