// Drains a node that stays hot, and resumes it when it has cooled.
const HOLD = "30s";

fn fires(node) { node.value("temperature_celsius") > 90 }
fn clears(node) { node.value("temperature_celsius") < 80 }
fn message(node) { `${node.name} is at ${whole(node.value("temperature_celsius"))} °C` }

fn on_fire(node) { drain(); annotate(); log(); }
fn on_recover(node) { resume(); }
