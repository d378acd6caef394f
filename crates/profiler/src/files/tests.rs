//! Tests of the tracker against real processes, which `workload.c` provides.

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::thread::sleep;
use std::time::Instant;

use anthill_protocol::job::stacks::Activity;
use nix::libc;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use super::target::Target;
use super::*;
use crate::process::tree;
use crate::syscall::BlockedThread;

const DEADLINE: Duration = Duration::from_secs(60);

/// A scratch folder with the compiled workload.
struct Folder {
    path: PathBuf,
    _guard: tempfile::TempDir,
}

impl Folder {
    fn new() -> Self {
        let guard = tempfile::tempdir().unwrap();
        let path = guard.path().canonicalize().unwrap();
        fs::write(path.join("workload.c"), include_str!("workload.c")).unwrap();
        fs::write(path.join("count"), [0; 8]).unwrap();
        let status = Command::new("cc").args(["-w", "workload.c"]).current_dir(&path).status();
        assert!(status.unwrap().success());
        Self { path, _guard: guard }
    }

    fn start(&self, mode: &str) -> Workload {
        self.start_with_log(mode, &File::create(self.path.join("log")).unwrap())
    }

    fn start_with_log(&self, mode: &str, log: &File) -> Workload {
        let mut command = Command::new(self.path.join("a.out"));
        command.arg(mode).current_dir(&self.path).stdin(Stdio::null());
        command.stdout(log.try_clone().unwrap()).stderr(log.try_clone().unwrap());
        let child = command.spawn().unwrap();
        Workload {
            pid: child.id() as i32,
            child,
            tracker: FileTracker::default(),
            sampled_call: None,
        }
    }

    fn count(&self) -> f64 {
        u64::from_ne_bytes(fs::read(self.path.join("count")).unwrap().try_into().unwrap()) as f64
    }

    /// Runs a workload under the tracker. Returns the I/O that the tracker saw, by relative path,
    /// and the number of operations that the workload itself counted. The first `settling_scans`
    /// scans are discarded, because the tracker needs time to find the workload's files.
    fn watch(&self, mode: &str, settling_scans: u32) -> (BTreeMap<String, Total>, f64) {
        let mut workload = self.start(mode);
        if mode == "many-files" {
            workload.sampled_call = Some(Syscall::from_number(libc::SYS_read, [3, 0, 4096]));
        }
        wait_until(mode, || self.count() > 0.0);
        (0..settling_scans).for_each(|_| drop(workload.scan()));
        let before = self.count();
        let mut files = BTreeMap::<String, Total>::new();
        for (path, io) in (0..4).flat_map(|_| workload.scan()) {
            let name = path.trim_start_matches(self.path.to_str().unwrap());
            let total = files.entry(name.to_owned()).or_default();
            total.bytes += (io.read_bytes.unwrap_or(0) + io.written_bytes.unwrap_or(0)) as f64;
            total.calls += io.reads + io.writes;
            total.opens += io.opens;
            total.is_estimate |= io.is_estimate;
        }
        let count = self.count() - before;
        println!("{mode}: {count} operations; {files:?}");
        (files, count)
    }
}

#[derive(Debug, Default)]
struct Total {
    bytes: f64,
    calls: f64,
    opens: f64,
    is_estimate: bool,
}

struct Workload {
    pid: i32,
    child: Child,
    tracker: FileTracker,
    /// The call in which a sample finds the process before each tick.
    sampled_call: Option<Syscall>,
}

impl Workload {
    fn scan(&mut self) -> Vec<(Arc<str>, FileIo)> {
        let start = Instant::now();
        for _ in 0..19 {
            sleep(Duration::from_millis(10));
            if let Some(call) = self.sampled_call {
                self.tracker.classify(self.pid, self.pid, None, call);
            }
            self.tracker.tick_without_budget(self.pid);
        }
        self.tracker.scan(self.pid, start.elapsed())
    }

    fn wait(&mut self) -> Option<Wait> {
        let pid = self.pid;
        let text = fs::read_to_string(format!("/proc/{pid}/syscall")).unwrap();
        let call = BlockedThread::parse(&text)?.call?;
        let memory = File::open(format!("/proc/{pid}/mem")).unwrap();
        let is_asleep = tree::stat(pid)?.state == 'S';
        is_asleep.then(|| self.tracker.classify(pid, pid, Some(&memory), call))
    }
}

