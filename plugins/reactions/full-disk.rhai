// Drains a node whose system or scratch disk is nearly full. Other file systems may be
// shared by every node, so they only raise the alert.
const EACH = "mount";
const HOLD = "1m";

fn fullness(node) {
    let used = node.value("filesystem_used_bytes");
    used / (used + node.value("filesystem_available_bytes"))
}
fn fires(node) { fullness(node) > 0.95 }
fn clears(node) { fullness(node) < 0.9 }
fn message(node) { `${node.mount} on ${node.name} is ${percent(fullness(node))} full` }

fn on_fire(node) {
    log();
    if node.mount in ["/", "/tmp", "/var"] { drain(); }
}
fn on_recover(node) { resume(); }
