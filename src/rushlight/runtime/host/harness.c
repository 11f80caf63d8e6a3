/* What Python calls in a model's shared library.
 *
 * Saved folders hold such libraries. Raise HARNESS_VERSION in library.py if an old one would not do.
 */
#define _POSIX_C_SOURCE 200809L
#include <time.h>

#include "rushlight_entry.h"

#ifdef _WIN32
#include <windows.h>
#define EXPORTED __declspec(dllexport)

static double microseconds(void) {
    LARGE_INTEGER now, frequency;
    QueryPerformanceCounter(&now), QueryPerformanceFrequency(&frequency);
    return (double)now.QuadPart * 1e6 / (double)frequency.QuadPart;
}
#else
#define EXPORTED __attribute__((visibility("default")))

static double microseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec * 1e6 + (double)now.tv_nsec * 1e-3;
}
#endif

/* ---- Signals, as signals.py describes ---- */

static struct python_api {
    unsigned long (*thread)(void);
    int (*take_lock)(void);
    void (*release_lock)(int);
    int (*run_handlers)(void);
    void (*fetch_error)(void **, void **, void **);
    void (*restore_error)(void *, void *, void *);
} python;
static unsigned long main_thread;
static void *handler_error[3];

EXPORTED void rl_connect_signals(const struct python_api *api, unsigned long thread) {
    python = *api, main_thread = thread;
}

/* Runs the handlers of any pending signals, ten times a second at most. True if one raised. */
int rl_interrupted(void) {
    static double next_check;
    if (python.thread() != main_thread || microseconds() < next_check) return 0;
    const int lock = python.take_lock(), raised = python.run_handlers() < 0;
    if (raised) python.fetch_error(&handler_error[0], &handler_error[1], &handler_error[2]);
    python.release_lock(lock);
    next_check = microseconds() + 1e5;
    return raised;
}

EXPORTED void rl_raise_handler_error(void) {
    python.restore_error(handler_error[0], handler_error[1], handler_error[2]);
}

/* ---- Profiles ---- */

#ifdef RL_PROFILE
static double *step_times, step_start;
static int step_running;

/* Charges the time since the last step began to that step. Slot 0 takes what is outside any. */
void rl_step(int number) {
    const double now = microseconds();
    step_times[2 * step_running] += now - step_start;
    step_times[2 * step_running + 1] += 1;
    step_running = number + 1, step_start = now;
}

EXPORTED void rl_profile_into(double *times) {
    step_times = times, step_running = 0, step_start = microseconds();
}

EXPORTED double rl_clock_cost(void) {
    const double start = microseconds();
    for (int i = 0; i < 999; i++) microseconds();
    return (microseconds() - start) / 1000;
}
#else
#define rl_step(number)
#endif

/* ---- Calls ---- */

EXPORTED void rl_describe_weights(rl_context *context, const void *weights, uint64_t size) {
    context->weights = weights;
    context->weights_size = size;
}

/* A signal can end a Python callback before its first line, and its result is then undefined. So
 * it reports success by setting a flag. */
typedef void (*python_hook)(int *succeeded, int, const void *const *, void *const *);

static int run_partition(void *hook, int number, const void *const *inputs, void *const *outputs) {
    int succeeded = 0;
    ((python_hook)hook)(&succeeded, number, inputs, outputs);
    return !succeeded;
}

EXPORTED void rl_describe_delegate(rl_context *context, void *hook) {
    context->delegate = run_partition, context->user = hook;
}

#ifdef rl_start_threads
EXPORTED int rl_open_pool(rl_context *context, int threads) { return rl_start_threads(context, threads); }
EXPORTED void rl_close_pool(rl_context *context) { rl_stop_threads(context); }
#endif

EXPORTED int rl_reset(void *const *frame) { return rl_reset_frame(frame); }

/* Everything is in one array, since ctypes charges for each argument: the method's number, the size
 * of a Python object's head, the length of the frame, and the frame. Its tensors arrive as NumPy
 * objects. In NumPy's ABI the pointer to the data follows the head, and Python is slow to read it. */
EXPORTED int rl_call(void **words) {
    const uintptr_t head = (uintptr_t)words[1], length = (uintptr_t)words[2];
    void **const frame = words + 3;
    for (uintptr_t slot = 3; slot < length; slot++) frame[slot] = *(void **)((char *)frame[slot] + head);
    return rl_call_frame((int)(uintptr_t)words[0], frame);
}

EXPORTED int rl_run(int method, void *const *frames, size_t count, size_t slots, double *elapsed) {
    const double start = microseconds();
    for (size_t call = 0; call < count; call++) {
        void *const scratch = frames[2];
        const int status = rl_call_frame(method, frames + call * slots);
        if (status) return status;
        rl_step(-1);
        RL_TRIP(0);
    }
    *elapsed = microseconds() - start;
    return 0;
}
