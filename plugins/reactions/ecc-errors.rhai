// Memory that is failing. Nothing resumes the node, since its errors stop when its jobs do.
fn uncorrected(node) { node.increase("ecc_uncorrected_errors_per_second", "1h") }
fn corrected(node) { node.increase("ecc_corrected_errors_per_second", "1h") }

fn fires(node) { uncorrected(node) > 0 || corrected(node) > 100 }
fn message(node) {
    `${node.name} has had ${whole(uncorrected(node))} uncorrected and ${whole(corrected(node))} corrected memory errors within an hour`
}

fn on_fire(node) { drain(); annotate(); log(); }
