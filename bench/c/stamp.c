/* Writes the monotonic time of its start, in nanoseconds, to the FIFO that it is given. */
#include <fcntl.h>
#include <stdint.h>
#include <time.h>
#include <unistd.h>

int main(int argc, char **argv) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    int64_t nanos = now.tv_sec * INT64_C(1000000000) + now.tv_nsec;
    return argc != 2 || write(open(argv[1], O_WRONLY), &nanos, sizeof nanos) != sizeof nanos;
}
