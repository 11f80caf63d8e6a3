/* RL_ASSEMBLY declares a function whose whole body is assembly. */
#ifndef RUSHLIGHT_ASSEMBLY_H
#define RUSHLIGHT_ASSEMBLY_H

/* A naked function has no frame, so canaries, tracing and coverage must add no code to it. */
#if __has_attribute(no_stack_protector)
#define RL_NO_CANARY no_stack_protector
#else
#define RL_NO_CANARY optimize("no-stack-protector")
#endif
#define RL_ASSEMBLY                                                                  \
    static __attribute__((naked, noinline, unused, RL_NO_CANARY, no_instrument_function, \
                          no_profile_instrument_function)) RL_SECTION

#endif
