// A network file system does not answer. If its server is down, every node says so, and the cap on
// reactions keeps them from all being drained.
const EACH = "mount";
const HOLD = "1m";

fn fires(node) { node.value("filesystem_stalled") == 1 }
fn message(node) { `${node.mount} does not answer on ${node.name}` }

fn on_fire(node) { drain(); annotate(); log(); }
fn on_recover(node) { resume(); }
