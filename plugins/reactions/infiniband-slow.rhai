// Drains a node with an InfiniBand link that is slower than it has been since the agent started.
// An admin must resume it, because an agent that restarts forgets the earlier speed.
// To catch a link that is slow from the start too, set EXPECTED_GBITS to your fabric's speed.
const EXPECTED_GBITS = 0;
const EACH = "port";
const HOLD = "1m";

fn speed(node) { node.value("infiniband_speed_bytes_per_second") * 8.0 / 1e9 }
fn expected(node) {
    let best = node.value("infiniband_best_speed_bytes_per_second") * 8.0 / 1e9;
    if best < EXPECTED_GBITS { 1.0 * EXPECTED_GBITS } else { best }
}

fn fires(node) { speed(node) < expected(node) }
fn message(node) {
    `the InfiniBand link ${node.port} of ${node.name} runs at ${whole(speed(node))} Gb/s instead of ${whole(expected(node))}`
}

fn on_fire(node) { drain(); annotate(); log(); }
