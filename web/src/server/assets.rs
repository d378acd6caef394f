//! The style sheet and the scripts, which are built into the binary.

use std::sync::LazyLock;

use axum::extract::Path;
use axum::http::header;
use axum::response::{IntoResponse, Response};

use super::error;

pub(crate) const STYLE: &str = concat!(
    include_str!("../../assets/site.css"),
    include_str!("../../assets/charts.css"),
    include_str!("../../assets/calendar.css"),
    include_str!("../../assets/print.css")
);
pub(crate) const SCRIPT: &str = include_str!("../../assets/site.js");
pub(crate) const SELECTION: &str = include_str!("../../assets/selection.js");
pub(crate) const FLAME: &str = include_str!("../../assets/flame.js");
pub(crate) static CHARTS: LazyLock<String> = LazyLock::new(|| {
    bundle(&[
        include_str!("../../assets/charts/model.js"),
        include_str!("../../assets/charts/axes.js"),
        include_str!("../../assets/charts/lines.js"),
        include_str!("../../assets/charts/heat_map.js"),
        include_str!("../../assets/charts/timeline.js"),
        include_str!("../../assets/charts/figures.js"),
        include_str!("../../assets/charts/cursor.js"),
        include_str!("../../assets/charts.js"),
    ])
});

/// The name and text of everything that is served under `/assets`.
static ASSETS: LazyLock<Vec<(&str, &str)>> = LazyLock::new(|| {
    vec![
        ("site.css", STYLE),
        ("site.js", SCRIPT),
        ("charts.js", CHARTS.as_str()),
        ("selection.js", SELECTION),
        ("flame.js", FLAME),
        ("actions.js", include_str!("../../assets/actions.js")),
        ("api.js", include_str!("../../assets/api.js")),
        ("confirm.js", include_str!("../../assets/confirm.js")),
        ("live.js", include_str!("../../assets/live.js")),
        ("patch.js", include_str!("../../assets/patch.js")),
        ("calendar.js", include_str!("../../assets/calendar.js")),
        ("calendar/form.js", include_str!("../../assets/calendar/form.js")),
        ("calendar/grid.js", include_str!("../../assets/calendar/grid.js")),
        ("calendar/pointer.js", include_str!("../../assets/calendar/pointer.js")),
        ("calendar/reservations.js", include_str!("../../assets/calendar/reservations.js")),
        ("calendar/times.js", include_str!("../../assets/calendar/times.js")),
        ("zone.js", include_str!("../../assets/zone.js")),
    ]
});

/// A hash of the assets. It goes in each asset's path, so that browsers can cache assets until they
/// change. A query would not do, since a script's relative imports would lack it.
pub(crate) static VERSION: LazyLock<u32> = LazyLock::new(|| {
    crc32fast::hash(String::from_iter(ASSETS.iter().map(|(_, text)| *text)).as_bytes())
});

/// Joins JavaScript modules into one, since a saved report cannot import files. Each module must
/// come after those that it imports, keep each `import` on one line, and declare no top-level name
/// that another declares.
fn bundle(modules: &[&str]) -> String {
    let lines = modules.iter().flat_map(|module| module.split_inclusive('\n'));
    lines.filter(|line| !line.starts_with("import ")).collect()
}

pub(crate) async fn serve(Path(path): Path<String>) -> Response {
    let name = path.split_once('/').map_or(path.as_str(), |(_version, name)| name);
    let Some((_, text)) = ASSETS.iter().find(|(known, _)| *known == name) else {
        return error::not_found().await.into_response();
    };
    let kind = if name.ends_with(".css") {
        "text/css; charset=utf-8"
    } else {
        "text/javascript; charset=utf-8"
    };
    let headers =
        [(header::CONTENT_TYPE, kind), (header::CACHE_CONTROL, "max-age=31536000, immutable")];
    (headers, *text).into_response()
}
