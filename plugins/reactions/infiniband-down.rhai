// Drains a node with a cabled InfiniBand port that is down, until the port is active again.
// After a reboot, a dead link looks like a port without a cable, so only an active port resumes it.
const EACH = "port";
const HOLD = "1m";

fn is_active(node) { node.value("infiniband_active") == 1 }

fn fires(node) { node.value("infiniband_link_down") == 1 }
fn clears(node) { is_active(node) }
fn message(node) { `the InfiniBand link ${node.port} of ${node.name} is down` }

fn on_fire(node) { drain(); annotate(); log(); }
fn on_recover(node) { if is_active(node) { resume(); } }
