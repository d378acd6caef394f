// A job has ended after wasting over 100 core-hours, and a finding says why. To tell its owner, add
// email(job.user).
fn fires(finished_job) {
    finished_job.cpu_seconds_wasted > 100 * 3600 && finished_job.findings.len() > 0
}

fn message(job) {
    let hours = (job.cpu_seconds_wasted / 3600).to_int();
    `job ${job.id} wasted ${hours} core-hours. ${job.findings[0].message}`
}

fn on_fire(job) { log(); }
