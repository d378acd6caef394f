//! Translates `--tres-per-task` into the older options that mean the same.

use super::getopt::{ParsedOption, UsageError};

/// Returns the option, followed by those that it stands for if it is `--tres-per-task`.
pub(super) fn expand(option: ParsedOption) -> Result<Vec<ParsedOption>, UsageError> {
    let mut all = Vec::new();
    for item in option.list().filter(|_| option.name == "tres-per-task") {
        // The count follows a colon before Slurm 23.11, and an equals sign since.
        let item = item.to_ascii_lowercase().replace('=', ":");
        let gpus = ["gres/gpu:", "gres:gpu:"].iter().find_map(|prefix| item.strip_prefix(prefix));
        let (name, value) = match (item.strip_prefix("cpu:"), gpus) {
            (Some(count), _) => ("cpus-per-task", count),
            (None, Some(gpus)) => ("gpus-per-task", gpus),
            (None, None) => {
                return Err(option.error("write cpu=COUNT, gres/gpu=COUNT or gres/gpu:TYPE=COUNT"));
            }
        };
        all.push(ParsedOption { name, value: Some(value.into()), ..option.clone() });
    }
    all.insert(0, option);
    Ok(all)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cpus_and_gpus_become_their_own_options_and_other_resources_are_refused() {
        let expanded = |value: &str| {
            let value = Some(value.into());
            let all =
                expand(ParsedOption { name: "tres-per-task", value, location: String::new() });
            let each = all.ok()?.into_iter().skip(1).map(|it| format!("{}={}", it.name, it.text()));
            Some(each.collect::<Vec<_>>().join(" "))
        };
        assert_eq!(
            expanded("cpu=4,gres/gpu:A100=2").unwrap(),
            "cpus-per-task=4 gpus-per-task=a100:2"
        );
        assert_eq!(expanded("cpu:4,gres:gpu:1").unwrap(), "cpus-per-task=4 gpus-per-task=1");
        assert_eq!([expanded("license/ansys=1"), expanded("4")], [None, None]);
    }
}
