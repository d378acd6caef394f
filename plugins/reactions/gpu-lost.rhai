// Drains a node with an NVIDIA GPU that has fallen off the bus. An admin must resume it: after a
// reboot, a dead GPU may simply be missing, and the node would then look healthy.
const EACH = "device";
const HOLD = "10s";

fn fires(node) { node.value("gpu_lost") == 1 }
fn message(node) { `the GPU ${node.device} of ${node.name} has fallen off the bus` }

fn on_fire(node) { drain(); annotate(); log(); }
