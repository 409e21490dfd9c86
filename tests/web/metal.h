// As much of Metal's library as naga's output for our kernels uses, so that it compiles as C++.

#include <ucontext.h>

#define device
#define thread
#define threadgroup
#define kernel
#define constant const

// A GPU's compiler inlines everything, and so sees every constant at its use.
#pragma clang attribute push(__attribute__((always_inline)), apply_to = function)

template <class To, class From> inline To as_type(From x) { return __builtin_bit_cast(To, x); }

namespace metal {
using uint = unsigned;

template <class T, int N> struct lanes;
template <class T> struct lanes<T, 2> { T x, y; };
template <class T> struct lanes<T, 3> { T x, y, z; };
template <class T> struct lanes<T, 4> { T x, y, z, w; };

template <class T, int N> struct vec : lanes<T, N> {
  vec() = default;
  vec(T all) { for (int i = 0; i < N; i++) (*this)[i] = all; }
  template <class... More> vec(T x, T y, More... more) : lanes<T, N>{x, y, T(more)...} {}
  template <class U> explicit vec(vec<U, N> v) { for (int i = 0; i < N; i++) (*this)[i] = v[i]; }
  T& operator[](int i) { return (&this->x)[i]; }
  T operator[](int i) const { return (&this->x)[i]; }
  vec(vec<T, 2> front, T z, T w) : lanes<T, N>{front.x, front.y, z, w} {}
  vec<T, 2> pair(int i) const { return {(*this)[i], (*this)[i + 1]}; }
  vec rotated() const { return {(*this)[1], (*this)[2], (*this)[3], (*this)[0]}; }
  vec splat(int i) const { return (*this)[i]; }
};
#define xy pair(0)
#define zw pair(2)
#define yzwx rotated()
#define xxxx splat(0)
#define yyyy splat(1)
#define zzzz splat(2)
#define wwww splat(3)

#define VECTORS(T) using T##2 = vec<T, 2>; using T##3 = vec<T, 3>; using T##4 = vec<T, 4>;
VECTORS(float) VECTORS(int) VECTORS(uint) VECTORS(bool)

#define GENERIC template <class T, int N> inline
#define EACH(R, value) { vec<R, N> r; for (int i = 0; i < N; i++) r[i] = value; return r; }
#define BINARY(R, op) \
  GENERIC vec<R, N> operator op(vec<T, N> a, vec<T, N> b) EACH(R, a[i] op b[i]) \
  GENERIC vec<R, N> operator op(vec<T, N> a, T b) EACH(R, a[i] op b) \
  GENERIC vec<R, N> operator op(T a, vec<T, N> b) EACH(R, a op b[i])
BINARY(T, +) BINARY(T, -) BINARY(T, *) BINARY(T, /) BINARY(T, &) BINARY(T, |) BINARY(T, ^)
BINARY(T, >>)
BINARY(bool, ==) BINARY(bool, !=) BINARY(bool, <) BINARY(bool, <=) BINARY(bool, >) BINARY(bool, >=)
GENERIC vec<T, N> operator-(vec<T, N> a) EACH(T, -a[i])
GENERIC vec<T, N> operator!(vec<T, N> a) EACH(T, !a[i])
GENERIC void operator-=(vec<T, N>& a, vec<T, N> b) { a = a - b; }

#define UNARY(name, value) \
  inline float name(float x) { return value; } \
  GENERIC vec<T, N> name(vec<T, N> a) EACH(T, name(a[i]))
#define BUILTIN(name) UNARY(name, __builtin_##name##f(x))
BUILTIN(floor) BUILTIN(ceil) BUILTIN(trunc) BUILTIN(rint) BUILTIN(sqrt)
BUILTIN(exp) BUILTIN(exp2) BUILTIN(log) BUILTIN(log2)
UNARY(abs, __builtin_fabsf(x))
UNARY(rsqrt, 1 / sqrt(x))

template <class T> inline T min(T a, T b) { return a < b ? a : b; }
template <class T> inline T max(T a, T b) { return a > b ? a : b; }
inline float min(float a, float b) { return __builtin_fminf(a, b); }
inline float max(float a, float b) { return __builtin_fmaxf(a, b); }
GENERIC vec<T, N> min(vec<T, N> a, vec<T, N> b) EACH(T, min(a[i], b[i]))
GENERIC vec<T, N> max(vec<T, N> a, vec<T, N> b) EACH(T, max(a[i], b[i]))
template <class T> inline T clamp(T x, T low, T high) { return min(max(x, low), high); }
GENERIC vec<T, N> clamp(vec<T, N> x, T low, T high) EACH(T, clamp(x[i], low, high))
UNARY(saturate, clamp(x, 0.0f, 1.0f))
template <class T> inline T fma(T a, T b, T c) { return a * b + c; }
template <class T> inline T select(T no, T yes, bool c) { return c ? yes : no; }
GENERIC vec<T, N> select(vec<T, N> no, vec<T, N> yes, vec<bool, N> c) EACH(T, c[i] ? yes[i] : no[i])
inline bool all(bool2 a) { return a.x & a.y; }
inline bool all(bool4 a) { return a.x & a.y & a.z & a.w; }
inline bool any(bool2 a) { return a.x | a.y; }
inline float sign(float x) { return (x > 0) - (x < 0); }
inline float dot(float4 a, float4 b) { return a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w; }

using atomic_uint = uint;
enum { memory_order_relaxed };
#define ATOMIC(name, result) \
  inline uint atomic_##name##_explicit(uint* at, uint value, int) { \
    uint old = *at; \
    *at = result; \
    return old; \
  }
ATOMIC(store, value) ATOMIC(fetch_max, max(old, value))
ATOMIC(fetch_add, old + value) ATOMIC(fetch_or, old | value)
inline uint atomic_load_explicit(uint* at, int) { return *at; }
}  // namespace metal

#pragma clang attribute pop

using metal::uint2;

// The invocations of a workgroup are coroutines. Each runs to its next barrier, in turn.
namespace workgroup {
using Entry = void (*)(metal::uint3 id, unsigned lane, void** bindings);
constexpr int MOST = 256;
static ucontext_t scheduler, invocations[MOST];
static char stacks[MOST][1 << 16];
static bool finished[MOST];
static unsigned lane;
static metal::uint3 id;
static Entry entry;
static void** bindings;

static void invoke() {
  entry(id, lane, bindings);
  finished[lane] = true;
}

static void run(unsigned size) {
  for (lane = 0; lane < size; lane++) {
    getcontext(&invocations[lane]);
    invocations[lane].uc_stack.ss_sp = stacks[lane];
    invocations[lane].uc_stack.ss_size = sizeof stacks[lane];
    invocations[lane].uc_link = &scheduler;
    makecontext(&invocations[lane], invoke, 0);
    finished[lane] = false;
  }
  // Barriers are in uniform control flow, so all invocations finish in the same round.
  while (!finished[0]) {
    for (lane = 0; lane < size; lane++) swapcontext(&scheduler, &invocations[lane]);
  }
}

static void dispatch(Entry main, unsigned size, void** bound, metal::uint3 groups) {
  entry = main;
  bindings = bound;
  for (id.z = 0; id.z < groups.z; id.z++) {
    for (id.y = 0; id.y < groups.y; id.y++) {
      for (id.x = 0; id.x < groups.x; id.x++) run(size);
    }
  }
}
}  // namespace workgroup

namespace metal {
enum class mem_flags { mem_threadgroup };
static void threadgroup_barrier(mem_flags) {
  swapcontext(&workgroup::invocations[workgroup::lane], &workgroup::scheduler);
}
}  // namespace metal
