//! How far a long command has got. It shows on standard error if that is a terminal, and goes when
//! its bar is dropped.

use std::io::{self, Read};
use std::path::Path;
use std::sync::LazyLock;
use std::time::Duration;

use indicatif::{MultiProgress, ProgressBar, ProgressStyle};

static BARS: LazyLock<MultiProgress> = LazyLock::new(MultiProgress::new);

fn bar(doing: &str, figures: &str, length: Option<u64>) -> ProgressBar {
    let bar = BARS.add(length.map_or_else(ProgressBar::no_length, ProgressBar::new));
    let rest = if length.is_some() { "{wide_bar} {eta} left" } else { "{elapsed}" };
    bar.set_style(
        ProgressStyle::with_template(&format!("{doing} {figures} {rest}"))
            .expect("the template is ours"),
    );
    bar.enable_steady_tick(Duration::from_millis(250));
    bar
}

pub(crate) fn waiting(doing: &str) -> ProgressBar {
    bar(doing, "{spinner}", None)
}

pub(crate) fn bytes(doing: &str, length: Option<u64>) -> ProgressBar {
    bar(doing, "{bytes}", length)
}

pub(crate) fn over<T>(doing: &str, items: Vec<T>) -> impl Iterator<Item = T> + use<T> {
    bar(doing, "{pos} of {len}", Some(items.len() as u64)).wrap_iter(items.into_iter())
}

/// Opens a file, or for `-`, standard input.
pub(crate) fn reading(doing: &str, path: &Path) -> io::Result<impl Read + use<>> {
    let file = crate::input::open(path)?;
    let length = Some(file.metadata()?).filter(|found| found.is_file()).map(|found| found.len());
    Ok(bytes(doing, length).wrap_read(file))
}

/// Takes any bar out of the way while `print` runs.
pub(crate) fn aside(print: impl FnOnce()) {
    BARS.suspend(print);
}
