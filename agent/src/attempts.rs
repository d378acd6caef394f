//! The attempts that this node holds: starts their keepers, and notices their ends.

use std::convert::Infallible;
use std::fs::{self, File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anthill_protocol::blocking::off_thread;
use anthill_protocol::disk::{self, At};
use anthill_protocol::dossier::{Inquiry, Testimony};
use anthill_protocol::job::{JobState, Outcome};
use anthill_protocol::launch::{Launch, Progress};
use anthill_protocol::message::Order;
use anthill_protocol::sample::Sample;
use anthill_protocol::{AttemptId, Identity, RandomId};
use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::io::Interest;
use tokio::net::unix::pipe;
use tokio::sync::watch;

use crate::attempt_dir::{AttemptDir, Brief, Nudge, Traces};
use crate::containment::shelter::{Shelter, ShelterSource};
use crate::control::{Held, Jobs};
use crate::job_dir::JobDir;
use crate::keeper::nursery::Nursery;
use crate::metering::Metering;
use crate::offer::{Grant, Slots};
use crate::shadows::{self, Shadows};
use crate::tenancy::Tenancies;
use crate::turns::Turns;
use crate::watchdog::{self, Watchdog};
use crate::{Config, keeper};

const JOB_DIRS: &str = "jobs";

pub(crate) struct Attempts {
    config: Config,
    binary: PathBuf,
    pub(crate) slots: Slots,
    identity: Identity,
    shelter_source: Arc<ShelterSource>,
    pub(crate) watchdog: Watchdog,
    nursery: Nursery,
    pub(crate) shadows: Shadows,
    pub(crate) tenancies: Tenancies,
    pub(crate) turns: Arc<Turns>,
    held: watch::Sender<Held>,
    pub(crate) metering: Mutex<Metering>,
}

impl Jobs for Attempts {
    fn held(&self) -> watch::Receiver<Held> {
        self.held.subscribe()
    }

    fn obey(self: Arc<Self>, order: Order) {
        match order {
            Order::Launch(launch) => self.launch(*launch),
            Order::Steer(attempt, steering) if self.is_running(attempt) => {
                if let Err(error) = self.dir_of(attempt).steer(&steering) {
                    // It would otherwise never begin, or run on CPUs that are no longer its own.
                    tracing::error!(%attempt, %error, "stopping a job that cannot be steered");
                    self.stop(attempt);
                }
            }
            Order::Steer(..) => {}
            Order::Stop(attempt) => self.stop(attempt),
            Order::Follow(launch) => self.metering.lock().follow(&launch),
            Order::Watch(tenancy) => {
                self.metering.lock().follow(&tenancy.launch);
                self.tenancies.learn(*tenancy);
            }
            Order::Settle(attempt, next_start) => self.settle(attempt, next_start),
            Order::Forget(attempt) => self.forget(attempt),
        }
    }

    fn testify(&self, inquiry: Inquiry) -> Testimony {
        match inquiry {
            Inquiry::Totals => Testimony::Totals(self.metering.lock().totals()),
            Inquiry::Dossier { attempt, with_output } => {
                let own = Some(self.dir_of(attempt)).filter(|dir| dir.0.exists());
                let Some(dir) = own.or_else(|| self.shadows.dir_of(attempt.job)) else {
                    return Testimony::Dossier(None);
                };
                let (tail, mut dossier) =
                    (with_output.then(|| dir.ask_for_tail()).flatten(), dir.dossier());
                if tail.is_some() {
                    dossier.get_or_insert_default().output_tail = tail;
                }
                Testimony::Dossier(dossier.map(Box::new))
            }
        }
    }
}

impl Attempts {
    /// Takes over whatever an earlier agent left in `dir`.
    pub(crate) fn adopt(
        config: &Config,
        identity: &Identity,
        shelter_source: Arc<ShelterSource>,
        shelter: &Shelter,
        slots: Slots,
    ) -> disk::Result<Arc<Self>> {
        let dir = &config.dir;
        // Users may pass through to their own jobs' folders, whatever our umask.
        let jobs = dir.join(JOB_DIRS);
        disk::create_dir(&jobs, 0o700)?;
        fs::set_permissions(&jobs, Permissions::from_mode(0o711)).at(&jobs)?;

        let (held, metering) = (watch::Sender::default(), Mutex::default());
        let attempts = Arc::new(Self {
            config: config.clone(),
            binary: std::env::current_exe().at(dir)?,
            slots,
            identity: identity.clone(),
            shadows: Shadows::adopt(dir, identity.machine.clone(), shelter.keepers.clone()),
            tenancies: Tenancies::new(config),
            turns: Arc::default(),
            shelter_source,
            watchdog: Watchdog::default(),
            nursery: Nursery::default(),
            held,
            metering,
        });
        for (attempt, dir) in AttemptDir::list(dir) {
            let control = dir.reach_keeper();
            if control.is_none() && dir.outcome().is_none() && matches!(dir.started(), Ok(None)) {
                // It never started, so a collector may launch it again.
                dir.remove()?;
            } else {
                attempts.set(attempt, Progress::Launched);
                let launch = dir.brief().ok().map(|brief| brief.launch);
                launch.iter().for_each(|launch| attempts.turns.admit(launch, &dir));
                let has_porter = launch.is_some_and(|launch| launch.layout.credential.is_some());
                attempts.supervise(attempt, control, has_porter);
            }
        }
        Ok(attempts)
    }

    fn dir_of(&self, attempt: AttemptId) -> AttemptDir {
        AttemptDir::new(&self.config.dir, attempt)
    }

    fn set(&self, attempt: AttemptId, progress: Progress) {
        self.held.send_modify(|held| drop(held.insert(attempt, progress)));
    }

    fn is_running(&self, attempt: AttemptId) -> bool {
        self.held.borrow().get(&attempt).is_some_and(|progress| !progress.has_ended())
    }

    /// Starts holding `attempt`, unless we do already.
    fn claim(&self, attempt: AttemptId, progress: Progress) -> bool {
        self.held.send_if_modified(|held| {
            !held.contains_key(&attempt) && held.insert(attempt, progress).is_none()
        })
    }

    fn launch(self: &Arc<Self>, launch: Launch) {
        let (attempt, has_porter) = (launch.attempt(), launch.layout.credential.is_some());
        if launch.user.uid == 0 && !self.config.allows_root_jobs {
            let reason = "this node's anthill.toml does not allow root's jobs";
            let refusal = Outcome::unmeasured(JobState::Failed, reason, Timestamp::now());
            self.claim(attempt, Progress::Ended(refusal));
        }
        if !self.claim(attempt, Progress::Launched) {
            return;
        }
        match self.start_keeper(launch) {
            Ok(()) => self.supervise(attempt, self.dir_of(attempt).reach_keeper(), has_porter),
            Err(error) => {
                let fault = format!("the node could not start a job: {error}");
                self.set(attempt, Progress::Ended(Outcome::not_started(fault, Timestamp::now())));
            }
        }
    }

    fn start_keeper(&self, launch: Launch) -> disk::Result<()> {
        let (Identity { cluster, machine: node, .. }, attempt) = (&self.identity, launch.attempt());
        let dir = self.dir_of(attempt);
        let shelter = self.shelter_source.current()?;
        let max_processes = Some(self.config.offer.process_limit(launch.own_share().cpus));
        let grant = Grant { max_processes, ..self.slots.grant(&launch) };
        let tag = format!("anthill-{cluster}-{node}-{attempt}");
        let traces = Traces {
            cgroup: shelter.cgroup.as_ref().map(|parent| parent.child(&tag, &grant)),
            dir: JobDir(self.config.dir.join(JOB_DIRS).join(attempt.to_string())),
            // Others can write beside it, so its name must not be known beforehand.
            temporary: self
                .config
                .temporary_dir
                .join(format!("anthill-{attempt}-{}", RandomId::generate())),
            tag,
            user: None,
        };
        let brief = Brief {
            launch,
            grant,
            traces,
            hooks: self.config.hooks.clone(),
            listen: self.config.bind.ip(),
            binary: self.binary.clone(),
            shelter: shelter.keepers,
            is_guest: self.config.owner.is_some(),
        };
        self.nursery.start_keeper(&self.config.dir, &dir, dir.create(&brief)?).at(&dir.0)?;
        self.turns.admit(&brief.launch, &dir);
        Ok(())
    }

    /// Waits for the keeper to go, and then records how its job ended.
    fn supervise(self: &Arc<Self>, attempt: AttemptId, control: Option<File>, has_porter: bool) {
        self.watchdog.watch(attempt);
        let attempts = self.clone();
        tokio::spawn(async move {
            let dir = attempts.dir_of(attempt);
            let since = tokio::time::Instant::now();
            while has_porter && dir.reach_keeper().is_some() {
                if let Some(port) = dir.ready() {
                    attempts.set(attempt, Progress::Ready(port));
                    break;
                }
                tokio::time::sleep(
                    Duration::from_millis(2) + since.elapsed().min(Duration::from_secs(2)) / 10,
                )
                .await;
            }
            // The writer of a FIFO is told of an error when the last reader has gone.
            if let Some(Ok(control)) = control.map(pipe::Sender::from_file) {
                let _ = control.ready(Interest::ERROR).await;
            }
            while dir.reach_keeper().is_some() {
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
            tokio::task::spawn_blocking(move || {
                attempts.turns.dismiss(attempt);
                let mut outcome = dir.outcome().unwrap_or_else(|| keeper::clean_up_after(&dir));
                attempts.watchdog.finish(attempt, &mut outcome);
                // Held until the end is set, or the next sample would meter the job afresh.
                let mut metering = attempts.metering.lock();
                metering.end(attempt, &dir, &mut outcome.usage);
                attempts.set(attempt, Progress::Ended(outcome));
            });
        });
    }

    fn stop(&self, attempt: AttemptId) {
        let never_started = Outcome::unmeasured(JobState::Cancelled, "cancelled", Timestamp::now());
        if !self.claim(attempt, Progress::Ended(never_started)) {
            self.ask_keeper_to_stop(attempt);
        }
    }

    fn ask_keeper_to_stop(&self, attempt: AttemptId) {
        self.dir_of(attempt).nudge(Nudge::Stop);
        self.watchdog.note_cancelled(attempt);
    }

    pub(crate) async fn watch_keepers(self: &Arc<Self>) -> Infallible {
        let mut held = self.held.subscribe();
        loop {
            let _ = held.wait_for(|held| !held.is_empty()).await;
            tokio::time::sleep(watchdog::ROUND).await;
            let attempts = self.clone();
            off_thread(move || attempts.watchdog.check(&attempts.config.dir)).await;
        }
    }

    /// From here on, a reservation or one of Slurm's jobs is held as a job of ours that has ended.
    fn settle(self: Arc<Self>, attempt: AttemptId, next_start: Option<Timestamp>) {
        self.tenancies.end(attempt.job);
        if !self.claim(attempt, Progress::Launched) {
            return;
        }
        tokio::task::spawn_blocking(move || {
            let job = (attempt.job, next_start);
            let seen = self.shadows.settle(job, &self.dir_of(attempt), &self.metering);
            let unseen = || Outcome::unmeasured(JobState::Completed, "", Timestamp::now());
            self.set(attempt, Progress::Ended(seen.unwrap_or_else(unseen)));
        });
    }

    /// Looks for Slurm's jobs for as long as the collectors last said to, and looks after reservations.
    pub(crate) async fn tend_shadows(
        self: &Arc<Self>,
        mut follows: watch::Receiver<bool>,
    ) -> Infallible {
        loop {
            if self.shadows.is_idle() {
                tokio::select! {
                    _ = follows.wait_for(|follows| *follows) => {}
                    () = self.tenancies.any() => {}
                }
            }
            let (us, follows) = (self.clone(), *follows.borrow());
            off_thread(move || {
                let crowds = us.tenancies.tend(&us.metering);
                us.shadows.tend(follows, crowds, &us.nursery, &us.metering)
            })
            .await;
            tokio::time::sleep(shadows::LOOK_EVERY).await;
        }
    }

    /// An attempt that still runs is stopped instead, and forgotten after its end is reported.
    fn forget(&self, attempt: AttemptId) {
        let dir = self.dir_of(attempt);
        if self.is_running(attempt) {
            return self.ask_keeper_to_stop(attempt);
        }
        if let Err(error) = dir.remove() {
            tracing::warn!(%error, "cannot remove a finished attempt");
        }
        self.metering.lock().forget(attempt);
        self.held.send_modify(|held| drop(held.remove(&attempt)));
    }

    pub(crate) fn running(&self) -> Vec<(AttemptId, AttemptDir)> {
        let held = self.held.borrow();
        let running = held.iter().filter(|(_, progress)| !progress.has_ended());
        running.map(|(&attempt, _)| (attempt, self.dir_of(attempt))).collect()
    }

    /// See [`Metering::read`].
    pub(crate) fn read(&self, sample: &mut Sample) -> u64 {
        let mut metering = self.metering.lock();
        metering.read(self.running(), sample)
    }
}
