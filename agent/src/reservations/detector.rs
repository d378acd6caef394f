//! Detects users who use what someone else has reserved, or who keep working after their own
//! reservation has ended.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anthill_executor::usage::login_processes::{self, LoginProcesses};
use anthill_profiler::process::tree;
use anthill_protocol::JobId;
use anthill_protocol::config::rules::Enforcement;
use anthill_protocol::encoding::disk;
use anthill_protocol::reservation::active::{
    ActiveReservation, MAX_PRESENCES, Presence, Violation,
};
use anthill_protocol::reservation::format_local_time;
use anthill_protocol::units::format_duration;
use jiff::Timestamp;
use procfs::process::Stat;

use super::members::{MemberResolver, name_of};
use super::sanctions::{self, Confinement};
use super::user_usage::{Load, UsageTracker, UserUsage, exceeds, excess, sum};
use crate::config::Config;

const SCAN_INTERVAL: Duration = Duration::from_secs(2);
/// How many scans must find a violation before it is acted on, so that a login or a quick command
/// does not count.
const MIN_SCANS: u32 = 2;
/// The usage below which a user does not count as using the node: CPUs, fraction of its memory, and
/// GPUs.
const USAGE_THRESHOLD: Load = [0.3, 0.05, 0.5];
/// A process that uses less than this, such as a shell, is spared when its user's processes are
/// stopped.
const IDLE_THRESHOLD: Load = [0.02, 0.01, 0.5];
const KILL_AFTER: Duration = Duration::from_secs(5);

/// The uids that may use each reservation that has not ended.
type AllowedUsers = BTreeMap<JobId, BTreeSet<u32>>;

/// The state of one user's violation of one reservation.
#[derive(Default)]
struct ViolationState {
    scans: u32,
    warned_at: Option<Instant>,
    stopped_at: Option<Instant>,
}

impl ViolationState {
    /// Counts another scan that found the violation, and returns whether that is enough to act.
    fn confirm(&mut self) -> bool {
        self.scans += 1;
        self.scans >= MIN_SCANS
    }

    /// Records that the processes are being stopped, and returns whether the grace period after
    /// SIGTERM is over.
    fn needs_sigkill(&mut self, now: Instant) -> bool {
        now - *self.stopped_at.get_or_insert(now) >= KILL_AFTER
    }
}

pub(super) struct ViolationDetector {
    root: Option<PathBuf>,
    may_enforce: bool,
    offered: Load,
    memory_bytes: f64,
    members: MemberResolver,
    usage_tracker: UsageTracker,
    used: BTreeSet<JobId>,
    reminded: BTreeSet<(JobId, Timestamp)>,
    violations: BTreeMap<(JobId, u32), ViolationState>,
    /// Confined users. Each stays confined until the reservation no longer applies to them, since
    /// confinement itself hides their usage.
    confined: BTreeMap<u32, (JobId, Violation, Confinement)>,
    /// A file with the confined uids, so that a restarted agent can release them.
    confined_file: PathBuf,
}

impl ViolationDetector {
    pub(super) fn new(Config { dir, allocatable, root_cgroup, may_enforce, .. }: &Config) -> Self {
        let confined_file = dir.join("confined");
        if confined_file.exists() {
            let uids: BTreeSet<u32> = crate::state_file::load_or_default(
                &confined_file,
                "processes that were confined for a reservation stay confined until they exit",
            );
            let processes =
                login_processes::processes_outside_jobs(root_cgroup.as_deref(), |uid| {
                    uids.contains(&uid)
                });
            for (_, process) in processes.iter() {
                Confinement::to_cpus(1).apply(process, false);
            }
            let _ = std::fs::remove_file(&confined_file);
        }
        let (members, usage_tracker, used, reminded, violations, confined) = Default::default();
        Self {
            root: root_cgroup.clone(),
            may_enforce: *may_enforce,
            offered: [allocatable.cpus.into(), 1.0, allocatable.gpus.len() as f64],
            memory_bytes: allocatable.memory_bytes.max(1) as f64,
            members,
            usage_tracker,
            used,
            reminded,
            violations,
            confined,
            confined_file,
        }
    }

