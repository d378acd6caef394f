// Makes the system calls that a careless tracer disturbs, and exits with status 1 at the first
// disturbance. The argument chooses the calls. The program runs until it is killed.
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <time.h>
#include <unistd.h>

#define SIZE (1 << 20)
#define CHECK(condition) \
    if (!(condition)) { printf("%s: %s\n", #condition, strerror(errno)); fflush(stdout); _exit(1); }

static const char *mode;
static int ends[2];
static unsigned char sent[SIZE], received[SIZE];
static volatile int handled;

static int is(const char *name) { return !strcmp(mode, name); }

// Uses enough CPU time for the thread to be sampled.
static void warm_up(void) {
    struct timespec used;
    do clock_gettime(CLOCK_THREAD_CPUTIME_ID, &used);
    while (used.tv_sec == 0 && used.tv_nsec < 45000000);
}

static void start(void *(*function)(void *)) {
    pthread_t thread;
    CHECK(!pthread_create(&thread, 0, function, 0));
}

static void *answer(void *unused) {
    char byte;
    warm_up();
    for (;;) CHECK(read(ends[1], &byte, 1) == 1 && write(ends[1], &byte, 1) == 1);
}

// Waits in calls that fail with EINTR after a stop.
static void wait_often(void) {
    struct timeval long_time = {1000, 0};
    struct timespec short_time = {0, 1000};
    struct epoll_event event = {EPOLLIN};
    int poller = epoll_create1(0);
    sigset_t none;
    char byte = 0;
    sigemptyset(&none);
    socketpair(AF_UNIX, SOCK_STREAM, 0, ends);
    setsockopt(ends[1], SOL_SOCKET, SO_RCVTIMEO, &long_time, sizeof long_time);
    epoll_ctl(poller, EPOLL_CTL_ADD, ends[0], &event);
    start(answer);
    for (;;) {
        CHECK(write(ends[0], &byte, 1) == 1);
        CHECK(epoll_wait(poller, &event, 1, -1) == 1);
        CHECK(read(ends[0], &byte, 1) == 1);
        CHECK(sigtimedwait(&none, 0, &short_time) == -1 && errno == EAGAIN);
    }
}

static void *receive(void *unused) {
    struct iovec parts[] = {{received, 300001}, {received + 300001, SIZE - 300001}};
    struct msghdr message = {.msg_iov = parts, .msg_iovlen = 2};
    warm_up();
    for (int round = 0;; round++) {
        memset(received, 0, SIZE);
        if (is("pipe")) {
            for (long done = 0, count; done < SIZE; done += count)
                CHECK((count = read(ends[0], received + done, SIZE - done)) > 0);
        } else if (round % 2) {
            CHECK(recv(ends[0], received, SIZE, MSG_WAITALL) == SIZE);
        } else {
            CHECK(recvmsg(ends[0], &message, MSG_WAITALL) == SIZE);
        }
        CHECK(!memcmp(sent, received, SIZE));
    }
}

static void send_often(void) {
    struct iovec parts[] = {{sent, 400003}, {sent, 0}, {sent + 400003, SIZE - 400003}};
    struct msghdr message = {.msg_iov = parts, .msg_iovlen = 3};
    CHECK(!(is("pipe") ? pipe(ends) : socketpair(AF_UNIX, SOCK_STREAM, 0, ends)));
    start(receive);
    for (;;) {
        CHECK(write(ends[1], sent, SIZE) == SIZE);
        CHECK(writev(ends[1], parts, 3) == SIZE);
        CHECK(pwritev2(ends[1], parts, 3, -1, 0) == SIZE);
        if (is("pipe")) continue;
        CHECK(send(ends[1], sent, SIZE, 0) == SIZE);
        CHECK(sendmsg(ends[1], &message, 0) == SIZE);
    }
}

enum { BATCH = 500 };

static void describe_batch(struct mmsghdr *messages, struct iovec *parts, unsigned char *bytes) {
    for (int n = 0; n < BATCH; n++) {
        parts[n] = (struct iovec){bytes + n * 2000, 2000};
        messages[n] = (struct mmsghdr){.msg_hdr = {.msg_iov = &parts[n], .msg_iovlen = 1}};
    }
}

static void *receive_batches(void *unused) {
    struct mmsghdr messages[BATCH];
    struct iovec parts[BATCH];
    describe_batch(messages, parts, received);
    warm_up();
    for (;;) {
        memset(received, 0, SIZE);
        CHECK(recvmmsg(ends[0], messages, BATCH, 0, 0) == BATCH);
        CHECK(!memcmp(sent, received, BATCH * 2000));
    }
}

static void send_batches(void) {
    struct mmsghdr messages[BATCH];
    struct iovec parts[BATCH];
    describe_batch(messages, parts, sent);
    CHECK(!socketpair(AF_UNIX, SOCK_DGRAM, 0, ends));
    start(receive_batches);
    for (;;) CHECK(sendmmsg(ends[1], messages, BATCH, 0) == BATCH);
}

// Moves a full pipe's contents into a socket, and copies one file to another.
static void copy_in_kernel(void) {
    int staging[2];
    int source = memfd_create("source", 0);
    int copy = memfd_create("copy", 0);
    CHECK(write(source, sent, SIZE) == SIZE);
    CHECK(!pipe(staging) && fcntl(staging[1], F_SETPIPE_SZ, SIZE) == SIZE);
    CHECK(!socketpair(AF_UNIX, SOCK_STREAM, 0, ends));
    start(receive);
    for (;;) {
        off_t from = 0, to = 0;
        CHECK(write(staging[1], sent, SIZE) == SIZE);
        CHECK(splice(staging[0], 0, ends[1], 0, 2 * SIZE, 0) == SIZE);
        CHECK(copy_file_range(source, &from, copy, &to, 2 * SIZE, 0) == SIZE && to == SIZE);
    }
}

static void read_devices(void) {
    int zero = open("/dev/zero", O_RDONLY);
    for (;;) {
        memset(received, 1, SIZE);
        CHECK(read(zero, received, SIZE) == SIZE && !memchr(received, 1, SIZE));
        CHECK(syscall(SYS_getrandom, received, SIZE / 16, 0) == SIZE / 16);
    }
}

// Makes calls that are short by nature, and would hang if they were completed.
static void stay_short(void) {
    int datagrams[2];
    socketpair(AF_UNIX, SOCK_DGRAM, 0, datagrams);
    CHECK(!pipe(ends));
    for (;;) {
        alarm(10);
        CHECK(send(datagrams[1], sent, 5000, 0) == 5000);
        CHECK(recv(datagrams[0], received, SIZE, MSG_WAITALL) == 5000);
        CHECK(write(ends[1], sent, 4000) == 4000 && read(ends[0], received, SIZE) == 4000);
    }
}

static void on_signal(int number, siginfo_t *info, void *context) {
    CHECK(info->si_value.sival_int == handled);
    handled++;
}

// A signal that a thread sends to itself is handled before the call returns.
static void signal_often(void) {
    struct sigaction action = {.sa_sigaction = on_signal, .sa_flags = SA_SIGINFO};
    sigaction(SIGRTMIN + 1, &action, 0);
    for (int count = 0;; count++) {
        CHECK(!sigqueue(getpid(), SIGRTMIN + 1, (union sigval){.sival_int = count}));
        CHECK(handled == count + 1);
    }
}

static void do_nothing(int number) {}

// Writes to the standard output until a write is short.
static void fill_output(void) {
    struct sigaction action = {.sa_handler = do_nothing};
    long count;
    sigaction(SIGUSR1, &action, 0);
    while ((count = write(1, sent, SIZE)) == SIZE) {}
    fprintf(stderr, "%ld", count);
    _exit(0);
}

// Replaces the program from a second thread, which thereby takes the id of the first.
static void *replace_program(void *unused) {
    warm_up();
    execl("/proc/self/exe", "stress", mode + 1, NULL);
    _exit(1);
}

int main(int count, char **arguments) {
    mode = arguments[1];
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    for (int i = 0; i < SIZE; i++) sent[i] = 1 + i % 251;
    warm_up();
    if (is("wait")) wait_often();
    if (is("pipe") || is("socket")) send_often();
    if (is("batches")) send_batches();
    if (is("copies")) copy_in_kernel();
    if (is("devices")) read_devices();
    if (is("short")) stay_short();
    if (is("signals")) signal_often();
    if (is("output")) fill_output();
    if (is("")) return 7;
    // Each leading plus sign stands for one `exec`.
    if (*mode == '+') start(replace_program);
    for (;;) handled++;
}
