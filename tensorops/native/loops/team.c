// The threads that share a call's jobs. The caller works too, and never waits for a helper that has yet to wake.
// So a call is hardly slowed when another library's threads, or a refusal to start ours, leave it short of cores.
#define _DEFAULT_SOURCE
#include "loops.h"

#include <fenv.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <time.h>

// A thread stays awake for this long, which bridges the gap between two calls of one program.
enum { WAKEFUL_NANOSECONDS = 400000 };

typedef struct {
    const Call *call;
    Word jobs, threads;
    fenv_t environment;  // Helpers must round, and flush to zero, as the caller does.
    _Atomic Word next;
    atomic_bool has_failed;
} Shift;

static struct Team {
    pthread_mutex_t lock;
    pthread_cond_t has_work, has_finished;
    atomic_bool is_taken;  // A second caller works alone.
    int helpers;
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
    for (Word first = shift->next; first < shift->jobs;) {
        const Word end = shift->threads == 1 ? shift->jobs : first + 1 + (shift->jobs - first) / (3 * shift->threads);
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

// A helper counts as working before it takes a vacancy, so the caller cannot leave between the two.
static void *help(void *unused) {
    (void)unused;
    for (;;) {
        if (!spin_until(&team.vacancies, false)) {
            pthread_mutex_lock(&team.lock);
            while (team.vacancies <= 0) pthread_cond_wait(&team.has_work, &team.lock);
            pthread_mutex_unlock(&team.lock);
        }
        team.working++;
        if (team.vacancies-- > 0) {
            fesetenv(&team.shift->environment);
            work(team.shift);
        }
        if (--team.working == 0) {
            pthread_mutex_lock(&team.lock);
            pthread_cond_signal(&team.has_finished);
            pthread_mutex_unlock(&team.lock);
        }
    }
    return NULL;
}

// Signals are for Python's threads.
static void hire(int helpers) {
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    for (pthread_t thread; team.helpers < helpers && !pthread_create(&thread, NULL, help, NULL); team.helpers++)
        pthread_detach(thread);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

static void work_with_helpers(Shift *shift, int helpers) {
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

bool run_on_team(const Call *call, int threads) {
    Shift shift = {.call = call, .jobs = job_count(call->program), .threads = 1};
    if (least(threads, shift.jobs) > 1 && !atomic_exchange(&team.is_taken, true)) {
        shift.threads = least(threads, shift.jobs);
        work_with_helpers(&shift, (int)shift.threads - 1);
        team.is_taken = false;
    } else {
        work(&shift);
    }
    return shift.next == shift.jobs && !shift.has_failed;
}

// A forked child has none of the helpers, and hires its own.
static void start_afresh(void) {
    team = (struct Team){.lock = PTHREAD_MUTEX_INITIALIZER,
                         .has_work = PTHREAD_COND_INITIALIZER,
                         .has_finished = PTHREAD_COND_INITIALIZER};
}

bool set_up_team(void) {
    start_afresh();
    return !pthread_key_create(&worker_key, free_worker) && !pthread_atfork(NULL, NULL, start_afresh);
}
