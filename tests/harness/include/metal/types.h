// Data types, address spaces and conversions.
#pragma OPENCL EXTENSION cl_khr_fp16 : enable

#undef cl_khr_fp16

#define device __global
#define threadgroup __local
#define thread __private
// OpenCL keeps these words for itself, and Metal does not.
#define global ff_global
#define local ff_local
#define generic ff_generic
#define pipe ff_pipe
#define read_only ff_read_only
#define write_only ff_write_only
#define read_write ff_read_write
#define vec_step ff_vec_step
#define addrspace_cast ff_addrspace_cast
#define image1d_t ff_image1d_t
#define image1d_array_t ff_image1d_array_t
#define image1d_buffer_t ff_image1d_buffer_t
#define image2d_t ff_image2d_t
#define image2d_array_t ff_image2d_array_t
#define image2d_depth_t ff_image2d_depth_t
#define image2d_array_depth_t ff_image2d_array_depth_t
#define image2d_msaa_t ff_image2d_msaa_t
#define image2d_array_msaa_t ff_image2d_array_msaa_t
#define image2d_msaa_depth_t ff_image2d_msaa_depth_t
#define image2d_array_msaa_depth_t ff_image2d_array_msaa_depth_t
#define image3d_t ff_image3d_t
#define atomic_int ff_atomic_int
#define atomic_uint ff_atomic_uint
#define atomic_float ff_atomic_float

typedef unsigned char uchar, uint8_t;
typedef unsigned short ushort, uint16_t;
typedef unsigned int uint, uint32_t;
typedef unsigned long ulong, uint64_t, size_t;
typedef char int8_t;
typedef short int16_t;
typedef int int32_t;
typedef long int64_t, ptrdiff_t;

template <class T, int N> using ff_vector = T __attribute__((ext_vector_type(N)));
#define FF_VECTOR(T, N)                                                            \
    typedef T T##N __attribute__((ext_vector_type(N)));                            \
    inline T##N ff_##T##N(T x = 0) { return x; }                                   \
    template <class U> T##N ff_##T##N(ff_vector<U, N> v) {                          \
        return __builtin_convertvector(v, T##N);                                   \
    }
#define FF_VECTORS(T)                                                              \
    FF_VECTOR(T, 2) FF_VECTOR(T, 3) FF_VECTOR(T, 4)                                \
    inline T##2 ff_##T##2(T x, T y) { return {x, y}; }                             \
    inline T##3 ff_##T##3(T x, T y, T z) { return {x, y, z}; }                     \
    inline T##4 ff_##T##4(T x, T y, T z, T w) { return {x, y, z, w}; }             \
    inline T##4 ff_##T##4(T##2 a, T##2 b) { return {a.x, a.y, b.x, b.y}; }
FF_VECTORS(char) FF_VECTORS(uchar) FF_VECTORS(short) FF_VECTORS(ushort) FF_VECTORS(int) FF_VECTORS(uint)
FF_VECTORS(long) FF_VECTORS(ulong) FF_VECTORS(half) FF_VECTORS(float)
// toolchain.py turns each constructor `float4(...)` into `ff_float4(...)` with a macro.

template <class To, class From> To as_type(From value) {
    static_assert(sizeof(To) == sizeof(From), "as_type needs types of the same size");
    return __builtin_astype(value, To);
}

#define INFINITY __builtin_inff()
#define HUGE_VALF __builtin_inff()
#define NAN __builtin_nanf("")
#define MAXFLOAT 0x1.fffffep127f
#define M_PI_F 3.14159265358979f

// These can't be used here. They are declared so that a shader's own names clash with them, as on a Mac.
namespace metal {
template <class T, size_t N> struct array;
template <class T> struct array_ref;
template <class T, int N> struct vec;
template <class T, int Columns, int Rows> struct matrix;
template <class T> struct numeric_limits;
template <class T> struct uniform;
struct sampler;
enum class access;
enum class address;
enum class coord;
enum class filter;
enum class component;
namespace raytracing {}
}  // namespace metal
