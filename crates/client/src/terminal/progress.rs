//! Progress bars for long commands. A bar is shown on standard error if that is a terminal, and
//! disappears when it is dropped.

use std::io::{self, Read};
use std::path::Path;
use std::sync::LazyLock;
use std::time::Duration;

use indicatif::{MultiProgress, ProgressBar, ProgressStyle};

static BARS: LazyLock<MultiProgress> = LazyLock::new(MultiProgress::new);

fn bar(label: &str, figures: &str, length: Option<u64>) -> ProgressBar {
    let bar = BARS.add(length.map_or_else(ProgressBar::no_length, ProgressBar::new));
    let rest = if length.is_some() { "{wide_bar} {eta} left" } else { "{elapsed}" };
    bar.set_style(
        ProgressStyle::with_template(&format!("{label} {figures} {rest}"))
            .expect("the template is ours"),
    );
    bar.enable_steady_tick(Duration::from_millis(250));
    bar
}

pub fn spinner(label: &str) -> ProgressBar {
    bar(label, "{spinner}", None)
}

pub fn bytes(label: &str, length: Option<u64>) -> ProgressBar {
    bar(label, "{bytes}", length)
}

/// Iterates over `items`, and shows a bar that counts them.
pub fn iterate<T>(label: &str, items: Vec<T>) -> impl Iterator<Item = T> + use<T> {
    bar(label, "{pos} of {len}", Some(items.len() as u64)).wrap_iter(items.into_iter())
}

/// Opens a file, or for `-`, standard input, and shows a bar as it is read.
pub fn reading(label: &str, path: &Path) -> io::Result<impl Read + use<>> {
    let file = super::input::open(path)?;
    let length = Some(file.metadata()?).filter(|found| found.is_file()).map(|found| found.len());
    Ok(bytes(label, length).wrap_read(file))
}

/// Hides any bars while `print` runs.
pub(crate) fn suspend(print: impl FnOnce()) {
    BARS.suspend(print);
}
