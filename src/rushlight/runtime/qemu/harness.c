/* Makes calls inside an emulator. It reads the file `request` and writes the file `response`.
 *
 * A request is a `header`, the sizes of arguments and ports, the weights, the state, and then the inputs
 * of each call. The response has an `outcome` and the arguments for each call up to the first that
 * fails, then the state and the profile.
 *
 * No emulator has an NPU, so Python runs the TOSA partitions. A request for such a model holds one
 * call, and ends with the outputs of the partitions that have run so far. At the next partition the
 * harness responds with that one's inputs, and stops.
 */
#include "rushlight_entry.h"
#include "rushlight_platform.h"

typedef struct {
    int32_t method; /* negative for a reset */
    uint32_t calls, inputs, arguments, weight_bytes, steps, answers, port_words;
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

typedef struct {
    uint32_t answers;
    const uint32_t *ports; /* for each partition, two counts and then the sizes of its ports */
} partitions;

HARNESS static int delegate(void *user, int number, const void *const *inputs, void *const *outputs) {
    partitions *const known = user;
    const uint32_t *ports = known->ports;
    for (int skipped = 0; skipped < number; skipped++) ports += 2 + ports[0] + ports[1];
    if (!known->answers--) {
        outcome question;
        question.status = -1, question.site = number, question.ticks = 0;
        send(&question, sizeof question);
        for (uint32_t i = 0; i < ports[0]; i++) send(inputs[i], ports[2 + i]);
        finish(0);
    }
    for (uint32_t i = 0; i < ports[1]; i++) receive(outputs[i], ports[2 + ports[0] + i]);
    return 0;
}

HARNESS int main(void) {
    open_files();
    const header *request = received(sizeof *request);
    const uint32_t *sizes = received(request->arguments * sizeof *sizes);
    rl_context *context = reserve(sizeof *context);
    partitions *known = reserve(sizeof *known);
    known->answers = request->answers;
    known->ports = received(request->port_words * sizeof *known->ports);
    context->delegate = delegate, context->user = known;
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
