//! Judges who is using what another has booked, or has overstayed.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anthill_protocol::reservation::clock_time;
use anthill_protocol::rules::Enforcement;
use anthill_protocol::tenancy::{MAX_PRESENCES, Presence, Tenancy, Trespass};
use anthill_protocol::units::format_duration;
use anthill_protocol::{JobId, disk};
use jiff::Timestamp;
use procfs::process::Stat;

use super::crowd::{self, Crowd};
use super::measures::{self, Confinement};
use super::roster::{Roster, name_of};
use super::survey::{Load, Person, Survey, excess, matters, sum};
use crate::containment::tree;
use crate::{Config, sampler};

const EVERY: Duration = Duration::from_secs(2);
/// A trespass must last through so many looks, so that a login or a quick command is none.
const LOOKS: u32 = 2;
/// Using less is not using the node: CPUs, a part of its memory, and GPUs.
const SLACK: Load = [0.3, 0.05, 0.5];
/// A process that uses less is left alone when its user is stopped, as their shell should be.
const IDLE: Load = [0.02, 0.01, 0.5];
const KILL_AFTER: Duration = Duration::from_secs(5);

/// The uids that may use each reservation that has not ended.
type Welcome = BTreeMap<JobId, BTreeSet<u32>>;

/// One person's trespass on one reservation.
#[derive(Default)]
struct Case {
    looks: u32,
    told_at: Option<Instant>,
    stopped_at: Option<Instant>,
}

impl Case {
    /// Counts another look that found the trespass, and returns whether that is enough to act.
    fn confirm(&mut self) -> bool {
        self.looks += 1;
        self.looks >= LOOKS
    }

    /// Notes that the processes are being stopped, and returns whether SIGTERM has had its time.
    fn needs_sigkill(&mut self, now: Instant) -> bool {
        now - *self.stopped_at.get_or_insert(now) >= KILL_AFTER
    }
}

pub(super) struct Patrol {
    root: Option<PathBuf>,
    may_enforce: bool,
    offered: Load,
    memory_bytes: f64,
    roster: Roster,
    survey: Survey,
    used: BTreeSet<JobId>,
    reminded: BTreeSet<(JobId, Timestamp)>,
    cases: BTreeMap<(JobId, u32), Case>,
    /// Until that reservation no longer gives cause, since confining hides the use.
    confined: BTreeMap<u32, (JobId, Trespass, Confinement)>,
    /// Has their uids, so that the next agent can let them go.
    confined_file: PathBuf,
}

impl Patrol {
    pub(super) fn new(Config { dir, offer, root_cgroup, may_enforce, .. }: &Config) -> Self {
        let confined_file = dir.join("confined");
        if confined_file.exists() {
            let uids: BTreeSet<u32> = crate::state_file::load_or_default(
                &confined_file,
                "processes that were confined for a reservation stay so until they exit",
            );
            let processes = crowd::outside_jobs(root_cgroup.as_deref(), |uid| uids.contains(&uid));
            processes.iter().for_each(|(_, process)| Confinement::to(1).apply(process, false));
            let _ = std::fs::remove_file(&confined_file);
        }
        let (roster, survey, used, reminded, cases, confined) = Default::default();
        Self {
            root: root_cgroup.clone(),
            may_enforce: *may_enforce,
            offered: [offer.cpus.into(), 1.0, offer.gpus.len() as f64],
            memory_bytes: offer.memory_bytes.max(1) as f64,
            roster,
            survey,
            used,
            reminded,
            cases,
            confined,
            confined_file,
        }
    }

    pub(super) fn crowd_of(&mut self, tenancy: &Tenancy) -> Crowd {
        let age_ms = Timestamp::now().duration_since(tenancy.from).as_millis() as i64;
        let (uids, from_ms) = (self.roster.uids_in(tenancy), sampler::clock_ms() - age_ms);
        Crowd { uids, root: self.root.clone(), from_ms, until: tenancy.until }
    }

    fn booked(&self, Tenancy { berth, .. }: &Tenancy) -> Load {
        [berth.cpus.into(), berth.memory_bytes as f64 / self.memory_bytes, berth.gpus.into()]
    }

