/* The tokenizer's fast parts against slow and plain ways to the same answers. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <string.h>
#include <utf8proc.h>

#include <cmocka.h>

#include "worker/apps/bert/model/random.h"
#include "worker/apps/bert/text/characters.h"
#include "worker/apps/bert/text/trie.h"

enum {
    STRINGS = 2000,
    LONGEST = 5,
};

static size_t slow_valid_length(const uint8_t *text, size_t length)
{
    int32_t code;
    size_t at = 0;
    for (ssize_t size; (size = utf8proc_iterate(text + at, (ssize_t)(length - at), &code)) > 0;)
        at += (size_t)size;
    return at;
}

/* Any four bytes from the edges of UTF-8's ranges, anywhere in a vector and at the text's end. */
static void test_utf8_is_judged_as_by_utf8proc(void **state)
{
    (void)state;
    static const uint8_t edges[] = {0x00, 0x7f, 0x80, 0x8f, 0x90, 0x9f, 0xa0, 0xbf, 0xc0, 0xc1,
                                    0xc2, 0xdf, 0xe0, 0xe1, 0xed, 0xef, 0xf0, 0xf3, 0xf4, 0xf5};
    const size_t count = COUNT_OF(edges);
    for (size_t number = 0; number < count * count * count * count; number++) {
        uint8_t text[64];
        size_t start = random_at(1, number) % 40, length = start + 4 + number % 3 * 10;
        memset(text, 'a', sizeof text);
        for (size_t i = 0, left = number; i < 4; i++, left /= count)
            text[start + i] = edges[left % count];
        assert_int_equal(utf8_valid_length((const char *)text, length),
                         slow_valid_length(text, length));
    }
}

/* Each byte is one of a few, or now and then any, so strings share beginnings and repeat. */
static size_t draw_string(uint64_t key, char *text)
{
    size_t length = random_at(key, 0) % (LONGEST + 2);
    for (size_t i = 0; i < length; i++) {
        uint64_t draw = random_at(key, i + 1);
        text[i] = (char)(draw % 8 ? draw / 8 % 4 * 85 : draw / 8);
    }
    return length;
}

static struct trie_match slow_longest(const struct trie_strings *strings, const char *text,
                                      size_t length)
{
    struct trie_match match = {TRIE_NONE, 0};
    for (uint32_t i = 0; i < strings->count; i++) {
        size_t size = strings->starts[i + 1] - strings->starts[i] - 1;
        if (size >= max_u64(1, match.length) && size <= min_u64(length, strings->longest) &&
            memcmp(strings->text + strings->starts[i], text, size) == 0)
            match = (struct trie_match){i, size};
    }
    return match;
}

static void test_a_trie_finds_the_longest_string_and_the_last_of_equals(void **state)
{
    (void)state;
    char all[STRINGS * (LONGEST + 2)], text[LONGEST + 1];
    uint32_t starts[STRINGS + 1] = {0};
    for (uint32_t i = 0; i < STRINGS; i++)
        starts[i + 1] = starts[i] + (uint32_t)draw_string(random_at(2, i), all + starts[i]) + 1;
    const struct trie_strings strings = {all, starts, STRINGS, LONGEST};
    struct trie trie;
    struct error error;
    assert_int_equal(trie_build(&trie, &strings, &error), STATUS_OK);
    for (uint32_t i = 0; i < 2 * STRINGS; i++) {
        size_t length = draw_string(random_at(2, i), text);
        struct trie_match found = trie_longest(&trie, TRIE_ROOT, text, length);
        struct trie_match expected = slow_longest(&strings, text, length);
        assert_int_equal(found.string, expected.string);
        assert_int_equal(found.length, expected.length);
    }
    trie_free(&trie);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_utf8_is_judged_as_by_utf8proc),
        cmocka_unit_test(test_a_trie_finds_the_longest_string_and_the_last_of_equals),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
