//! Compresses the views that a saved report offers in its menus. They repeat each other so much that
//! they would otherwise be most of the file. `assets/selection.js` unpacks them.

use askama::Template;
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use flate2::Compression;
use flate2::write::GzEncoder;

#[derive(Template)]
#[template(path = "stacks/packed.html")]
pub(super) struct SavedViews {
    /// The HTML of each view, with the key by which the menus choose it.
    pub(super) views: Vec<(String, String)>,
    /// The flame graph's trees as JSON, each with the key by which a view names it.
    pub(super) trees: Vec<(String, String)>,
}

impl SavedViews {
    /// Returns the HTML, compressed with gzip and encoded in Base64.
    pub(super) fn packed(&self) -> askama::Result<String> {
        let mut encoder = GzEncoder::new(Vec::new(), Compression::default());
        self.write_into(&mut encoder)?;
        Ok(STANDARD.encode(encoder.finish()?))
    }
}
