//! Opens and closes the charges in accounts' ledgers.

use anthill_protocol::JobId;
use anthill_protocol::config::budget::Budget;
use anthill_protocol::job::JobState;

use super::rate;
use crate::state::demand::{Amount, signed_bytes};
use crate::state::ledger::{ClosedCharge, Ledger, OpenCharge};
use crate::state::transition::Transition;
use crate::state::{Job, Scheduler};

impl Job {
    pub(super) fn held_amount(&self) -> Amount {
        let memory = self.record.shares.iter().filter_map(|share| share.memory_bytes);
        Amount {
            cpus: self.held_cpus() as i64,
            memory_bytes: signed_bytes(memory.fold(0, u64::saturating_add)),
            gpus: self.held_gpus() as i64,
        }
    }

    fn has_ended_everywhere(&self) -> bool {
        self.run.as_ref().is_none_or(|run| run.nodes_left == 0)
    }

    /// Returns the time up to which the job is charged. The report of its end may come long after
    /// the end, if its node or the collectors were down. The charge therefore stops after the run
    /// time that the node measured, or failing that, at the time limit.
    pub(super) fn charged_until_ms(&self, charge: &OpenCharge, now_ms: i64) -> i64 {
        let measured = || {
            let outcome = self.record.shares.first()?.outcome.as_ref()?;
            let ran = outcome.ended_at.duration_since(outcome.started_at?);
            Some(self.record.started_at?.checked_add(ran).ok()?.as_millisecond())
        };
        let is_measured = self.has_ended_everywhere() && !self.record.is_external();
        let end_ms = measured().filter(|_| is_measured);
        end_ms.unwrap_or(charge.limit_ends_at_ms.max(self.limit_ends_at_ms())).min(now_ms)
    }
}

impl Scheduler {
    fn account_of(&self, job: &Job) -> &String {
        &self.accounting.associations[job.association].account
    }

    /// Whether the job holds resources that its account pays for. A job inside a reservation does
    /// not, because the reservation is charged instead.
    fn is_chargeable(&self, job: &Job) -> bool {
        match self.reservations.get(&job.record.id) {
            Some(reservation) => reservation.is_active(),
            None => {
                let is_own = !job.record.is_external();
                is_own && job.run.is_some() && job.record.resources.reservation.is_none()
            }
        }
    }
}

impl Transition<'_> {
    /// Begins to charge the job to its account's budget, if there is one.
    pub(crate) fn open_charge(&mut self, id: JobId) {
        self.put_charge(id, Some(self.stamp.at.as_millisecond()));
    }

    fn put_charge(&mut self, id: JobId, since_ms: Option<i64>) {
        let state = &mut *self.state;
        let job = &state.jobs[&id];
        if state.accounting.ledgers.is_empty() || !state.is_chargeable(job) {
            return;
        }
        let reservation = state.reservations.get(&id);
        let held = reservation.map_or_else(|| job.held_amount(), |one| one.total_amount());
        let account = state.account_of(job).clone();
        let Some(ledger) = state.accounting.ledgers.get_mut(&account) else { return };
        let rate = rate(&ledger.budget, held);
        let limit_ends_at_ms = job.limit_ends_at_ms();
        ledger.charges.insert(id, OpenCharge { rate, since_ms, limit_ends_at_ms });
    }

    /// Settles what the job has used. A job that is only being suspended keeps its entry, since the
    /// rest of its time is still committed.
    pub(crate) fn close_charge(&mut self, id: JobId) -> Option<ClosedCharge> {
        let now_ms = self.stamp.at.as_millisecond();
        let state = &mut *self.state;
        let job = &state.jobs[&id];
        let account = &state.accounting.associations[job.association].account;
        let ledger = state.accounting.ledgers.get_mut(account)?;
        let charge = ledger.charges.remove(&id)?;
        let until_ms = job.charged_until_ms(&charge, now_ms);
        let period = ledger.period(now_ms);
        ledger.settle(&period, charge.due(&period, until_ms));
        if !id.is_reservation() && !job.has_ended_everywhere() {
            ledger.charges.insert(id, OpenCharge { since_ms: None, ..charge });
        }
        let from_ms = job.record.started_at?.as_millisecond() + job.record.suspended_ms;
        Some(ClosedCharge { rate: charge.rate, from_ms, until_ms })
    }

    /// Brings the ledgers into line with the rules, after those have changed.
    pub(crate) fn update_ledgers(&mut self) {
        let Scheduler { rules, accounting, .. } = &mut *self.state;
        accounting.ledgers.retain(|name, ledger| {
            let budget = rules.accounts.get(name).and_then(|account| account.budget);
            budget.is_some_and(|budget| budget.period == ledger.budget.period)
        });
        let changed = rules.accounts.iter().filter_map(|(name, account)| {
            let old = accounting.ledgers.get(name).map(|ledger| ledger.budget);
            let budget = account.budget.filter(|&budget| Some(budget) != old)?;
            Some((name.clone(), budget))
        });
        for (name, budget) in changed.collect::<Vec<_>>() {
            self.change_budget(name, budget);
        }
    }

    /// Settles the account's jobs under the old weights, and charges them under the new from now.
    fn change_budget(&mut self, account: String, budget: Budget) {
        let now_ms = self.stamp.at.as_millisecond();
        let state = &*self.state;
        let jobs = state.jobs.values().filter(|job| state.is_chargeable(job));
        let own = jobs.filter(|job| *state.account_of(job) == account);
        let own: Vec<(JobId, JobState)> =
            own.map(|job| (job.record.id, job.record.state)).collect();
        for &(id, _) in &own {
            self.close_charge(id);
        }
        let ledger = self.state.accounting.ledgers.entry(account);
        ledger.or_insert_with(|| Ledger::new(budget, now_ms)).budget = budget;
        for (id, state) in own {
            self.put_charge(id, (state != JobState::Suspended).then_some(now_ms));
        }
    }
}
