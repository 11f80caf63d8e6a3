/* Runs a kernel as several tasks, through the context's hook.
 *
 * A task's share of a kernel is a stretch of the range from zero to RL_WHOLE. The functions below
 * take one edge of that stretch to a loop that goes `length` far in steps of `step`.
 */
#ifndef RUSHLIGHT_THREADS_H
#define RUSHLIGHT_THREADS_H

#define RL_WHOLE ((int64_t)1 << 20)

/* The nearest start of a trip, for a loop whose trips each go to one task. */
RL_INLINE idx share_nearest(idx edge, idx length, idx step) {
    const int64_t trips = (length + step - 1) / step;
    return (idx)((edge * trips + RL_WHOLE / 2) / RL_WHOLE) * step;
}

/* These two bound all the trips that a share touches. */
RL_INLINE idx share_below(idx edge, idx length, idx step) {
    return (idx)((int64_t)edge * length / RL_WHOLE) / step * step;
}

RL_INLINE idx share_above(idx edge, idx length, idx step) {
    (void)step;
    return (idx)(((int64_t)edge * length + RL_WHOLE - 1) / RL_WHOLE);
}

/* Where the edge lies within the trip that starts at `offset`. The last trip may be shorter. */
RL_INLINE idx share_within(idx edge, idx length, idx offset, idx step) {
    const int64_t beyond = (int64_t)edge * length - offset * RL_WHOLE;
    const int64_t within = beyond / idx_minimum(step, length - offset);
    return (idx)i64_minimum(i64_maximum(within, 0), RL_WHOLE);
}

typedef struct {
    void (*kernel)(const void *const *pointers, idx first, idx stop);
    const void *const *pointers;
    int tasks;
} rl_job;

typedef void (*rl_hook)(void *pool, int count, void (*task)(void *job, int number), void *job);

static void rl_task(void *given, int number) {
    const rl_job *const job = (const rl_job *)given;
    const int64_t start = RL_WHOLE * number;
    job->kernel(job->pointers, (idx)(start / job->tasks), (idx)((start + RL_WHOLE) / job->tasks));
}

static void rl_run_job(rl_hook hook, void *pool, rl_job job) {
    if (hook)
        hook(pool, job.tasks, rl_task, &job);
    else
        job.kernel(job.pointers, 0, (idx)RL_WHOLE);
}

#define IN_PARALLEL(tasks, kernel, ...)                                                \
    rl_run_job(context ? context->parallel_for : NULL, context ? context->pool : NULL, \
               (rl_job){kernel, (const void *const[]){__VA_ARGS__}, tasks})

#endif
