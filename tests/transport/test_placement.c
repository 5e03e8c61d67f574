/* Threads and pages go where they are asked to. */
#include <linux/mempolicy.h>
#include <semaphore.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "common/base/pages.h"
#include "common/net/loop.h"
#include "tests/unit/unit.h"

static cpu_set_t seen;
static sem_t has_looked;

static void look_at_cores(struct task *task)
{
    (void)task;
    sched_getaffinity(0, sizeof seen, &seen);
    sem_post(&has_looked);
}

static void test_a_bound_loop_runs_on_its_cores_and_its_starter_where_it_did(void **state)
{
    (void)state;
    struct loop *loop = NULL;
    struct error error;
    cpu_set_t before, after, one = {0};
    sched_getaffinity(0, sizeof before, &before);
    CPU_SET(sched_getcpu(), &one);
    sem_init(&has_looked, 0, 0);
    assert_int_equal(loop_create(&loop, &error), STATUS_OK);
    loop_bind(loop, &one);
    loop_post(loop, &(struct task){.run = look_at_cores});
    assert_int_equal(loop_start(loop, &error), STATUS_OK);
    sem_wait(&has_looked);
    loop_stop(loop);
    loop_destroy(loop);
    sched_getaffinity(0, sizeof after, &after);
    assert_true(CPU_EQUAL(&seen, &one) && CPU_EQUAL(&after, &before));
}

static void test_dense_pages_start_on_a_huge_one_and_prefer_their_node(void **state)
{
    (void)state;
    const size_t bytes = 5 * MIB + 1;
    char *memory = pages_map_dense(bytes);
    assert_int_equal((uintptr_t)memory % (2 * MIB), 0);
    memset(memory, 1, bytes);
    int node = 0, policy = 0;
    unsigned long nodes[16] = {0};
    if (syscall(SYS_get_mempolicy, &node, NULL, 0UL, memory, MPOL_F_ADDR | MPOL_F_NODE) != 0) {
        print_message("this system has no NUMA policies, or refuses them\n");
        skip();
    }
    pages_prefer_node(memory, bytes, node);
    syscall(SYS_get_mempolicy, &policy, nodes, 8 * sizeof nodes, memory + bytes - 1, MPOL_F_ADDR);
    assert_true(policy == MPOL_PREFERRED && nodes[0] == 1UL << node);
    pages_unmap(memory, bytes);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_a_bound_loop_runs_on_its_cores_and_its_starter_where_it_did),
        cmocka_unit_test(test_dense_pages_start_on_a_huge_one_and_prefer_their_node),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
