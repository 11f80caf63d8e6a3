/* Hands each run to stand_in.py. Without that there is no NPU, and every run fails. */
#include "ethosu_driver.h"

#include <assert.h>

int (*stand_in)(const void *, int, const uint64_t *, const size_t *, int);

static struct ethosu_driver {
    int reserved;
} only;

struct ethosu_driver *ethosu_reserve_driver(void) {
    assert(!only.reserved); /* the real one would wait for ever */
    only.reserved = 1;
    return &only;
}

void ethosu_release_driver(struct ethosu_driver *driver) { driver->reserved = 0; }

int ethosu_invoke_v3(struct ethosu_driver *driver, const void *payload, const int payload_size,
                     uint64_t *const addresses, const size_t *sizes, const int count, void *user) {
    (void)user;
    assert(driver->reserved);
    return stand_in ? stand_in(payload, payload_size, addresses, sizes, count) : -1;
}
