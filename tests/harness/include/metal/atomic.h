// Atomics: relaxed only, with a weak compare-exchange only, and on floats in device memory only.

namespace metal {
enum memory_order { memory_order_relaxed };

template <class T> struct atomic {
    T ff_value;
    atomic() = default;
    atomic(const atomic&) = delete;
    atomic& operator=(const atomic&) = delete;
};
typedef atomic<int> atomic_int;
typedef atomic<uint> atomic_uint;
typedef atomic<float> atomic_float;

#define FF_ATOMIC(space, T, name, result)                                                       \
    inline T atomic_##name##_explicit(volatile space atomic<T>* object, T value, memory_order) { \
        const T old = object->ff_value;                                                         \
        object->ff_value = result;                                                              \
        return old;                                                                             \
    }
#define FF_ATOMIC_NUMBER(space, T)                                                              \
    FF_ATOMIC(space, T, exchange, value)                                                        \
    FF_ATOMIC(space, T, fetch_add, ff_host::add(old, value))                                    \
    FF_ATOMIC(space, T, fetch_sub, ff_host::sub(old, value))                                    \
    inline T atomic_load_explicit(const volatile space atomic<T>* object, memory_order) {       \
        return object->ff_value;                                                                \
    }                                                                                           \
    inline void atomic_store_explicit(volatile space atomic<T>* object, T value, memory_order) { \
        object->ff_value = value;                                                               \
    }                                                                                           \
    inline bool atomic_compare_exchange_weak_explicit(                                          \
        volatile space atomic<T>* object, thread T* expected, T value, memory_order, memory_order) { \
        const bool spurious = ff_host::ff_host_yield();                                         \
        const T old = object->ff_value;                                                         \
        const bool exchanged = !spurious && as_type<uint>(old) == as_type<uint>(*expected);     \
        if (exchanged) object->ff_value = value;                                                \
        *expected = old;                                                                        \
        return exchanged;                                                                       \
    }
#define FF_ATOMIC_INTEGER(space, T)                                                             \
    FF_ATOMIC_NUMBER(space, T) FF_ATOMIC(space, T, fetch_and, old & value)                      \
    FF_ATOMIC(space, T, fetch_or, old | value) FF_ATOMIC(space, T, fetch_xor, old ^ value)      \
    FF_ATOMIC(space, T, fetch_min, min(old, value)) FF_ATOMIC(space, T, fetch_max, max(old, value))
FF_ATOMIC_INTEGER(device, int) FF_ATOMIC_INTEGER(device, uint) FF_ATOMIC_NUMBER(device, float)
FF_ATOMIC_INTEGER(threadgroup, int) FF_ATOMIC_INTEGER(threadgroup, uint)
}  // namespace metal
