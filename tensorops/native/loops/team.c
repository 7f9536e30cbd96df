// The threads that share a call's jobs. The caller works too, and never waits for one of ours that has yet to wake.
// So a call is hardly slowed when another library's threads, or a refusal to start ours, leave it short of cores.
#define _GNU_SOURCE
#include "loops.h"

#include <fenv.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

// A thread stays awake for this long, which bridges the gap between two calls of one program.
enum { WAKEFUL_NANOSECONDS = 400000, MOST_HELPERS = MOST_CORES - 1 };

typedef struct {
    const Call *call;
    Word jobs, threads;
    fenv_t environment;  // Helpers must round, and flush to zero, as the caller does.
    _Atomic Word next, next_pages, arrivals;
    atomic_bool has_failed;
} Shift;

static struct Team {
    pthread_mutex_t lock;
    pthread_cond_t has_work, has_finished;
    atomic_bool is_taken;  // A second caller works alone.
    atomic_bool is_dismissed;
    int helpers;
    pthread_t threads[MOST_HELPERS];
    Cores cores;  // on which the helpers may run
    Shift *shift;
    atomic_int vacancies, working;
} team;
static pthread_key_t worker_key;

static void free_worker(void *pointer) {
    Worker *worker = pointer;
    for (int n = 0; n < MOST_STEPS; n++)
        for (int own = 0; own < KEPT_SHAPES; own++) free_tables(&worker->cursors[n].shapes[own]);
    free(worker->scratch);
    free(worker);
}

static Worker *own_worker(void) {
    Worker *worker = pthread_getspecific(worker_key);
    if (worker || !(worker = calloc(1, sizeof(Worker)))) return worker;
    if (!pthread_setspecific(worker_key, worker)) return worker;
    free(worker);
    return NULL;
}

// Neighbouring jobs share cache lines and pages, so a thread takes many at first and fewer towards the end.
static void work(Shift *shift) {
    Worker *worker = own_worker();
    if (!worker || !begin_call(worker, shift->call)) return;
    const Program *const program = shift->call->program;
    while (program->mapped_bytes && map_pages(shift->call, shift->next_pages++)) continue;
    const bool takes_singly = program->blocks == GROUPED && !((const GroupedHead *)program)->is_in_order;
    for (Word first = shift->next; first < shift->jobs;) {
        const Word more = takes_singly ? 0 : (shift->jobs - first) / (3 * shift->threads);
        const Word end = shift->threads == 1 ? shift->jobs : first + 1 + more;
        if (!atomic_compare_exchange_weak(&shift->next, &first, end)) continue;
        if (!run_jobs(worker, shift->call, first, end)) shift->has_failed = true;
        first = shift->next;
    }
}

static Word nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * (Word)1000000000 + now.tv_nsec;
}

// Tells whether the count became zero, or else positive, before it was time to sleep.
// Meanwhile any other library's thread may have the core.
static bool spin_until(atomic_int *count, bool is_zero) {
    for (const Word end = nanoseconds() + WAKEFUL_NANOSECONDS; nanoseconds() < end; sched_yield())
        for (int n = 0; n < 16; n++) {
            if ((*count <= 0) == is_zero) return true;
#ifdef __x86_64__
            __builtin_ia32_pause();
#endif
        }
    return false;
}

// A new thread has its maker's cores, and OpenMP may have pinned that one.
static void keep_to(const Cores *cores) {
#ifdef __linux__
    cpu_set_t set;
    CPU_ZERO(&set);
    for (int core = 0; core < MOST_CORES; core++)
        if (cores->bits[core / 8] >> core % 8 & 1) CPU_SET(core, &set);
    sched_setaffinity(0, sizeof set, &set);
#else
    (void)cores;
#endif
}

