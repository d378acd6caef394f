//! Why each job waits. This follows live state, so it is never committed.

use std::collections::{BTreeMap, HashMap};

use anthill_protocol::job::JobState;
use anthill_protocol::resources::Dependency;
use anthill_protocol::units::format_count;
use anthill_protocol::view::Obstacle;
use anthill_protocol::{JobId, Name};
use jiff::Timestamp;

use crate::ledger::Limit;
use crate::need::{Amount, Arrangement, Need};
use crate::plan::{Pass, shape};
use crate::priority::Turn;
use crate::rooms::{Room, Rooms};
use crate::state::NEVER;
use crate::{LiveNode, Scheduler};

#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum WaitReason {
    #[error("waiting for a node: too few that could run it are up and in its partition")]
    NoLiveNode,
    #[error("waiting for its partition to allow its user, account and time limit again")]
    Barred,
    #[error("waiting for free CPUs")]
    Cpus,
    #[error("waiting for free memory")]
    Memory,
    #[error("waiting for free GPUs")]
    Gpus,
    #[error("waiting for a node that other programs are not loading; see `anthill nodes`")]
    ForeignLoad,
    #[error("waiting for memory that other programs on the node are using")]
    ForeignMemory,
    #[error("waiting behind job {0}")]
    Behind(JobId),
    #[error("waiting behind jobs of higher priority")]
    Priority,
    #[error("waiting for preempted jobs to make room")]
    Preempting,
    #[error("waiting for {0}")]
    Dependency(Dependency),
    #[error("waiting for its turn, since its array runs {0} at a time")]
    Throttle(u32),
    #[error("waiting at its user's limit of {}", format_count(.0.most, .0.noun))]
    UserLimit(Limit),
    #[error("waiting at its account's limit of {}", format_count(.0.most, .0.noun))]
    AccountLimit(Limit),
    #[error("waiting, since together with the reservation {1} it would pass a limit of {limit}", limit = format_count(.0.most, .0.noun))]
    BookedLimit(Limit, JobId),
    #[error("waiting for nodes that keep it within its partition's limit of {0} CPUs")]
    PartitionLimit(u32),
    #[error("waiting until {0:.0}")]
    Begin(Timestamp),
    #[error("waiting for the nodes that it prefers, until {0:.0} at the latest")]
    Preference(Timestamp),
    #[error("waiting for workstations that their owners can spare; see `anthill nodes`")]
    Owners,
    #[error("waiting for its reservation, {0}, to begin")]
    Reservation(JobId),
    #[error("waiting for room in its reservation, {0}")]
    RoomWithin(JobId),
    #[error("waiting for the reservation {0} to be its user's again")]
    Stranger(JobId),
    #[error("waiting for the reservation {0} to end, since it might not finish before that begins")]
    Booked(JobId),
    #[error(
        "waiting for the reservation {0} to end, since that begins too soon for a job with no time limit"
    )]
    BookedAndUnlimited(JobId),
    #[error("waiting for the reservation {0} to end")]
    Reserved(JobId),
}

impl WaitReason {
    pub fn kind(self) -> Obstacle {
        match self {
            Self::NoLiveNode => Obstacle::Nodes,
            Self::Barred | Self::PartitionLimit(_) => Obstacle::Partition,
            Self::Behind(_) | Self::Priority => Obstacle::Priority,
            Self::Dependency(_) => Obstacle::Dependency,
            Self::Throttle(_) => Obstacle::Throttle,
            Self::UserLimit(_) | Self::AccountLimit(_) | Self::BookedLimit(..) => Obstacle::Limit,
            Self::Begin(_) => Obstacle::Begin,
            Self::Reservation(_) | Self::RoomWithin(_) | Self::Stranger(_) => Obstacle::Reservation,
            Self::Booked(_) | Self::BookedAndUnlimited(_) | Self::Reserved(_) => Obstacle::Nodes,
            Self::Cpus
            | Self::Memory
            | Self::Gpus
            | Self::ForeignLoad
            | Self::ForeignMemory
            | Self::Preference(_)
            | Self::Owners
            | Self::Preempting => Obstacle::Resources,
        }
    }
}