    /// Returns who is there, unless it is too soon to look again.
    pub(super) fn walk(
        &mut self,
        all: &[(JobId, &Tenancy, Crowd)],
        gpu_users: Vec<(i32, String)>,
        now: Timestamp,
    ) -> Option<Vec<Presence>> {
        if all.is_empty() && self.confined.is_empty() {
            (self.roster, self.survey, self.used, self.reminded, self.cases) = Default::default();
            return Some(Vec::new());
        } else if !all.is_empty() && self.survey.is_younger_than(EVERY) {
            return None;
        }
        let is_tenant = |uid| all.iter().any(|(.., crowd)| crowd.uids.contains(&uid));
        let wanted =
            |uid| !crowd::is_system(uid) || is_tenant(uid) || self.confined.contains_key(&uid);
        let processes = crowd::outside_jobs(self.root.as_deref(), wanted);
        let people = self.survey.take(processes, &gpu_users, self.memory_bytes);
        let were_confined: BTreeSet<u32> = self.confined.keys().copied().collect();
        let active = || all.iter().filter(|(_, one, _)| now < one.until);
        let mut presences: Vec<Presence> = active()
            .filter_map(|(id, one, crowd)| self.attend(*id, one, crowd, &people, now))
            .collect();

        let welcome = active().map(|(id, one, crowd)| {
            let by_name = one.users.iter().filter(|name| !one.uids.contains_key(*name));
            let by_name: BTreeSet<String> = by_name.cloned().collect();
            let doubtful = self.roster.doubtful(&by_name, people.keys().copied());
            (*id, doubtful.chain(crowd.uids.iter().copied()).collect())
        });
        let welcome: Welcome = welcome.collect();
        let beyond_their_own = |(&uid, person): (&u32, &Person)| {
            let own = active().filter(|(id, ..)| welcome[id].contains(&uid));
            (uid, excess(person.load, sum(own.map(|(_, one, _)| self.booked(one)))))
        };
        let beyond: Vec<(u32, Load)> = people
            .iter()
            .filter(|(uid, _)| !crowd::is_system(**uid))
            .map(beyond_their_own)
            .collect();
        let unbooked = excess(self.offered, sum(active().map(|(_, one, _)| self.booked(one))));
        let overflow = excess(sum(beyond.iter().map(|(_, load)| *load)), unbooked);
        let is_short = [0, 1, 2].map(|n| overflow[n] > SLACK[n]);
        let mut found = BTreeMap::new();
        for &(uid, load) in &beyond {
            let has = |id: &JobId| welcome[id].contains(&uid);
            let ended =
                all.iter().filter(|(_, one, crowd)| one.until <= now && crowd.uids.contains(&uid));
            let last = ended.max_by_key(|(_, one, _)| one.until);
            let is_in_the_way = matters(load, SLACK, is_short);
            let wronged = active().filter(|(id, ..)| is_in_the_way && !has(id));
            let intrusion = || (Trespass::Intrusion, people[&uid].started_by(i64::MAX), is_short);
            found.extend(wronged.map(|(id, ..)| ((*id, uid), intrusion())));
            // What they start afterwards is no different from anyone else's.
            let Some((id, one, _)) = last.filter(|_| !welcome.keys().any(has)) else {
                continue;
            };
            let ended_ms = sampler::clock_ms() - now.duration_since(one.until).as_millis() as i64;
            let (left, at_work) = (people[&uid].started_by(ended_ms), [true, false, true]);
            // The others may never have asked to be in it.
            let is_holder = || name_of(uid).is_some_and(|name| name == one.launch.user.name);
            if matters(left.load, SLACK, at_work) && is_holder() {
                found.insert((*id, uid), (Trespass::Overstay, left, at_work));
            }
        }
        self.cases.retain(|key, _| found.contains_key(key));

        for ((id, uid), (kind, person, scarce)) in found {
            let (_, tenancy, _) = all.iter().find(|(own, ..)| *own == id)?;
            let measure = self.pursue((id, uid), kind, tenancy, (&person, scarce), unbooked[0]);
            presences.extend(measure.map(|measure| Presence {
                reservation: id,
                user: name_of(uid).unwrap_or_else(|| uid.to_string()),
                trespass: Some(kind),
                cpu_cores: people[&uid].load[0] as f32,
                memory_bytes: (people[&uid].load[1] * self.memory_bytes) as u64,
                measure,
            }));
        }
        self.review_confinements(all, &people, &welcome);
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
        all: &[(JobId, &Tenancy, Crowd)],
        people: &BTreeMap<u32, Person>,
        welcome: &Welcome,
    ) {
        self.confined.retain(|uid, (id, kind, confinement)| {
            let cause = all.iter().find(|(own, ..)| own == id).filter(|(_, one, _)| {
                let is_welcome = match kind {
                    Trespass::Intrusion => welcome.get(id).is_none_or(|uids| uids.contains(uid)),
                    Trespass::Overstay => welcome.values().any(|uids| uids.contains(uid)),
                };
                one.enforcement == Enforcement::Confine && !is_welcome
            });
            let processes = people.get(uid).into_iter().flat_map(|one| &one.processes);
            processes.for_each(|(process, _)| confinement.apply(process, cause.is_some()));
            cause.is_some()
        });
    }

