// Common, integer, relational, maths and geometric functions. They are overloads and not templates, so a call
// with mixed types is ambiguous. Metal has no erf, expm1, log1p, hypot or cbrt.

#define FF_EACH_LANE(V, N, value) { V result; for (int k = 0; k < N; k++) result[k] = value; return result; }
#define FF_LANES1(T, N, name) inline T##N name(T##N x) FF_EACH_LANE(T##N, N, name(T(x[k])))
#define FF_LANES2(T, N, name) inline T##N name(T##N x, T##N y) FF_EACH_LANE(T##N, N, name(T(x[k]), T(y[k])))
#define FF_LANES3(T, N, name) \
    inline T##N name(T##N x, T##N y, T##N z) FF_EACH_LANE(T##N, N, name(T(x[k]), T(y[k]), T(z[k])))
#define FF_WIDEN(lanes, T, name) lanes(T, 2, name) lanes(T, 3, name) lanes(T, 4, name)
#define FF_1(T, name, value) inline T name(T x) { return value; } FF_WIDEN(FF_LANES1, T, name)
#define FF_2(T, name, value) inline T name(T x, T y) { return value; } FF_WIDEN(FF_LANES2, T, name)
#define FF_3(T, name, value) inline T name(T x, T y, T z) { return value; } FF_WIDEN(FF_LANES3, T, name)
#define FF_HOST1(T, name) FF_1(T, name, __builtin_##name##f(x))
#define FF_HOST2(T, name) FF_2(T, name, __builtin_##name##f(x, y))

#define FF_ORDER(T)                                                        \
    FF_3(T, min3, min(x, min(y, z))) FF_3(T, max3, max(x, max(y, z)))      \
    FF_3(T, median3, max(min(x, y), min(max(x, y), z))) FF_3(T, clamp, min(max(x, y), z))

#define FF_MATHS(T)                                                                                       \
    FF_HOST1(T, acos) FF_HOST1(T, acosh) FF_HOST1(T, asin) FF_HOST1(T, asinh) FF_HOST1(T, atan)           \
    FF_HOST1(T, atanh) FF_HOST1(T, ceil) FF_HOST1(T, cos) FF_HOST1(T, cosh) FF_HOST1(T, exp)              \
    FF_HOST1(T, exp2) FF_HOST1(T, fabs) FF_HOST1(T, floor) FF_HOST1(T, log) FF_HOST1(T, log2)             \
    FF_HOST1(T, log10) FF_HOST1(T, rint) FF_HOST1(T, round) FF_HOST1(T, sin) FF_HOST1(T, sinh)            \
    FF_HOST1(T, sqrt) FF_HOST1(T, tan) FF_HOST1(T, tanh) FF_HOST1(T, trunc)                               \
    FF_HOST2(T, atan2) FF_HOST2(T, copysign) FF_HOST2(T, fdim) FF_HOST2(T, fmod) FF_HOST2(T, pow)         \
    FF_2(T, fmin, x < y || y != y ? x : y) FF_2(T, fmax, x > y || y != y ? x : y)                         \
    FF_2(T, min, fmin(x, y)) FF_2(T, max, fmax(x, y)) FF_ORDER(T) FF_1(T, abs, fabs(x))                   \
    FF_1(T, exp10, pow(T(10), x)) FF_1(T, rsqrt, 1 / __builtin_sqrtf(x)) FF_2(T, divide, x / y)           \
    FF_2(T, powr, x < 0 ? T(NAN) : pow(x, y)) FF_3(T, fma, __builtin_fmaf(x, y, z))                       \
    FF_1(T, saturate, clamp(x, T(0), T(1)))                                                               \
    inline T ldexp(T x, int k) { return __builtin_ldexpf(x, k); }                                         \
    T cospi(T), sinpi(T), tanpi(T), fract(T), fmax3(T, T, T), fmin3(T, T, T), fmedian3(T, T, T);          \
    T frexp(T, thread int&), modf(T, thread T&), sincos(T, thread T&), nextafter(T, T);                   \
    int ilogb(T);

