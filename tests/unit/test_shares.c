#include <math.h>
#include <stdio.h>

#include "scheduler/epoch/shares.h"
#include "unit.h"

enum {
    MOST = 64
};

/* One letter for each node's link, the machines first. */
static void shares_of(uint32_t machines, const char *letters, double *shares)
{
    char names[MOST][2] = {0};
    const char *links[MOST] = {0};
    uint64_t weights[MOST];
    uint32_t count = 0;
    for (; letters[count]; count++) {
        names[count][0] = letters[count];
        links[count] = names[count];
    }
    shares_for_links(machines, count - machines, links, weights);
    double total = 0;
    for (uint32_t i = 0; i < count; i++)
        total += (double)weights[i];
    for (uint32_t i = 0; i < count; i++)
        shares[i] = (double)weights[i] / total;
}

#define ASSERT_SHARES(machines, letters, parts, ...)                      \
    do {                                                                  \
        const double expected[] = {__VA_ARGS__};                          \
        double shares[MOST] = {0};                                        \
        shares_of(machines, letters, shares);                             \
        for (size_t i = 0; i < COUNT_OF(expected); i++)                   \
            assert_true(fabs(shares[i] - expected[i] / (parts)) < 1e-12); \
    } while (0)

static void test_every_link_carries_the_load_of_the_bound(void **state)
{
    (void)state;
    for (int n = 2; n <= 12; n++) {
        for (int k = 0; k <= n; k++) {
            char letters[MOST];
            double shares[MOST] = {0};
            snprintf(letters, (size_t)(n + k) + 1, "%.24s", "abcdefghijklmnopqrstuvwx");
            shares_of((uint32_t)n, letters, shares);
            double bound = 2.0 * n * (n - 1) / (n * n + k * n - 2 * k);
            for (int i = 0; i < n + k; i++) {
                double load = i < n ? 1 - shares[i] + (n - 1) * shares[i] : n * shares[i];
                assert_true(fabs(load - bound) < 1e-12);
            }
        }
    }
}

static void test_servers_beyond_one_for_each_machine_share_equally(void **state)
{
    (void)state;
    ASSERT_SHARES(2, "abcde", 3, 0, 0, 1, 1, 1);
    ASSERT_SHARES(1, "aab", 2, 0, 1, 1);
}

static void test_colocated_server_takes_its_machines_share(void **state)
{
    (void)state;
    ASSERT_SHARES(3, "abcaz", 10, 0, 2, 2, 2, 4);
    ASSERT_SHARES(2, "abaab", 4, 0, 0, 1, 1, 2);
}

static void test_servers_on_one_link_count_once(void **state)
{
    (void)state;
    ASSERT_SHARES(4, "abcdzzz", 18, 3, 3, 3, 3, 2, 2, 2);
    ASSERT_SHARES(4, "aaaaaa", 18, 3, 3, 3, 3, 3, 3);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_every_link_carries_the_load_of_the_bound),
        cmocka_unit_test(test_servers_beyond_one_for_each_machine_share_equally),
        cmocka_unit_test(test_colocated_server_takes_its_machines_share),
        cmocka_unit_test(test_servers_on_one_link_count_once),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
