// The part of CUDA C that NVRTC knows with no headers, for one host thread. `__CUDA_ARCH__` is not defined.
#pragma once
#include "host.h"

#define __global__
#define __device__
#define __forceinline__ inline
#define __noinline__
#define __shared__ static
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __launch_bounds__(...)

// A copy goes member by member, as clang checks the alignment of that but not of a struct's plain copy.
#define FF_VECTORS(name, T)                                                                      \
    struct alignas(2 * sizeof(T)) name##2 {                                                      \
        T x, y;                                                                                  \
        name##2() = default;                                                                     \
        name##2(const name##2& v) : x(v.x), y(v.y) {}                                            \
        void operator=(const name##2& v) { x = v.x, y = v.y; }                                   \
    };                                                                                           \
    struct name##3 { T x, y, z; };                                                               \
    struct alignas(sizeof(T) > 4 ? 16 : 4 * sizeof(T)) name##4 {                                 \
        T x, y, z, w;                                                                            \
        name##4() = default;                                                                     \
        name##4(const name##4& v) : x(v.x), y(v.y), z(v.z), w(v.w) {}                            \
        void operator=(const name##4& v) { x = v.x, y = v.y, z = v.z, w = v.w; }                 \
    };                                                                                           \
    inline name##2 make_##name##2(T x, T y) { name##2 v; v.x = x, v.y = y; return v; }           \
    inline name##3 make_##name##3(T x, T y, T z) { return {x, y, z}; }                           \
    inline name##4 make_##name##4(T x, T y, T z, T w) { name##4 v; v.x = x, v.y = y, v.z = z, v.w = w; return v; }
FF_VECTORS(char, signed char) FF_VECTORS(uchar, unsigned char)
FF_VECTORS(short, short) FF_VECTORS(ushort, unsigned short)
FF_VECTORS(int, int) FF_VECTORS(uint, unsigned)
FF_VECTORS(longlong, long long) FF_VECTORS(ulonglong, unsigned long long)
FF_VECTORS(float, float) FF_VECTORS(double, double)

#define threadIdx (uint3{ff_host::ff_host_query(ff_host::thread_index), 0, 0})
#define blockDim (uint3{ff_host::ff_host_query(ff_host::group_size), 1, 1})
#define blockIdx (uint3{ff_host::ff_host_query(ff_host::group_x), ff_host::ff_host_query(ff_host::group_y), 0})
#define gridDim (uint3{ff_host::ff_host_query(ff_host::groups_x), ff_host::ff_host_query(ff_host::groups_y), 1})
constexpr int warpSize = 32;

// Maths comes from the host's library.
#define FF_MATHS1(name) extern "C" float name##f(float); extern "C" double name(double);
#define FF_MATHS2(name) extern "C" float name##f(float, float); extern "C" double name(double, double);
FF_MATHS1(sin) FF_MATHS1(cos) FF_MATHS1(tan) FF_MATHS1(asin) FF_MATHS1(acos) FF_MATHS1(atan)
FF_MATHS1(sinh) FF_MATHS1(cosh) FF_MATHS1(tanh) FF_MATHS1(asinh) FF_MATHS1(acosh) FF_MATHS1(atanh)
FF_MATHS1(exp) FF_MATHS1(exp2) FF_MATHS1(exp10) FF_MATHS1(expm1) FF_MATHS1(erf) FF_MATHS1(erfc)
FF_MATHS1(log) FF_MATHS1(log2) FF_MATHS1(log10) FF_MATHS1(log1p) FF_MATHS1(lgamma) FF_MATHS1(tgamma)
FF_MATHS1(sqrt) FF_MATHS1(cbrt) FF_MATHS1(fabs)
FF_MATHS1(floor) FF_MATHS1(ceil) FF_MATHS1(trunc) FF_MATHS1(rint) FF_MATHS1(round)
FF_MATHS2(atan2) FF_MATHS2(pow) FF_MATHS2(fmod) FF_MATHS2(hypot) FF_MATHS2(copysign) FF_MATHS2(nextafter)
extern "C" float fmaf(float, float, float);
extern "C" double fma(double, double, double);
extern "C" int printf(const char*, ...);

// The host's fmin gives NaN for a signalling NaN, and CUDA's gives the other operand.
#define FF_FLOAT(T, f)                                                       \
    inline T fmin##f(T a, T b) { return a < b || b != b ? a : b; }           \
    inline T fmax##f(T a, T b) { return a > b || b != b ? a : b; }           \
    inline T rsqrt##f(T x) { return T(1 / __builtin_sqrtl(x)); }             \
    inline bool isnan(T x) { return __builtin_isnan(x); }                    \
    inline bool isinf(T x) { return __builtin_isinf(x); }                    \
    inline bool isfinite(T x) { return __builtin_isfinite(x); }
FF_FLOAT(float, f) FF_FLOAT(double, )

inline float __expf(float x) { return expf(x); }
inline float __logf(float x) { return logf(x); }
inline float __log2f(float x) { return log2f(x); }
inline float __sinf(float x) { return sinf(x); }
inline float __cosf(float x) { return cosf(x); }
inline float __fdividef(float a, float b) { return a / b; }
inline float __frcp_rn(float x) { return 1 / x; }
inline float __fadd_rn(float a, float b) { return a + b; }
inline float __fmul_rn(float a, float b) { return a * b; }

