/* Holds 60 MiB, reads a larger file through a mapping, and lingers in a child that shares both. */
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

int main(int argc, char **argv) {
    char *held = memset(malloc(60 << 20), 1, 60 << 20);
    int file = open(argv[argc - 1], O_RDONLY), sum = 0;
    off_t size = lseek(file, 0, SEEK_END);
    const char *mapped = mmap(NULL, size, PROT_READ, MAP_SHARED, file, 0);
    for (off_t at = 0; at < size; at += 4096) sum += mapped[at];
    if (vfork() == 0) {
        usleep(500 * 1000);
        _exit(0);
    }
    return sum + held[0] - 1;
}