#define FF_FLOAT(T)                                                                                       \
    FF_MATHS(T) FF_3(T, mix, x + (y - x) * z) FF_2(T, step, y < x ? 0 : 1)                                \
    FF_1(T, sign, x > 0 ? T(1) : x < 0 ? T(-1) : x == 0 ? x : T(0))                                       \
    inline bool isnan(T x) { return x != x; }                                                             \
    inline bool isinf(T x) { return __builtin_isinf(float(x)); }                                          \
    inline bool isfinite(T x) { return __builtin_isfinite(float(x)); }                                    \
    inline bool signbit(T x) { return __builtin_signbitf(x); }                                            \
    inline T select(T a, T b, bool c) { return c ? b : a; }                                               \
    inline T dot(T##2 a, T##2 b) { return a.x * b.x + a.y * b.y; }                                        \
    inline T dot(T##3 a, T##3 b) { return dot(a.xy, b.xy) + a.z * b.z; }                                  \
    inline T dot(T##4 a, T##4 b) { return dot(a.xyz, b.xyz) + a.w * b.w; }                                \
    bool isnormal(T), isordered(T, T), isunordered(T, T);                                                 \
    T smoothstep(T, T, T), length(T##3), length_squared(T##3), distance(T##3, T##3);                      \
    T distance_squared(T##3, T##3);                                                                       \
    T##3 cross(T##3, T##3), normalize(T##3), reflect(T##3, T##3), refract(T##3, T##3, T);                 \
    T##3 faceforward(T##3, T##3, T##3);

// `U` is T's unsigned twin, and `Wide` holds the product of two.
#define FF_INTEGER(T, U, Wide)                                                                            \
    FF_2(T, min, y < x ? y : x) FF_2(T, max, x < y ? y : x) FF_ORDER(T)                                   \
    FF_1(T, abs, x < 0 ? T(0ul - x) : x) FF_1(T, popcount, __builtin_popcountl(U(x)))                     \
    FF_1(T, clz, x ? __builtin_clzl(U(x)) - 64 + 8 * sizeof x : 8 * sizeof x)                             \
    FF_1(T, ctz, x ? __builtin_ctzl(U(x)) : 8 * sizeof x)                                                 \
    FF_1(T, reverse_bits, __builtin_bitreverse64(U(x)) >> (64 - 8 * sizeof x))                            \
    FF_2(T, mulhi, (Wide)x * (Wide)y >> 8 * sizeof x) FF_3(T, madhi, ff_host::add(mulhi(x, y), z))        \
    FF_2(T, hadd, ((Wide)x + y) >> 1) FF_2(T, rhadd, ((Wide)x + y + 1) >> 1)                              \
    inline T select(T a, T b, bool c) { return c ? b : a; }                                               \
    U absdiff(T, T);                                                                                      \
    T addsat(T, T), subsat(T, T), madsat(T, T, T), rotate(T, T);                                          \
    T extract_bits(T, uint, uint), insert_bits(T, T, uint, uint);

// A function with no body is one that nothing has needed yet. A shader that calls it fails to load.
namespace metal {
FF_FLOAT(float) FF_FLOAT(half)
namespace precise { FF_MATHS(float) }
namespace fast { FF_MATHS(float) }
FF_INTEGER(char, uchar, int) FF_INTEGER(uchar, uchar, uint)
FF_INTEGER(short, ushort, int) FF_INTEGER(ushort, ushort, uint)
FF_INTEGER(int, uint, long) FF_INTEGER(uint, uint, ulong)
FF_INTEGER(long, ulong, __int128) FF_INTEGER(ulong, ulong, unsigned __int128)
int mul24(int, int), mad24(int, int, int);
uint mul24(uint, uint), mad24(uint, uint, uint);
inline bool all(bool x) { return x; }
inline bool any(bool x) { return x; }
}  // namespace metal
