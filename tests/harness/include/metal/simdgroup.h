// Barriers, SIMD-group functions and SIMD-group matrices.

namespace ff_host {
// Folds the values of the active lanes below `stop`.
template <class T, class Combine> T fold(Site site, T value, unsigned stop, T none, Combine combine) {
    const Lanes active = ff_host_meet(site, 0, &value, sizeof value);
    bool is_first = true;
    for (unsigned k = 0; k < stop; k++) {
        if (!(active >> k & 1)) continue;
        none = is_first ? shown<T>(k) : combine(none, shown<T>(k));
        is_first = false;
    }
    return none;
}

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

struct simd_vote {
    typedef ulong vote_t;
    vote_t ff_bits;
    explicit operator vote_t() const thread { return ff_bits; }
};
inline simd_vote simd_ballot(bool vote, FF_SITE) { return {ff_host::ballot(site, 0, vote)}; }
inline simd_vote simd_active_threads_mask(FF_SITE) { return simd_ballot(true, site); }
inline bool simd_any(bool vote, FF_SITE) { return ff_host::ballot(site, 0, vote) != 0; }
inline bool simd_all(bool vote, FF_SITE) { return !simd_any(!vote, site); }
inline bool simd_is_first(FF_SITE) { return ctz(ff_host::ballot(site, 0, true)) == ff_host::lane(); }

#define FF_FOLD(T, name, stop, none, value)                                                        \
    inline T simd_##name(T data, FF_SITE) {                                                        \
        return ff_host::fold(site, data, ff_host::stop, T(none), [](T a, T b) { return T(value); }); \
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

// It lacks the constructor of a diagonal matrix: clang 14 can't construct with no generic address space.
template <class T, int Columns, int Rows = Columns> struct simdgroup_matrix {
    static_assert(Columns == 8 && Rows == 8 && (__is_same(T, float) || __is_same(T, half)), "no such matrix");
    T ff_cells[2];
};
typedef simdgroup_matrix<float, 8, 8> simdgroup_float8x8;
typedef simdgroup_matrix<half, 8, 8> simdgroup_half8x8;

template <class T, int Columns, int Rows = Columns>
simdgroup_matrix<T, Columns, Rows> make_filled_simdgroup_matrix(T value) {
    simdgroup_matrix<T, Columns, Rows> filled;
    filled.ff_cells[0] = filled.ff_cells[1] = value;
    return filled;
}

#define FF_MATRIX_MEMORY(T, space)                                                                  \
    inline void simdgroup_load(thread simdgroup_matrix<T, 8, 8>& matrix, const space T* source,     \
                               ulong stride = 8, ulong2 origin = 0, bool transpose = false, FF_SITE) { \
        ff_host::agree(site, ulong(source), stride, origin, transpose);                             \
        for (int k = 0; k < 2; k++) matrix.ff_cells[k] = source[ff_host::place(k, stride, origin, transpose)]; \
        ff_host::ballot(site, ff_host::matrix_lanes(), true);                                       \
    }                                                                                               \
    inline void simdgroup_store(simdgroup_matrix<T, 8, 8> matrix, space T* target,                  \
                                ulong stride = 8, ulong2 origin = 0, bool transpose = false, FF_SITE) { \
        ff_host::agree(site, ulong(target), stride, origin, transpose);                             \
        for (int k = 0; k < 2; k++) target[ff_host::place(k, stride, origin, transpose)] = matrix.ff_cells[k]; \
    }
FF_MATRIX_MEMORY(float, device) FF_MATRIX_MEMORY(float, threadgroup)
FF_MATRIX_MEMORY(half, device) FF_MATRIX_MEMORY(half, threadgroup)

// The specification gives all four one type. Half factors with a float sum go beyond it, but are in wide use.
template <class T, class Factor>
void simdgroup_multiply_accumulate(thread simdgroup_matrix<T, 8, 8>& d, simdgroup_matrix<Factor, 8, 8> a,
                                   simdgroup_matrix<Factor, 8, 8> b, simdgroup_matrix<T, 8, 8> c, FF_SITE) {
    static_assert(sizeof(Factor) <= sizeof(T), "the sum is narrower than its factors");
    const float4 own = {float(a.ff_cells[0]), float(a.ff_cells[1]), float(b.ff_cells[0]), float(b.ff_cells[1])};
    ff_host::ff_host_meet(site, ff_host::matrix_lanes(), &own, sizeof own);
    const uint lane = ff_host::lane();
    for (int k = 0; k < 8; k++) {
        const float left = ff_host::shown<float4>(lane / 4 * 4 + k / 2)[k % 2];
        const float4 right = ff_host::shown<float4>(k * 4 + lane % 4);
        c.ff_cells[0] = T(float(c.ff_cells[0]) + left * right.z);
        c.ff_cells[1] = T(float(c.ff_cells[1]) + left * right.w);
    }
    d = c;
}

template <class T>
void simdgroup_multiply(thread simdgroup_matrix<T, 8, 8>& d, simdgroup_matrix<T, 8, 8> a,
                        simdgroup_matrix<T, 8, 8> b, FF_SITE) {
    simdgroup_multiply_accumulate(d, a, b, make_filled_simdgroup_matrix<T, 8, 8>(T(0)), site);
}
}  // namespace metal
