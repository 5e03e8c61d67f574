#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "worker/daemon/pinning.h"

/* Two sockets of 8 cores, whose second threads are CPUs 16 to 31. */
#define SOCKET_0 "0-7,16-23"
#define SOCKET_1 "8-15,24-31"

static int load_topology(void **state)
{
    hwloc_topology_t topology = NULL;
    int failed = hwloc_topology_init(&topology) ||
                 hwloc_topology_set_synthetic(topology, "pack:2 core:8 pu:2(indexes=2*16:1*2)") ||
                 hwloc_topology_load(topology);
    *state = topology;
    return failed;
}

static int free_topology(void **state)
{
    hwloc_topology_destroy(*state);
    return 0;
}

/* Each row holds a process's near CPUs, and those that it must get. */
static void check_division(hwloc_topology_t topology, const char *rows[][2], int count)
{
    hwloc_cpuset_t near[MAX_LOCAL_SIZE];
    for (int i = 0; i < count; i++) {
        near[i] = hwloc_bitmap_alloc();
        hwloc_bitmap_list_sscanf(near[i], rows[i][0]);
    }
    hwloc_cpuset_t result = hwloc_bitmap_alloc();
    for (int i = 0; i < count; i++) {
        char list[64];
        pinning_divide(topology, near, count, i, result);
        hwloc_bitmap_list_snprintf(list, sizeof list, result);
        assert_string_equal(list, rows[i][1]);
    }
    hwloc_bitmap_free(result);
    for (int i = 0; i < count; i++)
        hwloc_bitmap_free(near[i]);
}

static void test_neighbours_divide_the_whole_cores_beside_their_gpus(void **state)
{
    const char *rows[][2] = {
        {SOCKET_1, "8-10,24-26"}, {SOCKET_0, "0-3,16-19"},   {SOCKET_1, "11-13,27-29"},
        {SOCKET_0, "4-7,20-23"},  {SOCKET_1, "14-15,30-31"},
    };
    check_division(*state, rows, COUNT_OF(rows));
}

static void test_forbidden_cpus_stay_unused(void **state)
{
    const char *rows[][2] = {{"2-5,18", "2-3,18"}, {"2-5,18", "4-5"}};
    check_division(*state, rows, COUNT_OF(rows));
}

static void test_too_few_cores_are_shared(void **state)
{
    const char *rows[][2] = {{"0-2,16-18", "0-2,16-18"}, {"0-2,16-18", "0-2,16-18"}};
    check_division(*state, rows, COUNT_OF(rows));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_neighbours_divide_the_whole_cores_beside_their_gpus),
        cmocka_unit_test(test_forbidden_cpus_stay_unused),
        cmocka_unit_test(test_too_few_cores_are_shared),
    };
    return cmocka_run_group_tests(tests, load_topology, free_topology);
}
