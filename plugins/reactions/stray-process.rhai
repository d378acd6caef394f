// A stray process is keeping a CPU busy on a node without jobs. To kill it, allow a command
// in the node's plugins directory, and add `const ON_AGENT = true;` and run("its-name").
const HOLD = "5m";

fn fires(node) { node.value("jobs") == 0 && node.avg("cpu_used_cores", "10s") > 0.8 }
fn message(node) { `${node.name} has no jobs, yet ${decimal(node.avg("cpu_used_cores", "10s"))} CPUs are busy` }

fn on_fire(node) { log(); }