impl FileTracker {
    /// Observes the process regardless of the tracker's CPU budget. The tests could exceed that
    /// budget, because they tick five times as often as the profiler and are not optimised.
    fn tick_without_budget(&mut self, pid: i32) {
        self.process(pid).observe();
    }
}

impl Drop for Workload {
    fn drop(&mut self) {
        self.child.kill().and_then(|()| self.child.wait()).unwrap();
    }
}

fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < DEADLINE, "{what}");
        sleep(Duration::from_millis(2));
    }
}

#[track_caller]
fn assert_within(factor: f64, found: f64, expected: f64) {
    assert!(found > expected / factor && found < expected * factor, "{found}, not {expected}");
}

#[test]
fn a_blocked_thread_waits_for_what_its_descriptors_are() {
    let folder = Folder::new();
    let lock = folder.path.join("lock").to_str().map(Arc::from);
    let cases = [
        ("sleep", Activity::Sleep.into()),
        ("select-nothing", Activity::Sleep.into()),
        ("pipe", Activity::Processes.into()),
        ("unix", Activity::Processes.into()),
        ("fifo-open", Activity::Processes.into()),
        ("fifo-read", Activity::Processes.into()),
        ("select", Activity::Processes.into()),
        ("udp", Activity::Network.into()),
        ("poll", Activity::Network.into()),
        ("epoll", Activity::Network.into()),
        ("semaphore", Activity::Threads.into()),
        ("lock", Wait { activity: Activity::Storage, path: lock }),
    ];
    for (mode, expected) in cases {
        let mut workload = folder.start(mode);
        wait_until(mode, || workload.wait().as_ref() == Some(&expected));
        // Also test these calls after a stop, which turns them into `restart_syscall`.
        if ["sleep", "poll", "semaphore"].contains(&mode) {
            let pid = workload.pid;
            kill(Pid::from_raw(pid), Signal::SIGSTOP).unwrap();
            wait_until(mode, || tree::stat(pid).unwrap().state == 'T');
            kill(Pid::from_raw(pid), Signal::SIGCONT).unwrap();
            wait_until(mode, || workload.wait().as_ref() == Some(&expected));
        }
    }
}

#[test]
fn a_call_s_path_is_made_absolute() {
    use std::os::fd::AsRawFd;

    let pid = std::process::id() as i32;
    let memory = File::open("/proc/self/mem").unwrap();
    let path = |folder: i32, name: &std::ffi::CStr| {
        let call = Syscall::from_number(libc::SYS_openat, [folder as u64, name.as_ptr() as u64, 0]);
        let wait = FileTracker::default().classify(pid, pid, Some(&memory), call);
        wait.path.map(|path| PathBuf::from(&*path))
    };
    let here = std::env::current_dir().unwrap();
    let root = File::open("/").unwrap();
    assert_eq!(path(libc::AT_FDCWD, c"./a/../b"), Some(here.join("b")));
    assert_eq!(path(root.as_raw_fd(), c"data/c"), Some("/data/c".into()));
    assert_eq!(path(libc::AT_FDCWD, c"/proc/stat"), None);
}

#[test]
fn devices_and_kernel_files_are_not_storage() {
    for gpu in ["/dev/nvidia0", "/dev/nvidiactl", "/dev/kfd", "/dev/dri/renderD128"] {
        assert_eq!(Target::of_name(gpu), Target::Gpu);
    }
    for other in ["/dev/zero", "/dev/urandom", "/sys/kernel/x", "/memfd:x (deleted)"] {
        assert_eq!(Target::of_name(other), Target::Virtual);
    }
    assert_eq!(Target::of_name("/dev/shm/a (deleted)"), Target::File("/dev/shm/a".into()));
    assert_eq!(Target::of_name("/system/a"), Target::File("/system/a".into()));
}

#[test]
fn small_writes_have_their_size_and_no_opens() {
    let (files, count) = Folder::new().watch("small-writes", 1);
    assert_eq!(Vec::from_iter(files.keys()), ["/data"]);
    let data = &files["/data"];
    assert_within(1.2, data.bytes, count * 512.0);
    assert_within(1.1, data.bytes / data.calls, 512.0);
    assert_eq!(data.opens, 0.0);
}

