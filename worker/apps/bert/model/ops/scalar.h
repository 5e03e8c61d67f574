/* Functions of one value, for C and CUDA alike. They call no library, so loops over them become
 * vector code. */
#pragma once

#include <math.h>
#include <string.h>

#include "worker/apps/bert/model/random.h"

/* e^x for x up to 80. On the CPU it is 0 below -60, which keeps slow subnormals out of products. */
PORTABLE float scalar_exp(float x)
{
#ifdef __CUDA_ARCH__
    return __expf(x);
#else
    /* Adding 1.5 * 2^23 leaves the nearest whole number in the low bits. */
    float shifted = x * 1.44269504F + 12582912.0F;
    float whole = shifted - 12582912.0F;
    float r = x - whole * 0.693359375F + whole * 2.12194440e-4F;
    float series = 1.0F / 120 + r * (1.0F / 720 + r * (1.0F / 5040));
    series = 1 + r * (1 + r * (0.5F + r * (1.0F / 6 + r * (1.0F / 24 + r * series))));
    uint32_t bits;
    float power;
    memcpy(&bits, &shifted, sizeof bits);
    bits = (bits + 127) << 23;
    memcpy(&power, &bits, sizeof power);
    return x < -60 ? 0.0F : series * power;
#endif
}

PORTABLE float scalar_reciprocal(float x)
{
#ifdef __CUDA_ARCH__
    return __fdividef(1.0F, x);
#else
    return 1 / x;
#endif
}

/* The normal distribution function, given bell = e^(-x^2/2). Abramowitz and Stegun's 7.1.26 is
 * within 1.5e-7 of erf. */
PORTABLE float normal_below(float x, float bell)
{
    float t = scalar_reciprocal(1 + 0.231641888F * fabsf(x));
    float series = 0.7107068705F + t * (-0.7265760135F + t * 0.5307027145F);
    float tail = bell * t * (0.127414796F + t * (-0.142248368F + t * series));
    return x < 0 ? tail : 1 - tail;
}

PORTABLE float gelu(float x)
{
    return x * normal_below(x, scalar_exp(-0.5F * x * x));
}

PORTABLE float gelu_slope(float x)
{
    float bell = scalar_exp(-0.5F * x * x);
    return normal_below(x, bell) + x * bell * 0.398942280F;
}

/* GELU's tanh form is x (1 + tanh u) / 2, where u = sqrt(2 / pi) (x + 0.044715 x^3). It is computed
 * from this, e^(-2 |u|), which cannot overflow. */
PORTABLE float tanh_gelu_odds(float x)
{
    return scalar_exp(-fabsf(x) * (1.59576912F + 0.0713548163F * x * x));
}

PORTABLE float tanh_gelu(float x)
{
    float odds = tanh_gelu_odds(x);
    return x * (x < 0 ? odds : 1) * scalar_reciprocal(1 + odds);
}

PORTABLE float tanh_gelu_slope(float x)
{
    float odds = tanh_gelu_odds(x);
    float share = scalar_reciprocal(1 + odds);
    return share * ((x < 0 ? odds : 1) + x * odds * share * (1.59576912F + 0.214064449F * x * x));
}

PORTABLE float tanh_slope(float x)
{
    float y = tanhf(x);
    return 1 - y * y;
}
