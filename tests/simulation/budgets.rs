//! Charges every job to a budget, and checks the charges against the time that the jobs really ran.
//!
//! The default account's budget is ample and never changes. The tight account's covers only a few
//! jobs, and is topped up during the faults.

use anthill_protocol::RandomId;
use anthill_protocol::api::view::JobView;
use anthill_protocol::config::budget::{Budget, BudgetView};
use anthill_protocol::config::rules::{Account, DEFAULT, RuleChange};
use anthill_protocol::job::JobState;
use anthill_protocol::rpc::request::{AdminRequest, Request};

use crate::checks::{all_jobs, eventually};
use crate::cluster::SimCluster;

pub(crate) const TIGHT_ACCOUNT: &str = "tight";
/// The time limit of the tight account's jobs, and the CPU time that each top-up adds.
pub(crate) const TIGHT_LIMIT_SECONDS: u64 = 5;
const AMPLE_CPU_SECONDS: u64 = 1 << 40;
/// How far a charge may be from the truth because of rounding.
const TOLERANCE_SECONDS: f64 = 0.01;

fn set_budget(account: &str, cpu_seconds: u64) -> Request {
    let budget = Some(Budget { cpu_hours: cpu_seconds as f64 / 3600.0, ..Budget::default() });
    let rule = RuleChange::Account(account.into(), Some(Account { budget, ..Account::default() }));
    Request::Administer { id: RandomId::generate(), order: AdminRequest::Rule(rule) }
}

fn set_budget_surely(sim: &mut SimCluster, account: &str, cpu_seconds: u64) {
    let request = set_budget(account, cpu_seconds);
    eventually(sim, |sim| {
        sim.send_request::<String>(0, request.clone()).err().map(|why| why.to_string())
    });
}

pub(crate) fn set_up(sim: &mut SimCluster) {
    sim.tight_budget_seconds = TIGHT_LIMIT_SECONDS + 1;
    set_budget_surely(sim, DEFAULT, AMPLE_CPU_SECONDS);
    set_budget_surely(sim, TIGHT_ACCOUNT, sim.tight_budget_seconds);
}

pub(crate) fn top_up(sim: &mut SimCluster) {
    sim.tight_budget_seconds += TIGHT_LIMIT_SECONDS;
    sim.send_from_any_host(set_budget(TIGHT_ACCOUNT, sim.tight_budget_seconds));
}

/// Returns the CPU time that the account's completed jobs really held.
fn cpu_seconds_held(sim: &SimCluster, jobs: &[JobView], account: &str) -> f64 {
    let own = jobs.iter().filter(|job| job.account == account && job.state == JobState::Completed);
    own.map(|job| (job.cpus() * sim.seconds_run(&job.name)) as f64).sum()
}

/// Checks that the tight account has kept within its budget, and then lets all its jobs run.
pub(crate) fn check_and_lift_tight_budget(sim: &mut SimCluster) {
    let mut jobs = Vec::new();
    eventually(sim, |sim| all_jobs(sim, 0).map(|all| jobs = all).err().map(|why| why.to_string()));
    let held = cpu_seconds_held(sim, &jobs, TIGHT_ACCOUNT);
    // A leader whose clock is behind its predecessor's charges too little.
    assert!(
        sim.has_skewed_a_collector || held <= sim.tight_budget_seconds as f64,
        "jobs held {held} CPU-seconds of a budget of {}",
        sim.tight_budget_seconds
    );
    set_budget_surely(sim, TIGHT_ACCOUNT, AMPLE_CPU_SECONDS);
}

/// Checks that every collector has charged each of the default account's jobs once.
pub(crate) fn check_charges(sim: &mut SimCluster, jobs: &[JobView]) {
    let held = cpu_seconds_held(sim, jobs, DEFAULT);
    // Nobody measured a job that was lost with its node's disk, so its charge is an estimate.
    let has_lost_jobs = jobs.iter().any(|job| job.state != JobState::Completed);
    for collector in 0..sim.collectors {
        let budgets: Vec<BudgetView> = sim.send_request(collector, Request::Budgets).unwrap();
        let budget = budgets.iter().find(|budget| budget.account == DEFAULT).unwrap();
        let spent = budget.spent_cpu_hours * 3600.0;
        let is_too_high = spent > held + TOLERANCE_SECONDS && !has_lost_jobs;
        let is_too_low = spent < held - TOLERANCE_SECONDS && !sim.has_skewed_a_collector;
        assert!(!is_too_high && !is_too_low, "{spent} CPU-seconds were charged for {held}");
        assert_eq!(budget.committed_cpu_hours, 0.0, "no job is left");
    }
}
