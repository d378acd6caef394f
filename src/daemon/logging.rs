//! Sends a daemon's log to standard error, filtered as the operator asks.

use anyhow::{Context, Result, anyhow};
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::prelude::*;

const FILTER_VARIABLE: &str = "ANTHILL_LOG";
/// The log target that covers all of Anthill's crates, since a target matches by prefix.
const OWN_TARGET: &str = "anthill";

/// Starts logging. The filter comes from `ANTHILL_LOG`, or else from `setting`, which is `log` in
/// `anthill.toml`.
pub(super) fn init(setting: Option<&str>) -> Result<()> {
    let filter = match filter_from_env() {
        Some(text) => parse_filter(&text).context(FILTER_VARIABLE)?,
        None => parse_filter(setting.unwrap_or_default()).context("`log` in anthill.toml")?,
    };
    let lines =
        tracing_subscriber::fmt::layer().with_writer(std::io::stderr).log_internal_errors(false);
    tracing_subscriber::registry().with(lines).with(filter).init();
    Ok(())
}

/// Puts the `log` setting in `ANTHILL_LOG`, unless that is set, so that the agent's supervisors
/// inherit it. Jobs do not, because each gets only its submitter's environment.
///
/// # Safety
///
/// The process must have only one thread.
#[allow(unsafe_code)]
pub(super) unsafe fn export_to_supervisors(setting: Option<&str>) {
    if let Some(text) = setting
        && filter_from_env().is_none()
    {
        // SAFETY: there is no other thread that could be reading the environment.
        unsafe { std::env::set_var(FILTER_VARIABLE, text.replace('\0', "")) };
    }
}

fn filter_from_env() -> Option<String> {
    let text = std::env::var_os(FILTER_VARIABLE)?.to_string_lossy().into_owned();
    Some(text).filter(|text| !text.trim().is_empty())
}

/// Adds the comma-separated `TARGET=LEVEL` items of `text` to the default filter.
///
/// A bare level applies to Anthill's own crates. The parser of `Targets` is not used, because it
/// would apply a bare level only to the other crates, and would take a misspelt level for a target.
fn parse_filter(text: &str) -> Result<Targets> {
    let mut filter = Targets::new()
        .with_default(LevelFilter::ERROR)
        .with_target(OWN_TARGET, LevelFilter::INFO)
        // openraft logs every failed call as an error, ten times a second. Anthill's own log says
        // once what is down.
        .with_target("openraft", LevelFilter::OFF);
    for item in text.split(',').map(str::trim).filter(|item| !item.is_empty()) {
        let (target, level) = item.split_once('=').unwrap_or((OWN_TARGET, item));
        let directive = format!("{}={}", target.trim().replace('-', "_"), level.trim());
        filter.extend(directive.parse::<Targets>().map_err(|_| {
            anyhow!(
                "{item:?} is not a log filter; write LEVEL or TARGET=LEVEL, separated by commas, \
                 where LEVEL is off, error, warn, info, debug or trace"
            )
        })?);
    }
    Ok(filter)
}

#[cfg(test)]
mod tests {
    use tracing::Level;

    use super::*;

    /// Returns the most verbose level that the filter allows for each of four crates.
    fn levels(text: &str) -> [&'static str; 4] {
        let filter = parse_filter(text).unwrap();
        ["anthill_web::server", "anthill_agent", "openraft::core", "quinn"].map(|target| {
            let all = [Level::TRACE, Level::DEBUG, Level::INFO, Level::WARN, Level::ERROR];
            let most = all.iter().find(|level| filter.would_enable(target, level));
            most.map_or("OFF", Level::as_str)
        })
    }

    #[test]
    fn a_filter_adds_to_the_default() {
        assert_eq!(levels(""), ["INFO", "INFO", "OFF", "ERROR"]);
        assert_eq!(levels("debug"), ["DEBUG", "DEBUG", "OFF", "ERROR"]);
        assert_eq!(
            levels("anthill-web = TRACE, openraft=warn,"),
            ["TRACE", "INFO", "WARN", "ERROR"]
        );
    }

    #[test]
    fn a_bad_item_is_named() {
        for item in ["debgu", "anthill=loud", "anthill=debug openraft=info"] {
            let why = parse_filter(&format!("quinn=warn,{item}")).unwrap_err().to_string();
            assert!(why.starts_with(&format!("{item:?} is not a log filter")), "{why}");
        }
    }
}
