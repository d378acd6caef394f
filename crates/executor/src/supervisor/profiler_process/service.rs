//! The profiler process's own code: it gives up its privileges, and then drives the profiler.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use anthill_profiler::sampling::{Inspector, OwnRights, Profiler, Subject, Totals};
use anthill_protocol::encoding::{codec, disk};
use nix::sys::prctl;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::unistd;

use super::inspection::SupervisorRights;
use super::messages::{self, Command, Inbox, Report};
use crate::os::{descriptors, rlimits, scheduling};
use crate::supervisor::credentials::JobCredentials;

/// The most memory that the process may allocate, not counting the binaries that it maps.
const MAX_DATA_BYTES: u64 = 1 << 30;
/// The least time between sends of the stack profile. The interval is a quarter of the job's age,
/// but at least this and at most [`MAX_SEND_INTERVAL`].
const MIN_SEND_INTERVAL: Duration = Duration::from_secs(2);
const MAX_SEND_INTERVAL: Duration = Duration::from_secs(60);

/// The profiler process's ends of its sockets.
pub(super) struct Sockets {
    pub(super) commands: UnixStream,
    /// The socket for requests to inspect a thread. It exists only if the supervisor is root.
    pub(super) inspections: Option<UnixStream>,
}

/// Lets go of the supervisor's descriptors. The control FIFO matters most: while it is open, the
/// agent takes the supervisor to be alive.
fn close_inherited(sockets: &Sockets) -> io::Result<()> {
    let null = File::options().read(true).write(true).open("/dev/null")?;
    unistd::dup2_stdin(&null)?;
    if sockets.inspections.is_some() {
        unistd::dup2_stderr(&null)?;
    }
    let kept = [Some(&sockets.commands), sockets.inspections.as_ref()];
    descriptors::replace_all_but(
        &Vec::from_iter(kept.into_iter().flatten().map(AsFd::as_fd)),
        &null,
    )
}

fn confine(credentials: &JobCredentials) -> io::Result<()> {
    prctl::set_name(c"anthill-profile")?;
    // If the node runs out of memory, this process should go before any job.
    let _ = fs::write("/proc/self/oom_score_adj", "1000");
    rlimits::lift_memory_lock();
    for resource in [Resource::RLIMIT_NOFILE, Resource::RLIMIT_MEMLOCK] {
        let (_, hard) = getrlimit(resource)?;
        setrlimit(resource, hard, hard)?;
    }
    let _ = setrlimit(Resource::RLIMIT_DATA, MAX_DATA_BYTES, MAX_DATA_BYTES);
    setrlimit(Resource::RLIMIT_CORE, 0, 0)?;
    credentials.for_profiler().drop_privileges()?;
    prctl::set_no_new_privs()?;
    if matches!(credentials, JobCredentials::Other { .. }) {
        // This process was forked from root's supervisor, so keep the user from reading its memory.
        prctl::set_dumpable(false)?;
    }
    // Ask to run promptly on waking. Python's frames must be read soon after each sample, even when
    // the job keeps every CPU busy.
    scheduling::set_short_time_slice();
    Ok(())
}

struct Service {
    profiler: Profiler,
    socket: UnixStream,
    sent_totals: Totals,
    started_at: Instant,
    next_send: Instant,
}

fn send_interval(age: Duration) -> Duration {
    (age / 4).clamp(MIN_SEND_INTERVAL, MAX_SEND_INTERVAL)
}

impl Service {
    fn send(&mut self, report: &Report) -> io::Result<()> {
        let mut bytes = Vec::new();
        messages::append(&mut bytes, report);
        self.socket.write_all(&bytes)
    }

    fn send_totals(&mut self) -> io::Result<()> {
        if *self.profiler.totals() == self.sent_totals {
            return Ok(());
        }
        self.sent_totals = self.profiler.totals().clone();
        self.send(&Report::Totals(self.sent_totals.clone()))
    }

    fn send_profile(&mut self, with_snapshot: bool, now: Instant) -> io::Result<()> {
        self.next_send = now + send_interval(now - self.started_at);
        let encoded = self.profiler.encode(with_snapshot.then_some(now));
        let report = if with_snapshot { Report::RequestedProfile } else { Report::Profile };
        self.send(&report(encoded.into()))
    }

    fn handle(&mut self, command: Command, now: Instant) -> io::Result<()> {
        match command {
            Command::SetProcesses(listed) => self.profiler.set_processes(listed, now),
            Command::SetFrozen(is_frozen) => self.profiler.set_frozen(is_frozen, now),
            Command::EndInterval { cpu_seconds, mark } => {
                self.profiler.end_interval(cpu_seconds, mark, now);
                self.send_totals()?;
                if now >= self.next_send {
                    self.send_profile(false, now)?;
                }
            }
            Command::Doze => self.profiler.doze(),
            Command::SendProfile => {
                self.profiler.end_interval(None, None, now);
                self.send_profile(true, now)?;
            }
            Command::Timeout => self.profiler.keep_timeout_snapshot(now),
            Command::Finish { cpu_seconds } => {
                self.profiler.finish(cpu_seconds, now);
                self.send_totals()?;
                self.send_profile(false, now)?;
                self.profiler.release_threads();
                self.send(&Report::Finished)?;
            }
        }
        Ok(())
    }

    /// Runs until the supervisor closes its socket.
    fn run(&mut self) -> io::Result<()> {
        let mut inbox = Inbox::default();
        self.profiler.wake_on(self.socket.as_fd())?;
        loop {
            self.profiler.sample();
            let Some(commands) = inbox.receive(&self.socket) else { return Ok(()) };
            for command in commands {
                self.handle(command, Instant::now())?;
            }
        }
    }
}

/// The profiler process's `main`. The supervisor's first message is the [`Subject`].
pub(super) fn run(sockets: Sockets, credentials: &JobCredentials) -> io::Result<()> {
    close_inherited(&sockets)?;
    let Sockets { mut commands, inspections } = sockets;
    // Wait for the first message before any setup, so that a job that ends before its first scan
    // costs almost nothing.
    let first = disk::read_record(&mut commands)?;
    let subject: Subject = codec::decode(&first).map_err(io::Error::other)?;
    confine(credentials)?;
    let inspector: Box<dyn Inspector> = match inspections {
        Some(socket) => Box::new(SupervisorRights(socket)),
        None => Box::new(OwnRights),
    };
    let now = Instant::now();
    let mut service = Service {
        profiler: Profiler::new(subject, inspector)?,
        socket: commands,
        sent_totals: Totals::default(),
        started_at: now,
        next_send: now + MIN_SEND_INTERVAL,
    };
    let result = service.run();
    // No thread may be left attached if the job outlives its supervisor.
    service.profiler.release_threads();
    result
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_profile_is_sent_at_a_quarter_of_the_jobs_age_within_2_to_60_s() {
        let seconds = |age| send_interval(Duration::from_secs(age)).as_secs();
        assert_eq!([7, 12, 236, 244].map(seconds), [2, 3, 59, 60]);
    }
}
