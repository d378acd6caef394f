//! Extracts plotly.js from the `plotly` crate and compresses it, so that pages need no CDN and the
//! build needs no Node.js.

use std::error::Error;
use std::fs::File;
use std::io::Write;
use std::path::Path;

use flate2::Compression;
use flate2::write::GzEncoder;

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=build.rs");
    // The crate offers plotly.js only as the first of two script elements. The other is MathJax.
    let elements = plotly::Plot::offline_js_sources();
    let script = elements.split_once('>').and_then(|(_, rest)| rest.split_once("</script>"));
    let (script, _) = script.ok_or("the plotly crate has changed how it embeds plotly.js")?;
    let path = Path::new(&std::env::var("OUT_DIR")?).join("plotly.js.gz");
    let mut file = GzEncoder::new(File::create(path)?, Compression::default());
    file.write_all(script.as_bytes())?;
    file.finish()?;
    Ok(())
}
