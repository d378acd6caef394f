//! Parses a script's `#ANTHILL` lines, which take the same options as the command line.

use anyhow::{Result, anyhow, bail};
use clap::Parser;

use super::options::{SubmitOptions, short_clap_error};

const KEYWORD: &str = "anthill";

#[derive(Parser)]
#[command(no_binary_name = true, disable_help_flag = true, args_override_self = true)]
struct Directive {
    #[command(flatten)]
    options: SubmitOptions,
}

/// Returns the text after the keyword, if the line is a directive. Unless the keyword is spelled
/// exactly `#ANTHILL`, an option must follow it, so that a comment about Anthill stays a comment.
fn directive(line: &str) -> Option<&str> {
    let (keyword, rest) = line.strip_prefix('#')?.trim_start().split_at_checked(KEYWORD.len())?;
    let is_exact =
        line.starts_with("#ANTHILL") && rest.chars().next().is_none_or(char::is_whitespace);
    let rest = rest.trim_start_matches(':').trim();
    (is_exact || keyword.eq_ignore_ascii_case(KEYWORD) && rest.starts_with("--")).then_some(rest)
}

/// Returns a script's options, and a warning for each directive that is ignored because it follows
/// the first command.
pub(super) fn read(script: &str) -> Result<(SubmitOptions, Vec<String>)> {
    let mut options = SubmitOptions::default();
    let mut warnings = Vec::new();
    let mut first_command = None;
    for (number, line) in (1..).zip(script.lines().map(str::trim)) {
        match (directive(line), first_command) {
            (Some(_), Some(first)) => warnings.push(format!(
                "line {number}: this directive is ignored, because it comes after the first command, on line {first}"
            )),
            (Some(text), None) => {
                // Text pasted from a web page may contain non-breaking spaces.
                let text = text.replace(char::is_whitespace, " ");
                let Some(words) = shlex::split(&text) else { bail!("line {number}: a quote is not closed") };
                let read = Directive::try_parse_from(words);
                let read = read.map_err(|error| anyhow!("line {number}: {}", short_clap_error(&error.to_string())))?;
                options = read.options.with_defaults(options);
            }
            (None, None) if !(line.is_empty() || line.starts_with('#')) => first_command = Some(number),
            (None, _) => {}
        }
    }
    Ok((options, warnings))
}

#[cfg(test)]
mod tests {
    use super::read;

    #[test]
    fn directives_tolerate_variations_in_case_and_spacing() {
        let (options, warnings) = read(
            "#!/bin/sh\n# Anthill is the scheduler\n\n#ANTHILL --time=4:00 --name 'a #b' # short\n\
             \t# anthill\t--cpus\u{a0}2-4\n#ANTHILL --time 2-12\n##ANTHILL --gpus 9\n#ANTHILL\nls\n#ANTHILL --mem 1G",
        )
        .unwrap();
        let job = options.job;
        assert_eq!(
            (job.time, job.name.as_deref(), job.cpus),
            (Some(60 * 3600), Some("a #b"), Some((2, Some(4))))
        );
        assert_eq!((job.gpus, job.mem), (None, None));
        assert!(
            matches!(&warnings[..], [one] if one.starts_with("line 10:") && one.ends_with("line 9"))
        );
    }

    #[test]
    fn a_faulty_directive_is_an_error_that_names_its_line() {
        for (text, cause) in [
            ("--cpus 2 for the solver", "'for'"),
            ("--time soon", "time limit"),
            ("--name 'a", "quote"),
            ("cpus 2", "'cpus'"),
        ] {
            let error = read(&format!("#!/bin/sh\n#ANTHILL {text}\n")).err().unwrap().to_string();
            assert!(error.starts_with("line 2: ") && error.contains(cause), "{error}");
        }
    }

    #[test]
    fn fuzzed_directives_are_read_or_refused_by_line() {
        let seed = "#!/bin/sh\n#ANTHILL --time=4:00 --name 'a #b' --cpus 2-4 --mem 1.5G\n#ANTHILL --array 1-9%2 --after ok:3 --on n[1-2]\nls";
        anthill_fuzz::fuzz_text(&[seed], |text| {
            read(text).inspect_err(|why| assert!(why.to_string().starts_with("line "))).is_ok()
        });
    }
}