inline int __float_as_int(float x) { return __builtin_bit_cast(int, x); }
inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
inline float __int_as_float(int x) { return __builtin_bit_cast(float, x); }
inline float __uint_as_float(unsigned x) { return __builtin_bit_cast(float, x); }
inline long long __double_as_longlong(double x) { return __builtin_bit_cast(long long, x); }
inline double __longlong_as_double(long long x) { return __builtin_bit_cast(double, x); }
inline int __float2int_rz(float x) { return x != x ? 0 : x >= 0x1p31f ? 0x7FFFFFFF : x < -0x1p31f ? 1 << 31 : int(x); }
inline unsigned __float2uint_rz(float x) { return !(x > 0) ? 0 : x >= 0x1p32f ? ~0u : unsigned(x); }
extern "C" inline unsigned short __nv_float2half_rn(float x) {
    const __fp16 rounded = x;
    return x != x ? 0x7FFF : __builtin_bit_cast(unsigned short, rounded);
}
extern "C" inline float __nv_half2float(unsigned short bits) { return *(const __fp16*)&bits; }

#define FF_EXTREMES(T)                                \
    inline T min(T a, T b) { return a < b ? a : b; }  \
    inline T max(T a, T b) { return a > b ? a : b; }
FF_EXTREMES(int) FF_EXTREMES(unsigned) FF_EXTREMES(long long) FF_EXTREMES(unsigned long long)
inline int abs(int x) { return x < 0 ? ff_host::sub(0, x) : x; }
inline long long llabs(long long x) { return x < 0 ? ff_host::sub(0ll, x) : x; }
inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __popcll(unsigned long long x) { return __builtin_popcountll(x); }
inline int __clz(int x) { return x ? __builtin_clz(x) : 32; }
inline int __clzll(long long x) { return x ? __builtin_clzll(x) : 64; }
inline int __ffs(int x) { return __builtin_ffs(x); }
inline int __ffsll(long long x) { return __builtin_ffsll(x); }
inline unsigned __brev(unsigned x) { return __builtin_bitreverse32(x); }
inline int __mulhi(int a, int b) { return (long long)a * b >> 32; }
inline unsigned __umulhi(unsigned a, unsigned b) { return (unsigned long long)a * b >> 32; }
inline long long __mul64hi(long long a, long long b) { return (__int128)a * b >> 64; }
inline unsigned long long __umul64hi(unsigned long long a, unsigned long long b) { return (unsigned __int128)a * b >> 64; }
inline int __dp4a(int a, int b, int total) {
    for (int k = 0; k < 32; k += 8) total = ff_host::add(total, (signed char)(a >> k) * (signed char)(b >> k));
    return total;
}
template <class T> T __ldg(const T* address) { return *address; }

inline void __syncthreads(FF_SITE) { ff_host::ff_host_barrier(site); }
inline void __threadfence() {}
inline void __threadfence_block() {}
// A mask of 0 leaves out the caller, so no meeting may satisfy it.
#define FF_MASK (mask ? mask : ~0ul)
inline void __syncwarp(unsigned mask = ~0u, FF_SITE) { ff_host::ballot(site, FF_MASK, true); }
inline unsigned __ballot_sync(unsigned mask, int vote, FF_SITE) { return ff_host::ballot(site, FF_MASK, vote); }
inline int __any_sync(unsigned mask, int vote, FF_SITE) { return __ballot_sync(mask, vote, site) != 0; }
inline int __all_sync(unsigned mask, int vote, FF_SITE) { return __ballot_sync(mask, vote, site) == mask; }

#define FF_SHUFFLE(T, name, source)                                          \
    inline T name(unsigned mask, T value, int by, int width = 32, FF_SITE) { \
        const int own = ff_host::lane(), first = own & -width;               \
        return ff_host::shuffle(site, FF_MASK, value, source);               \
    }
#define FF_SHUFFLES(T)                                                    \
    FF_SHUFFLE(T, __shfl_sync, first + (by & (width - 1)))                \
    FF_SHUFFLE(T, __shfl_up_sync, own - by < first ? own : own - by)      \
    FF_SHUFFLE(T, __shfl_down_sync, own + by < first + width ? own + by : own) \
    FF_SHUFFLE(T, __shfl_xor_sync, (own ^ by) < first + width ? own ^ by : own)
FF_SHUFFLES(int) FF_SHUFFLES(unsigned) FF_SHUFFLES(long long) FF_SHUFFLES(unsigned long long)
FF_SHUFFLES(float) FF_SHUFFLES(double)

#define FF_ATOMIC(T, name, result) \
    inline T atomic##name(T* address, T value) { const T old = *address; *address = result; return old; }
#define FF_ATOMIC_EXTREMES(T) FF_ATOMIC(T, Min, min(old, value)) FF_ATOMIC(T, Max, max(old, value))
#define FF_ATOMICS(T)                                                                                   \
    FF_ATOMIC(T, Add, ff_host::add(old, value)) FF_ATOMIC(T, Exch, value) FF_ATOMIC_EXTREMES(T)         \
    FF_ATOMIC(T, And, old & value) FF_ATOMIC(T, Or, old | value) FF_ATOMIC(T, Xor, old ^ value)         \
    inline T atomicCAS(T* address, T expected, T value) {                                               \
        ff_host::ff_host_yield();                                                                       \
        const T old = *address;                                                                         \
        if (old == expected) *address = value;                                                          \
        return old;                                                                                     \
    }
FF_ATOMICS(int) FF_ATOMICS(unsigned) FF_ATOMICS(unsigned long long) FF_ATOMIC_EXTREMES(long long)
FF_ATOMIC(float, Add, old + value) FF_ATOMIC(float, Exch, value) FF_ATOMIC(double, Add, old + value)
