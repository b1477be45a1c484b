/* A disk that misbehaves, for LD_PRELOAD. Files in the folder $DISK_CONTROLS steer it:
 *   full     writes to the store fail with ENOSPC
 *   stall    the next syncs wait until the file is removed, and say so by making `stalled`
 *   synced/  each sync copies the store's file there, which is all that a power loss would leave
 */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

static const char *control(char *path, const char *name) {
    snprintf(path, 4096, "%s/%s", getenv("DISK_CONTROLS"), name);
    return path;
}

static int is_set(const char *name) {
    char path[4096];
    return access(control(path, name), F_OK) == 0;
}

/* The file's name if it is part of the store. */
static const char *store_file(int descriptor, char *target) {
    char link[64];
    snprintf(link, sizeof link, "/proc/self/fd/%d", descriptor);
    ssize_t length = readlink(link, target, 4095);
    target[length < 0 ? 0 : length] = 0;
    return strstr(target, "qyard.db");
}

ssize_t pwrite64(int descriptor, const void *bytes, size_t count, off64_t offset) {
    char target[4096];
    if (is_set("full") && store_file(descriptor, target)) {
        errno = ENOSPC;
        return -1;
    }
    return syscall(SYS_pwrite64, descriptor, bytes, count, offset);
}

ssize_t pwrite(int descriptor, const void *bytes, size_t count, off_t offset) {
    return pwrite64(descriptor, bytes, count, offset);
}

int fsync(int descriptor) {
    char target[4096], partial[4096], whole[4096], name[128], block[65536];
    const char *file = store_file(descriptor, target);
    if (file && is_set("stall")) {
        close(creat(control(whole, "stalled"), 0600));
        while (is_set("stall")) usleep(1000);
    }
    if (file && is_set("synced")) {
        int copy = creat(control(partial, "partial"), 0600);
        ssize_t count;
        for (off_t at = 0; (count = pread(descriptor, block, sizeof block, at)) > 0; at += count)
            if (write(copy, block, count) != count) abort();
        close(copy);
        snprintf(name, sizeof name, "synced/%s", file);
        rename(partial, control(whole, name));
    }
    return 0;
}

int fdatasync(int descriptor) { return fsync(descriptor); }
