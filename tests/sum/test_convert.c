#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "common/sum/sum.h"

static void test_integers_keep_their_value_through_i64(void **state)
{
    (void)state;
    const int32_t words[] = {INT32_MIN, -1, INT32_MAX};
    const uint8_t bytes[] = {0, 128, 255};
    int64_t wide[3];
    int32_t words_back[3];
    uint8_t bytes_back[3];

    sum_convert(wide, DTYPE_I64, words, DTYPE_I32, 3);
    assert_true(wide[0] == INT32_MIN && wide[1] == -1 && wide[2] == INT32_MAX);
    sum_convert(words_back, DTYPE_I32, wide, DTYPE_I64, 3);
    assert_memory_equal(words_back, words, sizeof words);

    sum_convert(wide, DTYPE_I64, bytes, DTYPE_U8, 3);
    assert_true(wide[0] == 0 && wide[1] == 128 && wide[2] == 255);
    sum_convert(bytes_back, DTYPE_U8, wide, DTYPE_I64, 3);
    assert_memory_equal(bytes_back, bytes, sizeof bytes);
}

static void test_equal_types_are_copied_bit_for_bit(void **state)
{
    (void)state;
    const uint16_t odd_nans[] = {0x7c01, 0xffff, 0x7e01};
    uint16_t copy[3] = {0};
    sum_convert(copy, DTYPE_F16, odd_nans, DTYPE_F16, 2);
    assert_true(copy[0] == 0x7c01 && copy[1] == 0xffff && copy[2] == 0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_integers_keep_their_value_through_i64),
        cmocka_unit_test(test_equal_types_are_copied_bit_for_bit),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
