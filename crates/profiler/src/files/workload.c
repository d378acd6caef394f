// The processes that the tests of this module watch. The first argument chooses what to do. Each
// runs in a scratch folder until it is killed, and keeps a count of its operations in `count`.
#define _GNU_SOURCE
#include <fcntl.h>
#include <netinet/in.h>
#include <poll.h>
#include <semaphore.h>
#include <stdio.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define MODE(name) if (!strcmp(argv[1], name))
#define FOREVER for (;; ++*count)

static char buffer[1 << 16];

static int filled(const char *name, int bytes) {
    int fd = open(name, O_WRONLY | O_CREAT, 0600);
    ftruncate(fd, bytes);
    close(fd);
    return open(name, O_RDONLY);
}

static void spin(long nanoseconds) {
    struct timespec start, now;
    clock_gettime(CLOCK_MONOTONIC, &start);
    do clock_gettime(CLOCK_MONOTONIC, &now);
    while ((now.tv_sec - start.tv_sec) * 1000000000 + now.tv_nsec - start.tv_nsec < nanoseconds);
}

static int udp(void) {
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    int fd = socket(AF_INET, SOCK_DGRAM, 0);
    bind(fd, (struct sockaddr *)&address, sizeof address);
    return fd;
}

int main(int argc, char **argv) {
    int fd = open("count", O_RDWR), ends[2];
    volatile long *count = mmap(0, 8, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    close(fd);
    char name[32];

    MODE("sleep") sleep(600);
    MODE("select-nothing") select(0, 0, 0, 0, 0);
    MODE("pipe") pipe(ends), read(ends[0], buffer, 1);
    MODE("unix") socketpair(AF_UNIX, SOCK_STREAM, 0, ends), recv(ends[0], buffer, 1, 0);
    MODE("udp") recv(udp(), buffer, 1, 0);
    MODE("fifo-open") mkfifo("fifo", 0600), open("fifo", O_RDONLY);
    MODE("fifo-read") mkfifo("fifo", 0600), read(open("fifo", O_RDWR), buffer, 1);
    MODE("lock") flock(filled("lock", 0), LOCK_EX), flock(filled("lock", 0), LOCK_EX);
    MODE("semaphore") {
        sem_t semaphore;
        sem_init(&semaphore, 0, 0);
        sem_timedwait(&semaphore, &(struct timespec){time(0) + 600});
    }
    MODE("poll") {
        pipe(ends);
        poll((struct pollfd[]){{ends[0], POLLIN}, {udp(), POLLIN}}, 2, 600000);
    }
    MODE("select") {
        fd_set set = {0};
        pipe(ends);
        FD_SET(ends[0], &set);
        select(ends[0] + 1, &set, 0, 0, 0);
    }
    MODE("epoll") {
        struct epoll_event event = {EPOLLIN};
        fd = epoll_create1(0);
        epoll_ctl(fd, EPOLL_CTL_ADD, udp(), &event);
        epoll_wait(fd, &event, 1, -1);
    }

    MODE("small-writes") {
        fd = open("data", O_WRONLY | O_CREAT | O_DSYNC, 0600);
        FOREVER write(fd, buffer, 512), usleep(100);
    }
    MODE("pread") {
        fd = filled("data", 1 << 20);
        FOREVER pread(fd, buffer, 4096, *count % 256 * 4096), usleep(100);
    }
    MODE("pipe-beside-files") {
        filled("held", 1 << 20);
        fd = open("data", O_WRONLY | O_CREAT, 0600);
        pipe(ends);
        FOREVER {
            write(ends[1], buffer, 4096), read(ends[0], buffer, 4096);
            write(fd, buffer, 128), usleep(100);
        }
    }
    MODE("log-and-pipe") {
        pipe(ends);
        FOREVER write(ends[1], buffer, 4096), read(ends[0], buffer, 4096), write(1, buffer, 100), usleep(100);
    }
    MODE("children") {
        filled("held", 1 << 20);
        FOREVER {
            if (!fork()) read(open("/dev/zero", O_RDONLY), buffer, sizeof buffer), _exit(0);
            wait(0), usleep(1000);
        }
    }
    MODE("many-files") {
        mkdir("set", 0700);
        for (int i = 0; i < 200; i++) sprintf(name, "set/%d", i), close(filled(name, 1000));
        FOREVER {
            sprintf(name, "set/%ld", *count % 200);
            fd = open(name, O_RDONLY);
            while (read(fd, buffer, 4096) > 0) spin(15000);
            close(fd), spin(30000);
        }
    }
    MODE("opens-only") {
        usleep(500000);
        FOREVER fd = open("lock", O_RDONLY | O_CREAT, 0600), usleep(100), close(fd), usleep(50);
    }
    MODE("many-descriptors") {
        for (int i = 0; i < 500; i++) dup(0);
        fd = open("data", O_WRONLY | O_CREAT, 0600);
        FOREVER write(fd, buffer, 512), usleep(100);
    }
    return 1;
}
