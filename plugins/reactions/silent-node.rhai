// A node has not reported for a minute. The scheduler avoids it already, so this only alerts.
const CLEAR_HOLD = "10s";

fn fires(node) { node.value("silent_seconds") >= 60 }
fn message(node) { `${node.name} has been silent for ${duration(node.value("silent_seconds"))}` }

fn on_fire(node) { log(); annotate(); }
fn on_recover(node) { log(`${node.name} is back`); }