    pub(super) fn logins_of(&mut self, reservation: &ActiveReservation) -> LoginProcesses {
        let age_ms = Timestamp::now().duration_since(reservation.from).as_millis() as i64;
        let uids = self.members.uids_in(reservation);
        let from_ms = anthill_executor::os::clock::boot_time_ms() - age_ms;
        LoginProcesses { uids, root: self.root.clone(), from_ms, until: reservation.until }
    }

    fn booked(&self, ActiveReservation { allocation, .. }: &ActiveReservation) -> Load {
        [
            allocation.cpus.into(),
            allocation.memory_bytes as f64 / self.memory_bytes,
            allocation.gpus.into(),
        ]
    }

    /// Scans the node and applies sanctions. Returns the activity to report, or `None` if it is too
    /// soon to scan again.
    pub(super) fn scan(
        &mut self,
        all: &[(JobId, &ActiveReservation, LoginProcesses)],
        gpu_users: Vec<(i32, String)>,
        now: Timestamp,
    ) -> Option<Vec<Presence>> {
        if all.is_empty() && self.confined.is_empty() {
            self.members = MemberResolver::default();
            self.usage_tracker = UsageTracker::default();
            self.used.clear();
            self.reminded.clear();
            self.violations.clear();
            return Some(Vec::new());
        } else if !all.is_empty() && self.usage_tracker.is_younger_than(SCAN_INTERVAL) {
            return None;
        }
        let is_member = |uid| all.iter().any(|(.., logins)| logins.uids.contains(&uid));
        let wanted = |uid| {
            !login_processes::is_system_uid(uid)
                || is_member(uid)
                || self.confined.contains_key(&uid)
        };
        let processes = login_processes::processes_outside_jobs(self.root.as_deref(), wanted);
        let users = self.usage_tracker.measure(processes, &gpu_users, self.memory_bytes);
        let were_confined: BTreeSet<u32> = self.confined.keys().copied().collect();
        let active = || all.iter().filter(|(_, one, _)| now < one.until);
        let mut presences: Vec<Presence> = active()
            .filter_map(|(id, one, logins)| self.check_attendance(*id, one, logins, &users, now))
            .collect();

        let allowed = active().map(|(id, one, logins)| {
            let by_name = one.users.iter().filter(|name| !one.uids.contains_key(*name));
            let by_name: BTreeSet<String> = by_name.cloned().collect();
            let doubtful = self.members.possible_members(&by_name, users.keys().copied());
            (*id, doubtful.chain(logins.uids.iter().copied()).collect())
        });
        let allowed: AllowedUsers = allowed.collect();
        let beyond_their_own = |(&uid, usage): (&u32, &UserUsage)| {
            let own = active().filter(|(id, ..)| allowed[id].contains(&uid));
            (uid, excess(usage.load, sum(own.map(|(_, one, _)| self.booked(one)))))
        };
        let beyond: Vec<(u32, Load)> = users
            .iter()
            .filter(|(uid, _)| !login_processes::is_system_uid(**uid))
            .map(beyond_their_own)
            .collect();
        let unbooked = excess(self.offered, sum(active().map(|(_, one, _)| self.booked(one))));
        let overflow = excess(sum(beyond.iter().map(|(_, load)| *load)), unbooked);
        let is_short = [0, 1, 2].map(|n| overflow[n] > USAGE_THRESHOLD[n]);
        let mut found = BTreeMap::new();
        for &(uid, load) in &beyond {
            let has = |id: &JobId| allowed[id].contains(&uid);
            let ended = all
                .iter()
                .filter(|(_, one, logins)| one.until <= now && logins.uids.contains(&uid));
            let last = ended.max_by_key(|(_, one, _)| one.until);
            let is_in_the_way = exceeds(load, USAGE_THRESHOLD, is_short);
            let affected = active().filter(|(id, ..)| is_in_the_way && !has(id));
            let intrusion = || (Violation::Intrusion, users[&uid].started_by(i64::MAX), is_short);
            found.extend(affected.map(|(id, ..)| ((*id, uid), intrusion())));
            // Only processes started before the reservation ended count as an overstay. Later ones
            // are treated like anyone else's.
            let Some((id, one, _)) = last.filter(|_| !allowed.keys().any(has)) else {
                continue;
            };
            let ended_ms = anthill_executor::os::clock::boot_time_ms()
                - now.duration_since(one.until).as_millis() as i64;
            let left = users[&uid].started_by(ended_ms);
            let at_work = [true, false, true];
            // Only the holder can overstay, since the other users may never have asked to be in the
            // reservation.
            let is_holder = || name_of(uid).is_some_and(|name| name == one.launch.user.name);
            if exceeds(left.load, USAGE_THRESHOLD, at_work) && is_holder() {
                found.insert((*id, uid), (Violation::Overstay, left, at_work));
            }
        }
        self.violations.retain(|key, _| found.contains_key(key));

        for ((id, uid), (kind, usage, scarce)) in found {
            let (_, reservation, _) = all.iter().find(|(own, ..)| *own == id)?;
            let measure =
                self.escalate((id, uid), kind, reservation, (&usage, scarce), unbooked[0]);
            presences.extend(measure.map(|measure| Presence {
                reservation: id,
                user: name_of(uid).unwrap_or_else(|| uid.to_string()),
                violation: Some(kind),
                cpu_cores: users[&uid].load[0] as f32,
                memory_bytes: (users[&uid].load[1] * self.memory_bytes) as u64,
                sanction: measure,
            }));
        }
        self.review_confinements(all, &users, &allowed);
        if !self.confined.keys().eq(&were_confined) {
            let uids: BTreeSet<&u32> = self.confined.keys().collect();
            let _ =
                disk::save(&self.confined_file, &uids).inspect_err(|error| tracing::warn!(%error));
        }
        presences.truncate(MAX_PRESENCES);
        Some(presences)
    }

