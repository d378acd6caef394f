//! What a tracer thread does for one sample: it stops a thread, copies its state, and hides the stop
//! from the system call that the thread was in.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::mpsc::{Receiver, Sender};

use nix::libc::{self, user_regs_struct};
use procfs::FromRead;
use procfs::process::{Stat, Status};

use super::tracee::{Stop, Tracee};
use super::transfer::Transfer;
use super::{Event, Interrupted, Outcome, Request};
use crate::arch::Registers;

const STACK_BYTES: usize = 32 << 10;
/// A thread is not sampled until it has used this much CPU time. A set-user-ID program loses its
/// privileges if it is executed while the thread is attached, and nearly every `exec` comes early
/// in a thread's life.
const MIN_CPU_MS: u64 = 20;
/// The kernel's own code for "restart this call, unless a signal handler runs; then fail with EINTR".
pub(super) const ERESTARTNOHAND: i64 = 514;
const CODE_SEGMENT_64_BIT: u64 = 0x33;

/// A stopped thread whose state has been copied.
struct Stopped {
    tracee: Tracee,
    stop: Stop,
    outcome: Outcome,
    transfer: Option<Transfer>,
}

/// Serves requests until the interrupter is dropped, or a thread dies while it is attached.
pub(super) fn serve(requests: &Receiver<Request>, events: &Sender<Event>) {
    for request in requests {
        let (event, has_tracer_ended) = sample(request, events);
        if events.send(event).is_err() || has_tracer_ended {
            return;
        }
    }
}

/// Returns the request's last event, and whether the tracer must end to let go of the thread.
fn sample(request: Request, events: &Sender<Event>) -> (Event, bool) {
    let tid = request.tid;
    let done = |outcome, has_tracer_ended| {
        (Event::Done { tid, outcome, has_tracer_ended }, has_tracer_ended)
    };
    let directory = format!("/proc/{}/task/{tid}", request.pid);
    let Ok(memory) = File::open(format!("{directory}/mem")) else {
        return done(explain_failure(&directory), false);
    };
    let stack = vec![0; STACK_BYTES];
    if !Stat::from_file(format!("{directory}/stat")).is_ok_and(|stat| may_stop(&stat)) {
        return done(Outcome::Skipped, false);
    }
    let Ok(tracee) = Tracee::seize(tid) else {
        return done(explain_failure(&directory), false);
    };
    match stop_and_copy(tracee, request, &memory, stack) {
        Ok(Stopped {
            tracee,
            stop,
            outcome: Outcome::Sampled(sample),
            transfer: Some(transfer),
        }) => {
            // The call is completed even if nobody is left to receive the sample.
            let _ = events.send(Event::Completing(sample));
            let has_tracer_ended = transfer.complete(tracee, stop).is_err();
            (Event::Completed { tid, has_tracer_ended }, has_tracer_ended)
        }
        Ok(Stopped { tracee, stop, outcome, .. }) => done(outcome, tracee.detach(stop).is_err()),
        Err(_) => done(Outcome::Skipped, true),
    }
}

/// Whether the thread may be stopped for a sample. Only a running thread may, because a stop would
/// wake a sleeping thread from its call.
pub(super) fn may_stop(stat: &Stat) -> bool {
    stat.state == 'R' && (stat.utime + stat.stime) * 1000 >= MIN_CPU_MS * procfs::ticks_per_second()
}

/// Works out why attaching failed. The kernel gives the same error whether a policy forbids it, a
/// debugger is attached, or the thread has ended.
fn explain_failure(directory: &str) -> Outcome {
    let is_free = |status: Status| status.tracerpid == 0 && !status.state.starts_with(['Z', 'X']);
    if Status::from_file(format!("{directory}/status")).is_ok_and(is_free) {
        Outcome::Refused
    } else {
        Outcome::Skipped
    }
}

fn stop_and_copy(
    mut tracee: Tracee,
    request: Request,
    memory: &File,
    mut stack: Vec<u8>,
) -> nix::Result<Stopped> {
    let stop = tracee.interrupt()?;
    let registers = tracee.registers()?;
    let has_new_image = matches!(registers.orig_rax as i64, libc::SYS_execve | libc::SYS_execveat);
    if has_new_image || registers.cs != CODE_SEGMENT_64_BIT {
        return Ok(Stopped { tracee, stop, outcome: Outcome::Skipped, transfer: None });
    }
    // The read comes back short at the end of the stack.
    let copied = memory.read_at(&mut stack, registers.rsp).unwrap_or(0);
    stack.truncate(copied);
    let is_in_call = is_leaving_syscall(&registers);
    let mut transfer = None;
    if is_in_call && request.repairs_calls {
        if should_restart(&registers) {
            tracee.set_registers(user_regs_struct { rax: -ERESTARTNOHAND as u64, ..registers })?;
        } else {
            transfer = Transfer::cut_short(tracee.tid(), registers, memory);
        }
    }
    let sample = Interrupted {
        pid: request.pid,
        tid: request.tid,
        registers: Registers {
            ip: registers.rip,
            sp: registers.rsp,
            fp: Some(registers.rbp),
            lr: None,
        },
        stack,
        syscall_arguments: is_in_call.then_some([registers.rdi, registers.rsi, registers.rdx]),
    };
    Ok(Stopped { tracee, stop, outcome: Outcome::Sampled(sample), transfer })
}

/// Whether the thread is about to return from a system call. The `syscall` instruction leaves its
/// return address in `rcx`, which then equals `rip`. The two differ once the kernel has redirected
/// the thread to a signal handler, or back to the instruction for a restart.
fn is_leaving_syscall(registers: &user_regs_struct) -> bool {
    registers.orig_rax as i64 >= 0 && registers.rcx == registers.rip
}

/// Whether the tracer must restart the thread's call. The kernel restarts most calls after a stop,
/// but fails `epoll_wait`, `semop` and others with EINTR. Such a call has had no effect, so is safe
/// to repeat. The exception is `close`, whose descriptor may already have been reused.
fn should_restart(registers: &user_regs_struct) -> bool {
    registers.rax as i64 == -i64::from(libc::EINTR) && registers.orig_rax as i64 != libc::SYS_close
}
