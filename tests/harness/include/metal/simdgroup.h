// Barriers, SIMD-group functions and SIMD-group matrices.

namespace ff_host {
// A shuffle whose operand `by` has to be the same in all lanes.
template <class T> T shift(Site site, T value, ushort by, unsigned source) {
    ff_host_meet(site, 0, &by, sizeof by);
    ff_host_require_uniform(sizeof by);
    return shuffle(site, 0, value, source);
}

// Matrices need all of 32 lanes, so at any other width this is never satisfied.
inline Lanes matrix_lanes() { return width() == 32 ? all_lanes() : all_lanes() << 1 | 1ul << 63; }

// Where element `k` of this lane's two lies. Metal leaves the mapping unspecified.
inline unsigned cell(int k) { return lane() * 2 + k; }
inline ulong place(int k, ulong stride, ulong2 origin, bool transpose) {
    const unsigned row = cell(k) / 8, column = cell(k) % 8;
    return (origin.y + (transpose ? column : row)) * stride + origin.x + (transpose ? row : column);
}
inline void agree(Site site, ulong address, ulong stride, ulong2 origin, bool transpose) {
    const ulong arguments[] = {address, stride, origin.x, origin.y, transpose};
    ff_host_meet(site, matrix_lanes(), arguments, sizeof arguments);
    ff_host_require_uniform(sizeof arguments);
}
}  // namespace ff_host

namespace metal {
enum class mem_flags { mem_none = 0, mem_device = 1, mem_threadgroup = 2, mem_texture = 4 };
constexpr mem_flags operator|(mem_flags a, mem_flags b) { return mem_flags(int(a) | int(b)); }
inline void threadgroup_barrier(mem_flags, FF_SITE) { ff_host::ff_host_barrier(site); }
inline void simdgroup_barrier(mem_flags, FF_SITE) {
    using namespace ff_host;
    const uint lanes = min(ff_host_query(group_size) - ff_host_query(thread_index) + lane(), width());
    ballot(site, all_lanes() >> (width() - lanes), true);
}

// For the reason given at `ff_matrix`, a vote can only be cast to `simd_vote::vote_t`, not held in a variable.
struct simd_vote { typedef ulong vote_t; };
enum class ff_vote : ulong {};
inline ff_vote simd_ballot(bool vote, FF_SITE) { return ff_vote(ff_host::ballot(site, 0, vote)); }
inline ff_vote simd_active_threads_mask(FF_SITE) { return simd_ballot(true, site); }
inline bool simd_any(bool vote, FF_SITE) { return ff_host::ballot(site, 0, vote) != 0; }
inline bool simd_all(bool vote, FF_SITE) { return !simd_any(!vote, site); }
inline bool simd_is_first(FF_SITE) { return ctz(ff_host::ballot(site, 0, true)) == ff_host::lane(); }

// Folds the values of the active lanes below `stop`.
#define FF_FOLD(T, name, stop, none, value)                                                        \
    inline T simd_##name(T data, FF_SITE) {                                                        \
        const ulong active = ff_host::ff_host_meet(site, 0, &data, sizeof data);                   \
        T a = none;                                                                                \
        for (uint k = ctz(active); k < ff_host::stop; k++) {                                       \
            if (!(active >> k & 1)) continue;                                                      \
            const T b = ff_host::shown<T>(k);                                                      \
            a = k == ctz(active) ? b : T(value);                                                   \
        }                                                                                          \
        return a;                                                                                  \
    }
#define FF_SHIFT(T, name, source)                                                                  \
    inline T simd_##name(T data, ushort by, FF_SITE) {                                             \
        const uint own = ff_host::lane(), width = ff_host::width();                                \
        return ff_host::shift(site, data, by, source);                                             \
    }
#define FF_SIMD(T)                                                                                 \
    inline T simd_shuffle(T data, ushort lane, FF_SITE) { return ff_host::shuffle(site, 0, data, lane); } \
    FF_SHIFT(T, broadcast, by) FF_SHIFT(T, shuffle_xor, own ^ by)                                  \
    FF_SHIFT(T, shuffle_up, own < by ? own : own - by)                                             \
    FF_SHIFT(T, shuffle_down, own + by < width ? own + by : own)                                   \
    FF_SHIFT(T, shuffle_rotate_up, (own - by) % width) FF_SHIFT(T, shuffle_rotate_down, (own + by) % width) \
    FF_FOLD(T, broadcast_first, width(), 0, a)                                                     \
    FF_FOLD(T, min, width(), 0, min(a, b)) FF_FOLD(T, max, width(), 0, max(a, b))                  \
    FF_FOLD(T, sum, width(), 0, ff_host::add(a, b)) FF_FOLD(T, product, width(), 1, ff_host::mul(a, b)) \
    FF_FOLD(T, prefix_exclusive_sum, lane(), 0, ff_host::add(a, b))                                \
    FF_FOLD(T, prefix_inclusive_sum, lane() + 1, 0, ff_host::add(a, b))                            \
    FF_FOLD(T, prefix_exclusive_product, lane(), 1, ff_host::mul(a, b))                            \
    FF_FOLD(T, prefix_inclusive_product, lane() + 1, 1, ff_host::mul(a, b))
