/* Makes calls inside an emulator. It reads the file `request` and writes the file `response`.
 *
 * A request is a `header`, the size of each argument, the weights, the state, and then the inputs
 * of each call. The response has an `outcome` and the arguments for each call up to the first that
 * fails, then the state and the profile.
 */
#include "rushlight_entry.h"
#include "rushlight_platform.h"

typedef struct {
    int32_t method; /* negative for a reset */
    uint32_t calls, inputs, arguments, weight_bytes, steps;
} header;

typedef struct {
    int32_t status, site;
    uint64_t ticks;
} outcome;

#ifdef RL_PROFILE
static uint64_t *step_costs; /* ticks and runs. Slot 0 takes what is outside any step. */
static int step_running;
static instant step_start;

HARNESS __attribute__((noinline)) void rl_step(int number) {
    step_costs[2 * step_running] += ticks_between(step_start, now());
    step_costs[2 * step_running + 1] += 1;
    step_running = number + 1;
    step_start = now();
}
#else
#define rl_step(number)
#endif

HARNESS __attribute__((noinline)) static outcome call(int method, void *const *frame) {
    const instant start = now();
    const int status = method < 0 ? rl_reset_frame(frame) : rl_call_frame(method, frame);
    const instant stop = now();
    rl_step(-1);
    const outcome result = {status, *(const int32_t *)frame[2], ticks_between(start, stop)};
    return result;
}

HARNESS static void *received(size_t size) {
    void *const data = reserve(size);
    receive(data, size);
    return data;
}

HARNESS int main(void) {
    open_files();
    const header *request = received(sizeof *request);
    const uint32_t *sizes = received(request->arguments * sizeof *sizes);
    rl_context *context = reserve(sizeof *context);
    context->weights = received(request->weight_bytes);
    context->weights_size = request->weight_bytes;

    void **frame = reserve((3 + request->arguments) * sizeof *frame), **arguments = frame + 3;
    frame[0] = context;
    frame[1] = received(sizeof(rl_state));
    frame[2] = reserve(sizeof(rl_scratch));
    for (uint32_t i = 0; i < request->arguments; i++) arguments[i] = reserve(sizes[i]);

    const size_t profile_bytes = 2 * (request->steps + 2) * sizeof(uint64_t);
    uint64_t *profile = reserve(profile_bytes);
#ifdef RL_PROFILE
    step_costs = profile;
    rl_step((int)request->steps); /* the last slot times an empty step */
    rl_step(-1);
#endif

    for (uint32_t number = 0; number < request->calls; number++) {
        for (uint32_t i = 0; i < request->inputs; i++) receive(arguments[i], sizes[i]);
        const outcome result = call(request->method, frame);
        send(&result, sizeof result);
        for (uint32_t i = 0; i < request->arguments; i++) send(arguments[i], sizes[i]);
        if (result.status) break;
    }
    send(frame[1], sizeof(rl_state));
    send(profile, profile_bytes);
    return 0;
}