// A helper counts as working before it takes a vacancy, so the caller cannot leave between the two.
static void *help(void *unused) {
    (void)unused;
    keep_to(&team.cores);
    for (;;) {
        if (!spin_until(&team.vacancies, false)) {
            pthread_mutex_lock(&team.lock);
            while (team.vacancies <= 0) pthread_cond_wait(&team.has_work, &team.lock);
            pthread_mutex_unlock(&team.lock);
        }
        if (team.is_dismissed) return NULL;
        team.working++;
        if (team.vacancies-- > 0 && !team.is_dismissed) {
            fesetenv(&team.shift->environment);
            work(team.shift);
        }
        if (--team.working == 0) {
            pthread_mutex_lock(&team.lock);
            pthread_cond_signal(&team.has_finished);
            pthread_mutex_unlock(&team.lock);
        }
    }
}

// Signals are for Python's threads.
static void hire(int helpers) {
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    while (team.helpers < helpers && !pthread_create(&team.threads[team.helpers], NULL, help, NULL)) team.helpers++;
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

// The caller has taken the team. Late helpers may still count vacancies down, so there is one for each of them.
static void dismiss(void) {
    pthread_mutex_lock(&team.lock);
    team.is_dismissed = true;
    team.vacancies = team.helpers + 1;
    pthread_mutex_unlock(&team.lock);
    pthread_cond_broadcast(&team.has_work);
    while (team.helpers) pthread_join(team.threads[--team.helpers], NULL);
    team.vacancies = 0;
    team.is_dismissed = false;
}

static void work_with_helpers(Shift *shift, int helpers, const Cores *cores) {
    if (memcmp(cores, &team.cores, sizeof *cores)) {
        dismiss();
        team.cores = *cores;
    }
    if (team.helpers < helpers) hire(helpers);
    fegetenv(&shift->environment);
    team.shift = shift;
    pthread_mutex_lock(&team.lock);
    team.vacancies = helpers;
    pthread_mutex_unlock(&team.lock);
    if (2 * helpers > team.helpers) pthread_cond_broadcast(&team.has_work);
    else
        for (int n = 0; n < helpers; n++) pthread_cond_signal(&team.has_work);
    work(shift);
    team.vacancies = 0;
    if (spin_until(&team.working, true)) return;
    pthread_mutex_lock(&team.lock);
    while (team.working) pthread_cond_wait(&team.has_finished, &team.lock);
    pthread_mutex_unlock(&team.lock);
}

// All of OpenMP's threads come, since a smaller team would end the others. They keep their own way of rounding.
static void work_as_guest(void *pointer) {
    Shift *shift = pointer;
    if (shift->arrivals++ >= shift->threads) return;
    fenv_t own;
    fegetenv(&own);
    fesetenv(&shift->environment);
    work(shift);
    fesetenv(&own);
}

bool run_on_team(const Call *call, int threads, const Cores *cores, Parallel *parallel) {
    Shift shift = {.call = call, .jobs = job_count(call->program), .threads = 1};
    const Word wanted = least(least(threads, shift.jobs), MOST_HELPERS + 1);
    if (wanted > 1 && parallel) {
        shift.threads = wanted;
        fegetenv(&shift.environment);
        parallel(work_as_guest, &shift, 0, 0);
    } else if (wanted > 1 && !atomic_exchange(&team.is_taken, true)) {
        shift.threads = wanted;
        work_with_helpers(&shift, (int)wanted - 1, cores);
        team.is_taken = false;
    } else {
        work(&shift);
    }
    return shift.next == shift.jobs && !shift.has_failed;
}

// A program with no threads of its own must fork as one, or Python warns of deadlocks.
static void before_fork(void) {
    if (atomic_exchange(&team.is_taken, true)) return;
    dismiss();
    team.is_taken = false;
}

// A forked child has none of the helpers, and hires its own.
static void start_afresh(void) {
    team = (struct Team){.lock = PTHREAD_MUTEX_INITIALIZER,
                         .has_work = PTHREAD_COND_INITIALIZER,
                         .has_finished = PTHREAD_COND_INITIALIZER};
}

bool set_up_team(void) {
    start_afresh();
    return !pthread_key_create(&worker_key, free_worker) && !pthread_atfork(before_fork, NULL, start_afresh);
}
