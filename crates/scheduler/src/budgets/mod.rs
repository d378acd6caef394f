//! Accounts' budgets: `charging` keeps their ledgers, `balance` works out what is left, and
//! `enforcement` holds jobs and reservations to that.

pub(crate) mod balance;
mod charging;
mod enforcement;

use anthill_protocol::config::budget::Budget;

use crate::state::demand::Amount;
use crate::state::reservation::Reservation;

const GIB: f64 = (1u64 << 30) as f64;

/// Returns how many CPUs these resources count as under a budget.
fn rate(budget: &Budget, held: Amount) -> f64 {
    held.cpus as f64
        + held.gpus as f64 * budget.gpu_weight
        + held.memory_bytes as f64 / GIB * budget.memory_weight
}

impl Reservation {
    /// Returns the account that pays for the reservation. After a hand-over, this is still the
    /// account of the user who booked.
    fn paying_account(&self) -> &str {
        self.booked_by.as_ref().map_or(&self.account, |(_, account)| account)
    }

    fn total_amount(&self) -> Amount {
        self.allocations.values().copied().sum()
    }
}
