//! Reads a job's script, and normalises what editors may have added to it.

use std::io::Read;
use std::path::Path;

use anthill_protocol::job::MAX_SCRIPT_BYTES;
use anthill_protocol::units::format_size;
use anyhow::{Context, Result, anyhow, ensure};

use super::directives;
use super::options::SubmitOptions;
use crate::terminal::output::note;

pub struct Script {
    pub name: String,
    pub text: Vec<u8>,
    /// How many blank lines were removed from the top of the file.
    pub skipped_lines: usize,
}

impl Script {
    pub fn new(name: &str, text: Vec<u8>) -> Self {
        Self { name: name.into(), text, skipped_lines: 0 }
    }

    pub fn read(path: &Path) -> Result<Self> {
        let name = path.display();
        let mut bytes = Vec::new();
        let file = crate::terminal::input::open(path);
        file.and_then(|file| file.take(MAX_SCRIPT_BYTES as u64 + 1).read_to_end(&mut bytes))
            .with_context(|| {
                format!("cannot read the script {name} (a command goes after `--`)")
            })?;
        let first_line = bytes.split(|&byte| byte == b'\n').next().unwrap_or_default();
        ensure!(
            !first_line.contains(&0),
            "{name} is not UTF-8 text; save a script as UTF-8, or put a program after `--`"
        );
        ensure!(
            bytes.len() <= MAX_SCRIPT_BYTES,
            "the script {name} is over the limit of {}",
            format_size(MAX_SCRIPT_BYTES as u64)
        );
        let script = normalize(&bytes);
        ensure!(!script.trim_ascii().is_empty(), "the script {name} is empty");
        let lines = |text: &[u8]| text.iter().filter(|&&byte| byte == b'\n').count();
        let skipped_lines = lines(&bytes).saturating_sub(lines(&script));
        Ok(Self { skipped_lines, ..Self::new(&name.to_string(), script) })
    }

    /// Returns the text with the removed blank lines restored, so that line numbers in messages
    /// match the file.
    pub fn with_original_line_numbers(&self) -> String {
        "\n".repeat(self.skipped_lines) + &*String::from_utf8_lossy(&self.text)
    }

    /// Parses the script's `#ANTHILL` directives, and prints any warnings about them.
    pub fn anthill_directives(&self) -> Result<SubmitOptions> {
        let name = &self.name;
        let (options, warnings) = directives::read(&self.with_original_line_numbers())
            .map_err(|error| anyhow!("{name}, {error}"))?;
        for warning in warnings.iter() {
            note(format_args!("anthill: warning: {name}, {warning}"));
        }
        Ok(options)
    }
}

/// Removes what editors add: a byte-order mark, carriage returns, and whitespace before `#!`. A
/// script that contains binary data keeps its carriage returns.
fn normalize(script: &[u8]) -> Vec<u8> {
    let mut script = script.strip_prefix(b"\xef\xbb\xbf").unwrap_or(script);
    if script.trim_ascii_start().starts_with(b"#!") {
        script = script.trim_ascii_start();
    }
    let has_line_feeds = script.contains(&b'\n');
    let has_payload = script.contains(&0);
    let bytes =
        script.iter().enumerate().filter_map(|(at, &byte)| match (byte, script.get(at + 1)) {
            (b'\r', _) if !has_line_feeds => Some(b'\n'),
            (b'\r', Some(b'\n') | None) if !has_payload => None,
            _ => Some(byte),
        });
    bytes.collect()
}

#[cfg(test)]
mod tests {
    use super::normalize;

    #[test]
    fn a_script_runs_however_an_editor_saved_it() {
        let script = "#!/bin/bash\necho 'a\rb'\n";
        for saved in
            [script, "\u{feff}#!/bin/bash\r\necho 'a\rb'\r\n", "\n \n#!/bin/bash\necho 'a\rb'\r\n"]
        {
            assert_eq!(normalize(saved.as_bytes()), script.as_bytes(), "{saved:?}");
        }
        assert_eq!(normalize(b"#!/bin/sh\recho\r"), b"#!/bin/sh\necho\n");
        assert_eq!(
            normalize(b"exit\n\0\r\n"),
            b"exit\n\0\r\n",
            "an archive after a script is left alone"
        );
    }
}
