#include <math.h>

#include "common/control/roster.h"
#include "unit.h"

enum {
    MOST = 32,
    MBIT = 125000,
};

static void assert_near(double found, double expected, double tolerance)
{
    if (!(fabs(found - expected) <= tolerance))
        fail_msg("%g is not %g", found, expected);
}

static void test_bound_is_that_of_the_formula(void **state)
{
    (void)state;
    const struct {
        uint32_t servers;
        uint64_t rates[8];
        double seconds;
    } cases[] = {
        {0, {4, 4, 4, 4}, 1.5 / 4},
        {4, {4, 4, 4, 4, 4, 4, 4, 1}, 24.0 / 90},
        {4, {4, 4, 4, 4, 1, 1, 1, 1}, 24.0 / 72},
        {1, {4, 4, 4, 4, 16}, 1.0 / 4},
        {0, {4, 4, 4, 2}, 1.0 / 2},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++)
        assert_near(shares_bound(&(struct cluster){4, cases[i].servers, cases[i].rates}),
                    cases[i].seconds, 1e-12);
}

static struct cluster draw_cluster(uint64_t *seed, uint64_t *rates)
{
    struct cluster cluster = {2 + draw(seed, 10), draw(seed, 12), rates};
    double fastest = draw(seed, 2) ? 400.0 * MBIT : 4e11;
    for (uint32_t i = 0; i < cluster_size(&cluster); i++)
        rates[i] = (uint64_t)(fastest * pow(100, -(draw(seed, 2) * draw(seed, 1000) / 1000.0)));
    return cluster;
}

static void test_weights_reach_the_bound_on_any_cluster(void **state)
{
    (void)state;
    for (uint64_t i = 0, seed = 1; i < 5000; i++) {
        uint64_t rates[MOST], weights[MOST];
        struct cluster cluster = draw_cluster(&seed, rates);
        shares_weigh(&cluster, weights);
        assert_near(shares_time(&cluster, weights) / shares_bound(&cluster), 1, 1e-3);
    }
}

static void test_caution_with_slow_servers_costs_little_and_never_loses_to_none(void **state)
{
    (void)state;
    for (uint64_t i = 0, seed = 1; i < 5000; i++) {
        uint64_t rates[MOST], planned[MOST], weights[MOST];
        struct cluster cluster = draw_cluster(&seed, rates);
        shares_discount(&cluster, planned);
        shares_weigh(&(struct cluster){cluster.machine_count, cluster.server_count, planned},
                     weights);
        double seconds = shares_time(&cluster, weights);
        assert_true(seconds <= 1.04 * shares_bound(&cluster));
        assert_true(seconds <=
                    1.001 * shares_bound(&(struct cluster){cluster.machine_count, 0, rates}));
    }
}

static void test_hopeless_server_gets_nothing(void **state)
{
    (void)state;
    const uint64_t rates[] = {4000, 4000, 4000, 4000, 1000, 40};
    uint64_t planned[COUNT_OF(rates)];
    shares_discount(&(struct cluster){4, 2, rates}, planned);
    assert_in_range(planned[4], 900, 1000);
    assert_int_equal(planned[5], 0);
}

static void test_pair_loads_no_link_more_than_seven_sixths_at_four_and_four(void **state)
{
    (void)state;
    const uint64_t rates[] = {MBIT, MBIT, MBIT, MBIT, MBIT, MBIT, MBIT, MBIT};
    struct paired_parts parts = shares_paired(&(struct cluster){4, 4, rates});
    double gathered = (double)parts.gathered / PAIRED_WHOLE,
           summed = (double)parts.summed / PAIRED_WHOLE;
    assert_near(1.5 + summed / 4 - gathered / 2, 7.0 / 6, 0.001); /* out of a machine */
    assert_near(1.5 - summed / 2, 7.0 / 6, 0.001);
    assert_int_equal(shares_paired(&(struct cluster){4, 0, rates}).gathered, 0);
}

/* Each server's letter is the machine whose link it is on, from 'a', or 'z' for a spare link. */
static void assert_shares(uint32_t machines, const char *servers, double whole, const double *parts)
{
    Gs__Node nodes[MOST], *pointers[MOST];
    Gs__Geometry geometry = GS__GEOMETRY__INIT;
    geometry.window_bytes = geometry.chunk_bytes = geometry.partition_bytes =
        geometry.device_partition_bytes = KIB;
    geometry.credit = geometry.lanes_per_order = 1;
    Gs__Roster message = GS__ROSTER__INIT;
    message.machine_count = machines;
    message.local_size = 1;
    message.geometry = &geometry;
    message.nodes = pointers;
    message.n_nodes = machines + strlen(servers);
    for (uint32_t i = 0; i < message.n_nodes; i++) {
        gs__node__init(pointers[i] = &nodes[i]);
        nodes[i].chunk_bytes = KIB;
        nodes[i].colocated =
            i < machines || servers[i - machines] == 'z' ? 0 : servers[i - machines] - 'a' + 1;
        nodes[i].rate = nodes[i].colocated ? 0 : MBIT;
    }
    struct roster *roster = NULL;
    struct error error;
    double shares[MOST] = {0};
    assert_int_equal(roster_read(&message, 0, &roster, &error), STATUS_OK);
    for (uint32_t i = 0; i < roster->reducer_count; i++)
        shares[roster->reducers[i].node] =
            (double)roster->reducers[i].weight / (double)roster->total_weight;
    for (uint32_t i = 0; i < message.n_nodes; i++)
        assert_near(shares[i], parts[i] / whole, 1e-5);
    roster_free(roster);
}

static void test_servers_beyond_one_for_each_machine_share_equally(void **state)
{
    (void)state;
    assert_shares(2, "zzz", 3, (const double[]){0, 0, 1, 1, 1});
    assert_shares(3, "zzzz", 4, (const double[]){0, 0, 0, 1, 1, 1, 1});
    assert_shares(1, "zz", 2, (const double[]){0, 1, 1});
}

static void test_colocated_server_takes_its_machines_share(void **state)
{
    (void)state;
    assert_shares(3, "az", 10, (const double[]){0, 2, 2, 2, 4});
    assert_shares(2, "aab", 4, (const double[]){0, 0, 1, 1, 2});
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_bound_is_that_of_the_formula),
        cmocka_unit_test(test_weights_reach_the_bound_on_any_cluster),
        cmocka_unit_test(test_caution_with_slow_servers_costs_little_and_never_loses_to_none),
        cmocka_unit_test(test_hopeless_server_gets_nothing),
        cmocka_unit_test(test_pair_loads_no_link_more_than_seven_sixths_at_four_and_four),
        cmocka_unit_test(test_servers_beyond_one_for_each_machine_share_equally),
        cmocka_unit_test(test_colocated_server_takes_its_machines_share),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
