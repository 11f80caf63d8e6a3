/* Reaches external weights, by pointer or through the caller's reader.
 *
 * The model's source defines CONTEXT, STATUS(name), BLOB_BYTES, WINDOW_BYTES and `blob_header`.
 */
#ifndef RUSHLIGHT_WEIGHTS_H
#define RUSHLIGHT_WEIGHTS_H

#define BLOB_ALIGNMENT 16

/* Once this passes, every extent that the model reads lies inside the caller's blob. */
static int check_weights(const CONTEXT *context) {
    unsigned char header[sizeof blob_header];
    if (!context) return STATUS(ERROR_WEIGHTS_MISSING);
    const uint64_t size = context->weights_size;
    if (context->weights) {
        const uintptr_t start = (uintptr_t)context->weights;
        if (size && size - 1 > UINTPTR_MAX - start) return STATUS(ERROR_WEIGHTS_OVERFLOW);
        if (start % BLOB_ALIGNMENT) return STATUS(ERROR_WEIGHTS_MISALIGNED);
    } else {
        const uint64_t start = context->weights_address;
        if (!context->read || !context->window || context->window_size < WINDOW_BYTES)
            return STATUS(ERROR_WEIGHTS_MISSING);
        if (size && size - 1 > UINT64_MAX - start) return STATUS(ERROR_WEIGHTS_OVERFLOW);
        if (start % BLOB_ALIGNMENT || (uintptr_t)context->window % BLOB_ALIGNMENT)
            return STATUS(ERROR_WEIGHTS_MISALIGNED);
    }
    if (size < sizeof header) return STATUS(ERROR_WEIGHTS_TRUNCATED);
    if (context->weights)
        copy_bytes(header, context->weights, sizeof header);
    else if (context->read(context->user, context->weights_address, header, sizeof header))
        return STATUS(ERROR_WEIGHTS_READ);
    for (size_t i = 0; i < sizeof header; i++)
        if (header[i] != blob_header[i]) return STATUS(ERROR_WEIGHTS_MISMATCH);
    return size < BLOB_BYTES ? STATUS(ERROR_WEIGHTS_TRUNCATED) : STATUS(OK);
}

/* Points at one weight. A reader first brings it to `slot` in the window. Zero is success. */
static int fetch(const CONTEXT *context, const void **weight, uint64_t offset, size_t size,
                 size_t slot) {
    if (context->weights) {
        *weight = (const unsigned char *)context->weights + (size_t)offset;
        return 0;
    }
    void *const to = (unsigned char *)context->window + slot;
    *weight = to;
    return context->read(context->user, context->weights_address + offset, to, size);
}

#endif
