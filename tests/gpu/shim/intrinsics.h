/* CUDA's arithmetic and memory intrinsics. Threads switch only at barriers, so every operation here
 * is atomic as it stands. The fast approximations are exact. */
#pragma once

#include <math.h>

#include <cstdint>
#include <cstring>
#include <type_traits>

/* Macros, because glibc declares some of these names for its own use. */
#define __expf expf
#define __logf logf
#define __log2f log2f
#define __powf powf
#define __fmaf_rn fmaf
#define __fsqrt_rn sqrtf
#define rsqrtf(x) (1.0F / sqrtf(x))
#define __frcp_rn(x) (1.0F / (x))
#define __fdividef(x, y) (float(x) / float(y))
#define __fdiv_rn(x, y) (float(x) / float(y))
#define __fadd_rn(x, y) (float(x) + float(y))
#define __fmul_rn(x, y) (float(x) * float(y))
#define __popc __builtin_popcount
#define __ffs __builtin_ffs

#define __float_as_uint shim::same_bits<unsigned, float>
#define __float_as_int shim::same_bits<int, float>
#define __uint_as_float shim::same_bits<float, unsigned>
#define __int_as_float shim::same_bits<float, int>
#define __double_as_longlong shim::same_bits<long long, double>
#define __longlong_as_double shim::same_bits<double, long long>

namespace shim
{

template <typename To, typename From> To same_bits(From from)
{
    To to;
    memcpy(&to, &from, sizeof to);
    return to;
}

/* Returns the old value, as atomics do. */
template <typename T, typename V> T replace(T *address, V value)
{
    T old = *address;
    *address = T(value);
    return old;
}

} // namespace shim

template <typename A, typename B> std::common_type_t<A, B> min(A a, B b)
{
    std::common_type_t<A, B> x = a, y = b;
    return y < x || x != x ? y : x; /* NOLINT(misc-redundant-expression): NaN loses */
}

template <typename A, typename B> std::common_type_t<A, B> max(A a, B b)
{
    std::common_type_t<A, B> x = a, y = b;
    return y > x || x != x ? y : x; /* NOLINT(misc-redundant-expression): NaN loses */
}

inline unsigned __umulhi(unsigned a, unsigned b)
{
    return unsigned(uint64_t(a) * b >> 32);
}

inline int __clz(int value)
{
    return value ? __builtin_clz(value) : 32;
}

template <typename T> T __ldg(const T *address)
{
    return *address;
}

template <typename T> T __ldcs(const T *address)
{
    return *address;
}

template <typename T> void __stcs(T *address, T value)
{
    *address = value;
}

inline void __threadfence()
{
}

template <typename T, typename V> T atomicAdd(T *address, V value)
{
    return shim::replace(address, *address + T(value));
}

template <typename T, typename V> T atomicMax(T *address, V value)
{
    return shim::replace(address, max(*address, T(value)));
}

template <typename T, typename V> T atomicOr(T *address, V value)
{
    return shim::replace(address, *address | T(value));
}

template <typename T, typename V> T atomicExch(T *address, V value)
{
    return shim::replace(address, value);
}
