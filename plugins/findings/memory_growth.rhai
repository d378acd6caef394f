// Memory rose in each quarter of the run, and was still rising at its end.
let points = series.memory_used_bytes?.max;
if points == () || points.len() < 8 { return; }
// Skip the first and last points, which include start-up and tear-down.
let marks = [0, 1, 2, 3, 4].map(|quarter| points[1 + quarter * (points.len() - 3) / 4]);
let first = marks[0];
let last = marks[4];
let rise = last[1] - first[1];
if rise < 32.0 * 1024 * 1024 || rise < 0.25 * last[1] { return; }
for quarter in 0..4 {
    if marks[quarter + 1][1] - marks[quarter][1] < 0.1 * rise { return; }
}

let rate = rise / (last[0] - first[0]);
// Project to the time limit for a running job, and to twice the run time otherwise.
let limit = if job.ended_at == () { job.requested.time_seconds };
let longer = limit?.to_float() ?? 2.0 * job.elapsed_seconds;
let need = last[1] + rate * max(0.0, longer - job.elapsed_seconds);
#{
    severity: "warning",
    message: `Memory grew steadily from ${size(first[1])} to ${size(last[1])}, by ${size(60.0 * rate)} a minute.`,
    advice: `If that growth is unexpected, look for a leak. At that rate, a run of ${duration(longer)} needs ${mem_option(1.1 * need)}.`,
    evidence: #{ first_bytes: first[1], last_bytes: last[1], bytes_per_second: rate },
    from: first[0],
    to: last[0] + last[2],
}
