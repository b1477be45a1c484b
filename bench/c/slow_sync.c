/* Preloaded into a daemon, this gives every sync the 5 ms that an ordinary disk takes. */
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

static const struct timespec DISK_TIME = {.tv_nsec = 5 * 1000 * 1000};

int fsync(int descriptor) {
    nanosleep(&DISK_TIME, NULL);
    return syscall(SYS_fsync, descriptor);
}

int fdatasync(int descriptor) {
    nanosleep(&DISK_TIME, NULL);
    return syscall(SYS_fdatasync, descriptor);
}