#[derive(Debug, Default)]
pub struct Outlook {
    pub reasons: HashMap<JobId, WaitReason>,
}

impl Scheduler {
    pub fn outlook(&self, live: &BTreeMap<Name, LiveNode>, now: Timestamp) -> Outlook {
        let mut waiting = Vec::new();
        let Pass { rooms, .. } =
            Pass::over(self, live, now, |turn, reason| waiting.push((turn, reason)));
        let mut outlook = Outlook { reasons: HashMap::with_capacity(waiting.len()) };
        for (&id, _) in self.jobs.iter().filter(|(_, job)| job.record.state == JobState::Pending) {
            let awaited = self.jobs.get(&id.submission()).and_then(|job| job.awaits.first());
            outlook.reasons.extend(awaited.map(|&first| (id, WaitReason::Dependency(first))));
        }

        rooms.refresh();
        let mut known = HashMap::new();
        for (turn, reason) in &waiting {
            let reason = reason.unwrap_or_else(|| match rooms.is_spent() {
                true => WaitReason::Priority,
                false => *known
                    .entry((shape(turn), (!rooms.booked.is_empty()).then_some(turn.stay)))
                    .or_insert_with(|| what_it_lacks(&rooms, turn, now.as_millisecond())),
            });
            outlook.reasons.insert(turn.id, reason);
        }
        outlook
    }
}

/// The first reservation on these rooms that a job which fits there would run into.
fn booking_in_the_way(
    rooms: &Rooms,
    turn: &Turn,
    chosen: &Arrangement,
    now_ms: i64,
) -> Option<WaitReason> {
    let unbooked = |room: &Room| room.free_for(&turn.need).min(room.calendar.spare(turn.stay));
    rooms.arrange(turn, &turn.need, unbooked).is_none().then_some(())?;
    let bookings = chosen.iter().flat_map(|&(room, _)| &rooms.all[room].node.bookings);
    let (&id, first) = bookings.min_by_key(|(_, one)| one.from_ms)?;
    Some(match turn.stay.until_ms {
        _ if first.from_ms <= now_ms => WaitReason::Reserved(id),
        NEVER => WaitReason::BookedAndUnlimited(id),
        _ => WaitReason::Booked(id),
    })
}

fn what_it_lacks(rooms: &Rooms, turn: &Turn, now_ms: i64) -> WaitReason {
    let need = turn.need;
    let fits = |need: Need, has: &dyn Fn(&Room) -> Amount| rooms.arrange(turn, &need, has);
    let by_the_books = &|room: &Room| room.free + room.withheld;
    let mut without_memory = need;
    (without_memory.memory_bytes, without_memory.memory_per_cpu_bytes) = (0, 0);
    let mut cpus_alone = without_memory;
    cpus_alone.gpus = 0;
    if let Some(chosen) = fits(need, &|room| room.free_for(&need)) {
        let claim = chosen.iter().find_map(|&(room, _)| rooms.all[room].claim);
        let behind = claim.map_or(WaitReason::Priority, |claim| WaitReason::Behind(claim.job));
        booking_in_the_way(rooms, turn, &chosen, now_ms).unwrap_or(behind)
    } else if fits(need, &|room| room.node.offered()).is_none() {
        WaitReason::NoLiveNode
    } else if let Some(chosen) = fits(need, by_the_books) {
        match fits(without_memory, &|room| room.free) {
            _ if rooms.all[chosen[0].0].node.inventory.has_owner => WaitReason::Owners,
            Some(_) => WaitReason::ForeignMemory,
            None => WaitReason::ForeignLoad,
        }
    } else if fits(without_memory, by_the_books).is_some() {
        WaitReason::Memory
    } else if fits(cpus_alone, by_the_books).is_some() && need.gpus > 0 {
        WaitReason::Gpus
    } else {
        WaitReason::Cpus
    }
}
