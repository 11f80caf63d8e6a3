/* A stable sort of indices with no memory of its own: heapsort, with ties going to the first. */
#ifndef RUSHLIGHT_SORT_H
#define RUSHLIGHT_SORT_H

#define RL_ORDER_FLOATS(a, b) ((a) != (a) ? (b) == (b) : (b) != (b) ? -1 : RL_ORDER(a, b))
#define RL_ORDER(a, b) (((a) > (b)) - ((a) < (b)))

/* `direction` is 1 to ascend and -1 to descend. Elements and indices both lie `stride` apart. */
#define RL_SORT(T, ORDER)                                                                       \
    static inline int T##_follows(const T *x, idx stride, int direction, i32 a, i32 b) {        \
        const int order = direction * ORDER(x[a * stride], x[b * stride]);                      \
        return order ? order > 0 : a > b;                                                       \
    }                                                                                           \
    static inline void T##_sort(i32 *heap, const T *x, idx length, idx stride, int direction) { \
        for (idx i = 0; i < length; i++) heap[i * stride] = (i32)i;                             \
        for (idx start = length / 2, end = length; end > 1;) {                                  \
            i32 sinking = heap[(start ? --start : --end) * stride];                             \
            idx hole = start, child;                                                            \
            if (end < length) heap[end * stride] = heap[0];                                     \
            for (; (child = 2 * hole + 1) < end; hole = child) {                                \
                const i32 *left = heap + child * stride;                                        \
                child += child + 1 < end && T##_follows(x, stride, direction, left[stride], *left); \
                if (!T##_follows(x, stride, direction, heap[child * stride], sinking)) break;   \
                heap[hole * stride] = heap[child * stride];                                     \
            }                                                                                   \
            heap[hole * stride] = sinking;                                                      \
        }                                                                                       \
    }

RL_SORT(b8, RL_ORDER)
RL_SORT(u8, RL_ORDER)
RL_SORT(i8, RL_ORDER)
RL_SORT(i16, RL_ORDER)
RL_SORT(i32, RL_ORDER)
RL_SORT(i64, RL_ORDER)
RL_SORT(f32, RL_ORDER_FLOATS)

#endif
