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
// Project to twice the run time. For a running job, project towards its time limit instead.
let took = job.elapsed_seconds;
let limit = if job.ended_at == () { job.requested.time_seconds };
let longer = if limit == () { 2.0 * took } else { max(took, min(limit.to_float(), 10.0 * took)) };
let need = last[1] + rate * (longer - took);
// Growth alone is not serious, since most programs grow for a while as they load their data or fill
// a heap.
let will_run_out = limit != () && took >= 60.0 && need > (job.requested.memory_bytes ?? need);
let is_serious = took >= 600.0 || will_run_out || job.state == "out_of_memory";
#{
    severity: if is_serious { "warning" } else { "hint" },
    message: `Memory grew steadily from ${size(first[1])} to ${size(last[1])}, by ${size(60.0 * rate)} a minute.`,
    advice: [
        `If that growth is unexpected, look for a leak. At that rate, a run of ${duration(longer)} needs ${size(need)}.`,
        #{ raise: #{ memory: 1.1 * need }, say: "For a longer run, ask for {option}." },
    ],
    supersedes: ["memory_overrequested"],
    evidence: #{ first_bytes: first[1], last_bytes: last[1], bytes_per_second: rate },
    from: first[0],
    to: last[0] + last[2],
}
