// Drains a node whose memory is failing. An admin must resume it: an idle node stops reporting
// errors even though its memory is still faulty.
fn uncorrected(node) { node.increase("ecc_uncorrected_errors_per_second", "1h") }
fn corrected(node) { node.increase("ecc_corrected_errors_per_second", "1h") }

fn fires(node) { uncorrected(node) > 0 || corrected(node) > 100 }
fn message(node) {
    `${node.name} has had ${whole(uncorrected(node))} uncorrected and ${whole(corrected(node))} corrected memory errors within an hour`
}

fn on_fire(node) { drain(); annotate(); log(); }
