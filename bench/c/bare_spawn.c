/* Starts /bin/true the given number of times, one after another: the limit for any queue. */
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

int main(int argc, char **argv) {
    for (int left = argc == 2 ? atoi(argv[1]) : 0; left > 0; left--) {
        if (vfork() == 0) {
            execl("/bin/true", "true", (char *)NULL);
            _exit(127);
        }
        wait(NULL);
    }
    return 0;
}
