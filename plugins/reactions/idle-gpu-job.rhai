// A job has held GPUs for half an hour without using any. To tell its owner, add email(job.user);
// to free the GPUs, add cancel().
fn fires(job) { job.max("gpu_utilization_ratio", "30m") < 0.05 }
fn message(job) { `job ${job.id} (${job.name}) has not used its GPUs for 30 minutes` }

fn on_fire(job) { annotate(); log(); }
