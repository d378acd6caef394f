// Drains a node on which a Nagios check is critical, with the check's own text as the reason, and
// resumes it when the check is OK or only warns. A check that cannot tell (3) changes nothing.
const EACH = "check";
const HOLD = "30s";

fn fires(node) { node.value("check_status") == 2 }
fn clears(node) { node.value("check_status") < 2 }

fn on_fire(node) { drain(); annotate(); log(); }
fn on_recover(node) { resume(); }