    /// Reminds a reservation's people of its end. Returns word that they have come, if they have.
    fn attend(
        &mut self,
        id: JobId,
        tenancy: &Tenancy,
        crowd: &Crowd,
        people: &BTreeMap<u32, Person>,
        now: Timestamp,
    ) -> Option<Presence> {
        let (left, length) =
            (tenancy.until.duration_since(now), tenancy.until.duration_since(tenancy.from));
        let is_near = |seconds| (left.as_secs()..length.as_secs()).contains(&(seconds as i64));
        let reminds = tenancy.reminder_seconds.is_some_and(is_near)
            && self.reminded.insert((id, tenancy.until));
        for (uid, person) in crowd.uids.iter().filter_map(|uid| Some((*uid, people.get(uid)?))) {
            let mut own = person.processes.iter().filter(|(process, _)| crowd.has(uid, process));
            if reminds {
                let text = format!("your reservation {id} ends at {}", clock_time(tenancy.until));
                measures::tell(uid, own.clone().map(|(process, _)| process), &text);
            }
            // A shell that was left open last week is no use of it.
            let is_at_work = |(process, load): &(Stat, Load)| {
                tree::start_ms(process) >= crowd.from_ms
                    || matters(*load, IDLE, [true, false, true])
            };
            self.used.extend(own.any(is_at_work).then_some(id));
        }
        self.used.contains(&id).then(|| Presence {
            reservation: id,
            user: String::new(),
            trespass: None,
            cpu_cores: 0.0,
            memory_bytes: 0,
            measure: Enforcement::Tell,
        })
    }

    /// Returns how far it has gone, once there is a case.
    fn pursue(
        &mut self,
        (id, uid): (JobId, u32),
        kind: Trespass,
        tenancy: &Tenancy,
        (person, scarce): (&Person, [bool; 3]),
        unbooked_cpus: f64,
    ) -> Option<Enforcement> {
        let case = self.cases.entry((id, uid)).or_default();
        case.confirm().then_some(())?;
        let firmness = if self.may_enforce { tenancy.enforcement } else { Enforcement::Tell };
        let told_at = *case.told_at.get_or_insert_with(|| {
            let processes = person.processes.iter().map(|(process, _)| process);
            measures::tell(uid, processes, &warning(id, kind, tenancy, firmness));
            Instant::now()
        });
        if told_at.elapsed().as_secs() < tenancy.warning_seconds {
            return Some(Enforcement::Tell);
        }
        match firmness {
            Enforcement::Tell => {}
            Enforcement::Confine => {
                self.confined.entry(uid).or_insert((
                    id,
                    kind,
                    Confinement::to(unbooked_cpus as usize),
                ));
            }
            Enforcement::Stop => {
                let is_last = case.needs_sigkill(Instant::now());
                let busy = person.processes.iter().filter(|(_, load)| matters(*load, IDLE, scarce));
                busy.for_each(|(process, _)| measures::stop(uid, process, is_last));
            }
        }
        Some(firmness)
    }
}

fn warning(id: JobId, kind: Trespass, tenancy: &Tenancy, firmness: Enforcement) -> String {
    let (holder, until) = (&tenancy.launch.user.name, clock_time(tenancy.until));
    let fault = match kind {
        Trespass::Intrusion => {
            format!("you are using what {holder} has booked until {until} ({id})")
        }
        Trespass::Overstay => format!("your reservation {id} ended at {until}"),
    };
    let delay = format_duration(tenancy.warning_seconds as f64);
    match firmness {
        Enforcement::Tell => format!("{fault}; please stop your programs"),
        Enforcement::Confine => format!("{fault}; in {delay}, your programs will be slowed down"),
        Enforcement::Stop => format!("{fault}; in {delay}, your busy programs will be stopped"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_trespass_counts_from_the_second_look_and_sigkill_comes_5_s_after_sigterm() {
        let mut case = Case::default();
        assert_eq!([case.confirm(), case.confirm()], [false, true]);
        let start = Instant::now();
        let needs_sigkill = |ms| case.needs_sigkill(start + Duration::from_millis(ms));
        assert_eq!([0, 4999, 5000].map(needs_sigkill), [false, false, true]);
    }
}