#define FF_SIMD_BITS(T) \
    FF_SIMD(T) FF_FOLD(T, and, width(), 0, a & b) FF_FOLD(T, or, width(), 0, a | b) FF_FOLD(T, xor, width(), 0, a ^ b)
// There are none for bool, long or ulong.
FF_SIMD(float) FF_SIMD(half) FF_SIMD(float2) FF_SIMD(float4) FF_SIMD(half2) FF_SIMD(half4)
FF_SIMD_BITS(char) FF_SIMD_BITS(uchar) FF_SIMD_BITS(short) FF_SIMD_BITS(ushort)
FF_SIMD_BITS(int) FF_SIMD_BITS(uint) FF_SIMD_BITS(uint2) FF_SIMD_BITS(uint4)
void simd_shuffle(bool, ushort) = delete;

// Clang 14 can't copy a struct when there is no generic address space, so a matrix is an opaque number that
// holds this lane's two elements. It therefore lacks the constructor of a diagonal matrix, and `*`.
template <class T, int Columns, int Rows> struct ff_matrix;
template <> struct ff_matrix<float, 8, 8> { enum class type : ulong {}; };
template <> struct ff_matrix<half, 8, 8> { enum class type : uint {}; };
template <class T, int Columns, int Rows = Columns>
using simdgroup_matrix = typename ff_matrix<T, Columns, Rows>::type;
typedef simdgroup_matrix<float, 8, 8> simdgroup_float8x8;
typedef simdgroup_matrix<half, 8, 8> simdgroup_half8x8;

template <class T, int Columns, int Rows = Columns>
simdgroup_matrix<T, Columns, Rows> make_filled_simdgroup_matrix(T value) {
    const ff_vector<T, 2> cells = value;
    return __builtin_bit_cast(simdgroup_matrix<T, Columns, Rows>, cells);
}

#define FF_MATRIX_MEMORY(T, space)                                                                           \
    inline void simdgroup_load(thread simdgroup_##T##8x8& matrix, const space T* source, ulong stride = 8,   \
                               ulong2 origin = 0, bool transpose = false, FF_SITE) {                         \
        ff_host::agree(site, ulong(source), stride, origin, transpose);                                      \
        T##2 cells;                                                                                          \
        for (int k = 0; k < 2; k++) cells[k] = source[ff_host::place(k, stride, origin, transpose)];         \
        matrix = __builtin_bit_cast(simdgroup_##T##8x8, cells);                                              \
        ff_host::ballot(site, ff_host::matrix_lanes(), true);                                                \
    }                                                                                                        \
    inline void simdgroup_store(simdgroup_##T##8x8 matrix, space T* target, ulong stride = 8,                \
                                ulong2 origin = 0, bool transpose = false, FF_SITE) {                        \
        ff_host::agree(site, ulong(target), stride, origin, transpose);                                      \
        const T##2 cells = __builtin_bit_cast(T##2, matrix);                                                 \
        for (int k = 0; k < 2; k++) target[ff_host::place(k, stride, origin, transpose)] = cells[k];         \
    }
FF_MATRIX_MEMORY(float, device) FF_MATRIX_MEMORY(float, threadgroup)
FF_MATRIX_MEMORY(half, device) FF_MATRIX_MEMORY(half, threadgroup)

#define FF_MATRIX_PRODUCT(T, Factor)                                                                         \
    inline void simdgroup_multiply_accumulate(thread simdgroup_##T##8x8& d, simdgroup_##Factor##8x8 a,       \
                                              simdgroup_##Factor##8x8 b, simdgroup_##T##8x8 c, FF_SITE) {    \
        const Factor##4 own = ff_##Factor##4(__builtin_bit_cast(Factor##2, a), __builtin_bit_cast(Factor##2, b)); \
        ff_host::ff_host_meet(site, ff_host::matrix_lanes(), &own, sizeof own);                              \
        const uint lane = ff_host::lane();                                                                   \
        T##2 sum = __builtin_bit_cast(T##2, c);                                                              \
        for (int k = 0; k < 8; k++) {                                                                        \
            const T left = ff_host::shown<Factor##4>(lane / 4 * 4 + k / 2)[k % 2];                           \
            sum += left * ff_##T##2(ff_host::shown<Factor##4>(k * 4 + lane % 4).zw);                         \
        }                                                                                                    \
        d = __builtin_bit_cast(simdgroup_##T##8x8, sum);                                                     \
    }                                                                                                        \
    inline void simdgroup_multiply(thread simdgroup_##T##8x8& d, simdgroup_##Factor##8x8 a,                  \
                                   simdgroup_##Factor##8x8 b, FF_SITE) {                                     \
        simdgroup_multiply_accumulate(d, a, b, simdgroup_##T##8x8(0), site);                                 \
    }
FF_MATRIX_PRODUCT(float, float) FF_MATRIX_PRODUCT(half, half)
// The specification gives all four matrices one type. Half factors with a float sum go beyond it.
FF_MATRIX_PRODUCT(float, half)
}  // namespace metal
