/* All the inline PTX. Each instruction has a portable form with the same result, which serves cards
 * that lack it and the tests' shim.
 *
 * A warp holds a matrix as 8 x 8 blocks. In each, lane l has row l / 4, and the two columns from
 * 2 * (l % 4): as a word of 16-bit values in operands, as two floats in sums. */
#pragma once

#include "worker/apps/bert/cuda/kernels/kernel.cuh"

#ifdef __CUDA_ARCH__
#define ARCHITECTURE __CUDA_ARCH__
#else
#define ARCHITECTURE 0
#endif

/* bf16 came with sm_80. */
template <typename T>
constexpr bool has_products = std::is_same_v<T, __half> || ARCHITECTURE == 0 || ARCHITECTURE >= 800;

/* Four blocks. As a product's left operand they are the top left, bottom left, top right and bottom
 * right of a 16 x 16 matrix. */
struct Operand {
    uint32_t blocks[4];
};

DEVICE float fast_exp2(float x)
{
#if ARCHITECTURE > 0
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
#else
    return exp2f(x);
#endif
}

/* Starts copying to shared memory, or if `wanted` is false clearing it. */
DEVICE void start_copy(uint4 *shared, const void *global, bool wanted)
{
#if ARCHITECTURE >= 800
    auto address = uint32_t(__cvta_generic_to_shared(shared));
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                 :
                 : "r"(address), "l"(global), "r"(wanted ? 16 : 0)
                 : "memory");
#else
    *shared = wanted ? *static_cast<const uint4 *>(global) : uint4{};
#endif
}

/* A barrier, after which all threads' copies are done. */
DEVICE void finish_copies()
{
#if ARCHITECTURE >= 800
    asm volatile("cp.async.wait_all;" : : : "memory");
#endif
    __syncthreads();
}

/* Loads four blocks from shared memory. Lane l says where row l % 8 of block l / 8 is. */
template <bool TRANSPOSE> DEVICE Operand load_blocks(const uint4 *shared, int row)
{
    Operand loaded;
    uint32_t *r = loaded.blocks;
#if ARCHITECTURE >= 750
    auto address = uint32_t(__cvta_generic_to_shared(shared + row));
    if (TRANSPOSE)
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
                     : "r"(address)
                     : "memory");
    else
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
                     : "r"(address)
                     : "memory");
#else
    int down = lane_index() / 4;
    int across = lane_index() % 4;
    auto row_of = [&](int lane) { return shared + __shfl_sync(WHOLE_WARP, row, lane); };
    EACH (block, 4) {
        if (TRANSPOSE) {
            uint32_t low = reinterpret_cast<const uint16_t *>(row_of(8 * block + 2 * across))[down];
            uint32_t high =
                reinterpret_cast<const uint16_t *>(row_of(8 * block + 2 * across + 1))[down];
            r[block] = low | high << 16;
        } else {
            r[block] = reinterpret_cast<const uint32_t *>(row_of(8 * block + down))[across];
        }
    }
#endif
    return loaded;
}

template <typename T> DEVICE float dot_of_pairs(uint32_t a, uint32_t b)
{
    float2 x = unpack_pair<T>(a);
    float2 y = unpack_pair<T>(b);
    return x.x * y.x + x.y * y.y;
}

/* sums[16, 8] += a[16, 16] b^T, where b[8, 16] is two blocks side by side. */
template <typename T>
DEVICE void multiply_add(float (&sums)[4], const Operand &a, uint32_t b_left, uint32_t b_right)
{
    const uint32_t *r = a.blocks;
#if ARCHITECTURE >= 800
#define MMA(type)                                                                  \
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 "    \
                 "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
                 : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])      \
                 : "r"(r[0]), "r"(r[1]), "r"(r[2]), "r"(r[3]), "r"(b_left), "r"(b_right))
    if (std::is_same_v<T, __half>)
        MMA("f16");
    else
        MMA("bf16");
#undef MMA
#elif ARCHITECTURE >= 750
    EACH (half, 2)
        asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 "
                     "{%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
                     : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
                     : "r"(r[2 * half]), "r"(r[2 * half + 1]), "r"(half ? b_right : b_left));
#else
    int a_lanes = lane_index() / 4 * 4;
    int b_lanes = lane_index() % 4 * 8;
    auto fetch_both = [](uint32_t left, uint32_t right, int lane) {
        return __shfl_sync(WHOLE_WARP, (unsigned long long)right << 32 | left, lane);
    };
#pragma unroll 1
    for (int part = 0; part < 4; part++) {
        unsigned long long rows[2], columns[2];
        EACH (i, 2) {
            rows[i] = fetch_both(r[i], r[2 + i], a_lanes + part);
            columns[i] = fetch_both(b_left, b_right, b_lanes + 4 * i + part);
        }
        EACH (i, 4)
            sums[i] += dot_of_pairs<T>(uint32_t(rows[i / 2]), uint32_t(columns[i % 2])) +
                       dot_of_pairs<T>(rows[i / 2] >> 32, columns[i % 2] >> 32);
    }
#endif
}
