// Drains a node on which a network file system does not answer. If the server is down, this fires
// on every node, and the reaction-cap setting keeps them from all being drained.
const EACH = "mount";
const HOLD = "1m";

fn fires(node) { node.value("filesystem_stalled") == 1 }
fn message(node) { `${node.mount} does not answer on ${node.name}` }

fn on_fire(node) { drain(); annotate(); log(); }
fn on_recover(node) { resume(); }