#[test]
fn reads_that_move_no_position_are_estimated() {
    let (files, count) = Folder::new().watch("pread", 1);
    assert_within(1.2, files["/data"].bytes, count * 4096.0);
    assert!(files["/data"].is_estimate);
}

#[test]
fn a_pipe_s_traffic_is_not_charged_to_files() {
    let (files, count) = Folder::new().watch("pipe-beside-files", 1);
    assert_eq!(Vec::from_iter(files.keys()), ["/data"]);
    assert_within(1.2, files["/data"].bytes, count * 128.0);
    assert_within(1.2, files["/data"].calls, count);
}

#[test]
fn a_reaped_child_s_traffic_is_not_charged_to_its_parent_s_files() {
    let (files, _) = Folder::new().watch("children", 1);
    assert!(files.is_empty());
}

#[test]
fn brief_files_are_counted_under_their_folder() {
    let (files, count) = Folder::new().watch("many-files", 3);
    assert!(files.keys().all(|path| path.starts_with("/set/")));
    assert!(files["/set/*"].is_estimate);
    assert_within(1.5, files["/set/*"].bytes, count * 1000.0);
    assert_within(2.0, files.values().map(|file| file.bytes).sum(), count * 1000.0);
}

#[test]
#[ignore = "needs a quiet machine"]
fn the_opens_of_brief_files_are_estimated() {
    let (files, count) = Folder::new().watch("many-files", 3);
    assert_within(2.0, files.values().map(|file| file.opens).sum(), count);
}

#[test]
fn opens_are_noticed_without_any_read_or_write() {
    let folder = Folder::new();
    let mut workload = folder.start("opens-only");
    // The workload sleeps at first, so the tracker takes it for idle.
    wait_until("they are seen", || workload.scan().iter().any(|(path, _)| path.ends_with("/lock")));
}

#[test]
fn a_file_is_found_behind_hundreds_of_descriptors() {
    let (files, count) = Folder::new().watch("many-descriptors", 5);
    assert_within(1.2, files["/data"].bytes, count * 512.0);
}

#[test]
fn a_process_gets_ticks_for_60_scans_after_its_last_io() {
    let folder = Folder::new();
    let mut workload = folder.start("sleep");
    wait_until("asleep", || workload.wait() == Some(Activity::Sleep.into()));
    // The first scan finds the dynamic loader's reads.
    let is_active = Vec::from_iter((0..=60).map(|_| {
        workload.tracker.scan(workload.pid, Duration::from_secs(1));
        workload.tracker.is_active(workload.pid)
    }));
    assert_eq!(is_active[59..], [true, false]);
}

#[test]
fn only_the_first_16_polled_descriptors_say_what_a_thread_waits_for() {
    use std::os::fd::AsRawFd;

    let pid = std::process::id() as i32;
    let memory = File::open("/proc/self/mem").unwrap();
    let socket = std::net::UdpSocket::bind("127.0.0.1:0").unwrap();
    let (pipe, _writer) = std::io::pipe().unwrap();
    let activity = |pipes: usize| {
        let numbers = std::iter::repeat_n(pipe.as_raw_fd(), pipes).chain([socket.as_raw_fd()]);
        let list = Vec::from_iter(numbers.map(|fd| libc::pollfd { fd, events: 0, revents: 0 }));
        let arguments = [list.as_ptr() as u64, list.len() as u64, 0];
        let call = Syscall::from_number(libc::SYS_ppoll, arguments);
        FileTracker::default().classify(pid, pid, Some(&memory), call).activity
    };
    assert_eq!([15, 16].map(activity), [Activity::Network, Activity::Processes]);
}

#[test]
fn a_log_that_several_processes_share_is_counted_once() {
    let folder = Folder::new();
    let log = File::create(folder.path.join("shared")).unwrap();
    let workloads = [(); 2].map(|()| folder.start_with_log("log-and-pipe", &log));
    let mut tracker = FileTracker::default();
    let mut counted = 0;
    let logged = || log.metadata().unwrap().len();
    wait_until("much has been logged", || {
        for workload in &workloads {
            let files = tracker.scan(workload.pid, Duration::from_millis(2));
            counted += files.iter().filter_map(|(_, io)| io.written_bytes).sum::<u64>();
        }
        counted > 100_000
    });
    assert!(counted <= logged(), "{counted} of {}", logged());
}