    fn review_confinements(
        &mut self,
        all: &[(JobId, &ActiveReservation, LoginProcesses)],
        users: &BTreeMap<u32, UserUsage>,
        allowed: &AllowedUsers,
    ) {
        self.confined.retain(|uid, (id, kind, confinement)| {
            let cause = all.iter().find(|(own, ..)| own == id).filter(|(_, one, _)| {
                let is_allowed = match kind {
                    Violation::Intrusion => allowed.get(id).is_none_or(|uids| uids.contains(uid)),
                    Violation::Overstay => allowed.values().any(|uids| uids.contains(uid)),
                };
                one.enforcement == Enforcement::Confine && !is_allowed
            });
            let processes = users.get(uid).into_iter().flat_map(|one| &one.processes);
            for (process, _) in processes {
                confinement.apply(process, cause.is_some());
            }
            cause.is_some()
        });
    }

    /// Reminds a reservation's users that it is about to end. Returns a report if they have used
    /// it.
    fn check_attendance(
        &mut self,
        id: JobId,
        reservation: &ActiveReservation,
        logins: &LoginProcesses,
        users: &BTreeMap<u32, UserUsage>,
        now: Timestamp,
    ) -> Option<Presence> {
        let left = reservation.until.duration_since(now);
        let length = reservation.until.duration_since(reservation.from);
        let is_near = |seconds| (left.as_secs()..length.as_secs()).contains(&(seconds as i64));
        let reminds = reservation.reminder_seconds.is_some_and(is_near)
            && self.reminded.insert((id, reservation.until));
        for (uid, usage) in logins.uids.iter().filter_map(|uid| Some((*uid, users.get(uid)?))) {
            let mut own =
                usage.processes.iter().filter(|(process, _)| logins.contains(uid, process));
            if reminds {
                let text = format!(
                    "your reservation {id} ends at {}",
                    format_local_time(reservation.until)
                );
                sanctions::write_to_terminals(uid, own.clone().map(|(process, _)| process), &text);
            }
            // An idle process from before the reservation, such as a forgotten shell, does not
            // count as use.
            let is_at_work = |(process, load): &(Stat, Load)| {
                tree::start_ms(process) >= logins.from_ms
                    || exceeds(*load, IDLE_THRESHOLD, [true, false, true])
            };
            self.used.extend(own.any(is_at_work).then_some(id));
        }
        self.used.contains(&id).then(|| Presence {
            reservation: id,
            user: String::new(),
            violation: None,
            cpu_cores: 0.0,
            memory_bytes: 0,
            sanction: Enforcement::Tell,
        })
    }

