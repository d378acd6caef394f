//! What a job inherits from the daemons that start it, and what it can do to them.

use std::io::{IoSlice, Write};
use std::net::{TcpListener, TcpStream};
use std::os::fd::AsRawFd;

use anthill_agent::connection::local_socket;
use anthill_test_support::harness::{Cluster, eventually, is_alive, signal, succeeded};
use nix::sys::signal::Signal;
use nix::sys::socket::{ControlMessage, MsgFlags, sendmsg, setsockopt, sockopt};

#[test]
fn a_job_inherits_no_descriptor_or_variable_of_the_daemons() {
    let cluster = Cluster::stopped();
    succeeded(
        cluster.shell("DAEMONS_OWN=1 $ANTHILL up --detach --port 0 7>held").output().unwrap(),
    );
    let id = cluster.submit(&[], "echo ${DAEMONS_OWN-unset}; ls /proc/self/fd");
    cluster.finished(&id);
    // The fourth descriptor is the directory that `ls` is reading.
    assert_eq!(cluster.ok(&["logs", &id]), "unset\n0\n1\n2\n3\n");
}

#[test]
fn a_job_that_blocks_its_supervisor_is_ended() {
    let cluster = Cluster::start();
    let id = cluster.submit(
        &[],
        "echo $ANTHILL_JOB_DIR >dir; echo $PPID >supervisor; echo $$ >pid; exec sleep 600",
    );
    let job = cluster.pid_in("pid");
    let supervisor = cluster.pid_in("supervisor");
    let deaf = TcpListener::bind("127.0.0.1:0").unwrap();
    let mut lingering = TcpStream::connect(deaf.local_addr().unwrap()).unwrap();
    lingering.set_nonblocking(true).unwrap();
    while lingering.write(&[0; 65536]).is_ok() {}
    setsockopt(&lingering, sockopt::Linger, &nix::libc::linger { l_onoff: 1, l_linger: 3600 })
        .unwrap();

    // Stop the supervisor, so that its copy of the descriptor is the last to be closed.
    signal(supervisor, Signal::SIGSTOP);
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let dir = cluster.read("dir");
    let line =
        runtime.block_on(local_socket::connect_to(dir.trim().as_ref(), "keeper.sock")).unwrap();
    let sent = [lingering.as_raw_fd()];
    sendmsg::<()>(
        line.as_raw_fd(),
        &[IoSlice::new(b"?")],
        &[ControlMessage::ScmRights(&sent)],
        MsgFlags::empty(),
        None,
    )
    .unwrap();
    drop(lingering);
    signal(supervisor, Signal::SIGCONT);
    assert_eq!(cluster.finished(&id)["state"], "node_fail");
    eventually("the job has gone", || !is_alive(job));
}
