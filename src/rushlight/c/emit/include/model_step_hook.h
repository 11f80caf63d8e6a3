/* The self-test points this at its timer while it runs. */
void (*@name@_on_step)(int number);
#ifndef RL_STEP
#define RL_STEP(number) if (@name@_on_step) @name@_on_step(number)
#endif

