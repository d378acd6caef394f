//! The style sheet and the scripts, which are built into the binary.

use std::io;
use std::sync::LazyLock;

use axum::extract::Path;
use axum::http::{HeaderMap, header};
use axum::response::{IntoResponse, Response};

use super::error;

pub(crate) const STYLE: &str = include_str!("../../assets/site.css");
pub(crate) const SCRIPT: &str = include_str!("../../assets/site.js");
pub(crate) const CHARTS: &str = include_str!("../../assets/charts.js");
pub(crate) const SELECTION: &str = include_str!("../../assets/selection.js");
pub(crate) const FLAME: &str = include_str!("../../assets/flame.js");
const CALENDAR: &str = include_str!("../../assets/calendar.js");
const PLOTLY_GZIP: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/plotly.js.gz"));

/// A hash of the assets. It goes in each asset's URL, so that browsers can cache assets until they
/// change.
pub(crate) static VERSION: LazyLock<u32> = LazyLock::new(|| {
    let texts = [STYLE, SCRIPT, CHARTS, SELECTION, FLAME, CALENDAR].concat();
    crc32fast::hash(&[texts.as_bytes(), PLOTLY_GZIP].concat())
});

/// Returns plotly.js, decompressed once. Anyone may request it, so a copy for each request would
/// take unbounded memory.
pub(crate) fn plotly() -> &'static str {
    static TEXT: LazyLock<String> = LazyLock::new(|| {
        let unpacked = flate2::read::GzDecoder::new(PLOTLY_GZIP);
        io::read_to_string(unpacked).expect("the build compressed it")
    });
    &TEXT
}

pub(crate) async fn serve(name: Path<String>, headers: HeaderMap) -> Response {
    let kind = |kind| {
        [
            (header::CONTENT_TYPE, kind),
            (header::CACHE_CONTROL, "max-age=31536000, immutable"),
            (header::VARY, "accept-encoding"),
        ]
    };
    let script = kind("text/javascript; charset=utf-8");
    let encodings = headers.get(header::ACCEPT_ENCODING).and_then(|value| value.to_str().ok());
    match name.as_str() {
        "site.css" => (kind("text/css; charset=utf-8"), STYLE).into_response(),
        "site.js" => (script, SCRIPT).into_response(),
        "charts.js" => (script, CHARTS).into_response(),
        "selection.js" => (script, SELECTION).into_response(),
        "flame.js" => (script, FLAME).into_response(),
        "calendar.js" => (script, CALENDAR).into_response(),
        "plotly.js" if encodings.is_some_and(|list| list.contains("gzip")) => {
            (script, [(header::CONTENT_ENCODING, "gzip")], PLOTLY_GZIP).into_response()
        }
        "plotly.js" => (script, plotly()).into_response(),
        _ => error::not_found().await.into_response(),
    }
}