    /// Warns about a violation, and later sanctions it. Returns the enforcement applied, once it
    /// has lasted [`MIN_SCANS`].
    fn escalate(
        &mut self,
        (id, uid): (JobId, u32),
        kind: Violation,
        reservation: &ActiveReservation,
        (usage, scarce): (&UserUsage, [bool; 3]),
        unbooked_cpus: f64,
    ) -> Option<Enforcement> {
        let violation = self.violations.entry((id, uid)).or_default();
        violation.confirm().then_some(())?;
        let enforcement =
            if self.may_enforce { reservation.enforcement } else { Enforcement::Tell };
        let warned_at = *violation.warned_at.get_or_insert_with(|| {
            let processes = usage.processes.iter().map(|(process, _)| process);
            sanctions::write_to_terminals(
                uid,
                processes,
                &warning(id, kind, reservation, enforcement),
            );
            Instant::now()
        });
        if warned_at.elapsed().as_secs() < reservation.warning_seconds {
            return Some(Enforcement::Tell);
        }
        match enforcement {
            Enforcement::Tell => {}
            Enforcement::Confine => {
                self.confined.entry(uid).or_insert((
                    id,
                    kind,
                    Confinement::to_cpus(unbooked_cpus as usize),
                ));
            }
            Enforcement::Stop => {
                let is_last = violation.needs_sigkill(Instant::now());
                let busy = usage
                    .processes
                    .iter()
                    .filter(|(_, load)| exceeds(*load, IDLE_THRESHOLD, scarce));
                for (process, _) in busy {
                    sanctions::stop(uid, process, is_last);
                }
            }
        }
        Some(enforcement)
    }
}

fn warning(
    id: JobId,
    kind: Violation,
    reservation: &ActiveReservation,
    enforcement: Enforcement,
) -> String {
    let holder = &reservation.launch.user.name;
    let until = format_local_time(reservation.until);
    let fault = match kind {
        Violation::Intrusion => {
            format!("you are using resources that {holder} has reserved until {until} ({id})")
        }
        Violation::Overstay => format!("your reservation {id} ended at {until}"),
    };
    let delay = format_duration(reservation.warning_seconds as f64);
    match enforcement {
        Enforcement::Tell => format!("{fault}; please stop your programs"),
        Enforcement::Confine => format!("{fault}; in {delay}, your programs will be slowed down"),
        Enforcement::Stop => format!("{fault}; in {delay}, your busy programs will be stopped"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_violation_counts_from_the_second_scan_and_sigkill_comes_5_s_after_sigterm() {
        let mut violation = ViolationState::default();
        assert_eq!([violation.confirm(), violation.confirm()], [false, true]);
        let start = Instant::now();
        let needs_sigkill = |ms| violation.needs_sigkill(start + Duration::from_millis(ms));
        assert_eq!([0, 4999, 5000].map(needs_sigkill), [false, false, true]);
    }
}
