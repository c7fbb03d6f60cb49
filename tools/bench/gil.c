/* Preloaded into CPython, adds up the CPU time that its threads spend holding the GIL.
 *
 * CPython signals one condition variable each time a thread has taken the GIL, and another each time one drops it. Both lie
 * in _PyRuntime, in the order `cond, mutex, switch_cond`, and the first signal of all is the main thread's taking it.
 * The sum, in nanoseconds, is kept in the 8-byte file that GIL_METER names. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <link.h>
#include <pthread.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

static int (*real_signal)(pthread_cond_t *);
static char *runtime, *runtime_end, *taken;
static int64_t *total;
static __thread int64_t since;

static int64_t thread_time(void) {
    struct timespec now;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return now.tv_sec * INT64_C(1000000000) + now.tv_nsec;
}

__attribute__((constructor)) static void start(void) {
    Dl_info info;
    ElfW(Sym) *symbol;
    /* On x86-64, plain dlsym may find an older version, which has another layout. */
    real_signal = dlvsym(RTLD_NEXT, "pthread_cond_signal", "GLIBC_2.3.2") ?: dlsym(RTLD_NEXT, "pthread_cond_signal");
    char *found = dlsym(RTLD_DEFAULT, "_PyRuntime"), *path = getenv("GIL_METER");
    if (!found || !path || !dladdr1(found, &info, (void **)&symbol, RTLD_DL_SYMENT)) return;
    int file = open(path, O_RDWR);
    total = mmap(NULL, sizeof *total, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    close(file);
    if (total != MAP_FAILED) runtime = found, runtime_end = found + symbol->st_size;
}

int pthread_cond_signal(pthread_cond_t *condition) {
    char *address = (char *)condition;
    if (!real_signal) start();
    if (address >= runtime && address < runtime_end) {
        if (!taken) taken = address;
        if (address == taken) {
            since = thread_time();
        } else if (address == taken - sizeof(pthread_mutex_t) - sizeof(pthread_cond_t)) {
            int64_t held = thread_time() - since; /* Negative once in a forked child, whose clock starts again. */
            if (held > 0) __atomic_add_fetch(total, held, __ATOMIC_RELAXED);
        }
    }
    return real_signal(condition);
}
