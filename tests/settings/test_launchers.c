/* What each launcher's variables make of a worker. */
#include "tests/settings/outcome.h"

#define SRUN(tasks, per_node)                                                                   \
    ("SLURM_STEP_NUM_TASKS=" tasks), ("SLURM_STEP_TASKS_PER_NODE=" per_node), "SLURM_PROCID=5", \
        "SLURM_NODEID=1", "SLURM_LOCALID=1", "SLURM_JOB_ID=77", "SLURM_STEP_NODELIST=n[08-11]"

static void test_a_launcher_s_ranks_place_a_worker(void **state)
{
    (void)state;
    struct settings slurm = accepted(ROLE_WORKER, ENVIRONMENT(SRUN("8", "4(x2)")));
    assert_memory_equal(
        ((int[]){slurm.machine, slurm.machine_count, slurm.local_rank, slurm.local_size}),
        ((int[]){1, 2, 1, 4}), 4 * sizeof(int));
    assert_int_equal(slurm.hosting, HOSTING_WORKER_0);

    struct settings next =
        accepted(ROLE_WORKER, ENVIRONMENT("SLURM_STEP_ID=1", SRUN("8", "4(x2)")));
    assert_int_not_equal(next.scheduler_port, slurm.scheduler_port);
    assert_string_not_equal(next.machine_key, slurm.machine_key);

    struct settings nested =
        accepted(ROLE_WORKER, ENVIRONMENT(SRUN("8", "4(x2)"), "TORCHELASTIC_RUN_ID=none", "RANK=4",
                                          "WORLD_SIZE=6", "LOCAL_RANK=0", "LOCAL_WORLD_SIZE=2",
                                          "GROUP_RANK=2", "MASTER_ADDR=first"));
    assert_int_equal(nested.machine, 2);
    assert_int_equal(nested.machine_count, 3);
    assert_string_equal(nested.scheduler_host, "first");
}

static void test_the_scheduler_is_on_the_first_of_slurm_s_nodes(void **state)
{
    (void)state;
    static char *const lists[][2] = {
        {"SLURM_STEP_NODELIST=gpu-[03-05,9],cpu1", "gpu-03"},
        {"SLURM_STEP_NODELIST=a.example,b[1-2]", "a.example"},
        {"SLURM_STEP_NODELIST=rack[2,4]n[01-16]-ib", "rack2n01-ib"},
        {"SLURM_STEP_NODELIST=cut[7", "cut7"},
    };
    for (size_t i = 0; i < COUNT_OF(lists); i++) {
        struct settings settings = accepted(ROLE_WORKER, ENVIRONMENT(lists[i][0], SRUN("8", "4")));
        assert_string_equal(settings.scheduler_host, lists[i][1]);
    }
}

static void test_stated_settings_come_before_a_launcher_s(void **state)
{
    (void)state;
    struct settings settings =
        accepted(ROLE_WORKER, ENVIRONMENT(SRUN("8", "4"), "GRADSUM_IGNORE_LAUNCHER=1"));
    assert_int_equal(settings.machine_count * settings.local_size, 1);
    settings = accepted(ROLE_WORKER, ENVIRONMENT(SRUN("8", "4"), TWO_MACHINES));
    assert_int_equal(settings.machine, 1);
    assert_int_equal(settings.hosting, HOSTING_DAEMON);
    settings = accepted(ROLE_WORKER, ENVIRONMENT(SRUN("8", "5,3"), "DMLC_NUM_WORKER=8"));
    assert_int_equal(settings.machine, 5);
    assert_int_equal(settings.local_size, 1);
    settings = accepted(ROLE_WORKER, ENVIRONMENT(SRUN("8", "4"), SCHEDULER, "DMLC_NUM_WORKER=3"));
    assert_int_equal(settings.machine, SETTING_UNSET);

    /* A batch script has these too, but is not a task among others. */
    settings = accepted(ROLE_WORKER, ENVIRONMENT("SLURM_PROCID=0", "SLURM_NTASKS=8"));
    assert_int_equal(settings.machine_count, 1);
}

static void test_a_launcher_s_layout_may_be_refused(void **state)
{
    (void)state;
    assert_one_mistake(ROLE_WORKER, ENVIRONMENT(SRUN("8", "4,2(x2)")), "8 processes unevenly");
    assert_one_mistake(ROLE_WORKER, ENVIRONMENT(SRUN("8", "0")), "is set as by srun, but");
    assert_contains(
        read_as(ROLE_WORKER, ENVIRONMENT(SRUN("8", "4"), "BYTEPS_LOCAL_SIZE=2")).error.message,
        "BYTEPS_LOCAL_SIZE is 2, but srun has started 4");
    assert_contains(
        read_as(ROLE_WORKER, ENVIRONMENT(SRUN("8", "4"), "DMLC_NUM_SERVER=1")).error.message,
        "DMLC_PS_ROOT_URI is not set");
}

/* Each launcher's variables for the last of 2 x 3 processes, and one for more of the caller's. */
#define ROW(local_size, ...)                     \
    {                                            \
        local_size,                              \
        {                                        \
            "", "MASTER_ADDR=first", __VA_ARGS__ \
        }                                        \
    }
static struct {
    int local_size;
    char *environment[10];
} rows[] = {
    ROW(3, "TORCHELASTIC_RUN_ID=x", "RANK=5", "WORLD_SIZE=6", "LOCAL_RANK=0", "LOCAL_WORLD_SIZE=3",
        "GROUP_RANK=1"),
    ROW(3, "CROSS_SIZE=2", "CROSS_RANK=1", "RANK=5", "WORLD_SIZE=6", "LOCAL_RANK=2",
        "LOCAL_SIZE=3"),
    ROW(3, "HOROVOD_RANK=5", "HOROVOD_SIZE=6", "HOROVOD_LOCAL_RANK=2", "HOROVOD_LOCAL_SIZE=3"),
    ROW(3, "OMPI_COMM_WORLD_RANK=5", "OMPI_COMM_WORLD_SIZE=6", "OMPI_COMM_WORLD_LOCAL_RANK=2",
        "OMPI_COMM_WORLD_LOCAL_SIZE=3", "PMIX_RANK=5"),
    ROW(3, "MV2_COMM_WORLD_RANK=5", "MV2_COMM_WORLD_SIZE=6", "MV2_COMM_WORLD_LOCAL_RANK=2",
        "MV2_COMM_WORLD_LOCAL_SIZE=3", "PMI_ID=5"),
    ROW(3, "PMI_RANK=5", "PMI_SIZE=6", "MPI_LOCALRANKID=2", "MPI_LOCALNRANKS=3"),
    ROW(3, "JSM_NAMESPACE_RANK=5", "JSM_NAMESPACE_SIZE=6", "JSM_NAMESPACE_LOCAL_RANK=2",
        "JSM_NAMESPACE_LOCAL_SIZE=3"),
    ROW(3, "PALS_RANKID=5", "PMI_SIZE=6", "PALS_LOCAL_RANKID=2", "PALS_LOCAL_SIZE=3",
        "PALS_NODEID=1"),
    ROW(3, "SLURM_STEP_NUM_TASKS=6", "SLURM_STEP_TASKS_PER_NODE=3(x2)", "SLURM_PROCID=5",
        "SLURM_LOCALID=2", "SLURM_NODEID=1", "PMI_RANK=5", "PMI_SIZE=6"),
    ROW(3, "RANK=5", "WORLD_SIZE=6", "LOCAL_WORLD_SIZE=3"),
    ROW(1, "FLUX_TASK_RANK=5", "FLUX_JOB_SIZE=6"),
    ROW(1, "PMI_RANK=5", "PMI_SIZE=6"),
    ROW(1, "PET_NODE_RANK=5", "PET_NNODES=6"),
    ROW(1, "RANK=5\r", "WORLD_SIZE= 6"),
};

static void test_every_launcher_forms_one_job(void **state)
{
    (void)state;
    for (size_t i = 0; i < COUNT_OF(rows); i++) {
        rows[i].environment[0] = "DMLC_ROLE=worker";
        struct settings settings = accepted(ROLE_WORKER, rows[i].environment);
        assert_int_equal(settings.local_size, rows[i].local_size);
        assert_int_equal(settings.machine_count * settings.local_size, 6);
        assert_int_equal(settings.machine * settings.local_size + settings.local_rank, 5);
        assert_string_equal(settings.scheduler_host, "first");
    }
}

static void test_no_leaked_variable_divides_a_launcher_s_job(void **state)
{
    (void)state;
    static char *const leaks[] = {"DMLC_WORKER_ID=0", "BYTEPS_LOCAL_RANK=0", "BYTEPS_GLOBAL_RANK=0",
                                  "DMLC_NUM_WORKER=1"};
    for (size_t i = 0; i < COUNT_OF(rows) * COUNT_OF(leaks); i++) {
        char **environment = rows[i / COUNT_OF(leaks)].environment;
        environment[0] = leaks[i % COUNT_OF(leaks)];
        assert_one_mistake(ROLE_WORKER, environment, environment[0]);
    }
}

static void test_no_launcher_of_one_process_divides_another_s_job(void **state)
{
    (void)state;
    static char *const inner[][3] = {
        {"TORCHELASTIC_RUN_ID=x", "RANK=0", "WORLD_SIZE=1"},
        {"TORCHELASTIC_RUN_ID=x", "", ""},
        {"HOROVOD_RANK=0", "HOROVOD_SIZE=1", ""},
        {"OMPI_COMM_WORLD_SIZE=1", "OMPI_COMM_WORLD_RANK=0", "PMIX_RANK=0"},
    };
#define NESTED inner[i][0], inner[i][1], inner[i][2], SRUN("8", "4")
    for (size_t i = 0; i < COUNT_OF(inner); i++) {
        accepted(ROLE_WORKER, ENVIRONMENT(inner[i][0], inner[i][1], inner[i][2]));
        assert_one_mistake(ROLE_WORKER, ENVIRONMENT(NESTED), "srun has started several");
        accepted(ROLE_WORKER, ENVIRONMENT(NESTED, "GRADSUM_IGNORE_LAUNCHER=1"));
        accepted(ROLE_WORKER, ENVIRONMENT(NESTED, SCHEDULER, "DMLC_NUM_WORKER=8"));
    }
}

static void test_pytorch_s_variables_count_where_they_tell_of_more_processes(void **state)
{
    (void)state;
    struct settings left_over =
        accepted(ROLE_WORKER, ENVIRONMENT(SRUN("8", "4"), "RANK=0", "WORLD_SIZE=1"));
    assert_int_equal(left_over.machine_count * left_over.local_size, 8);
    struct settings spawned = accepted(
        ROLE_WORKER, ENVIRONMENT(SRUN("8", "4"), "RANK=11", "WORLD_SIZE=16", "MASTER_ADDR=first"));
    assert_true(spawned.machine == 11 && spawned.machine_count == 16);
}

static void test_a_launcher_that_tells_too_little_is_refused_by_name(void **state)
{
    (void)state;
    assert_one_mistake(ROLE_WORKER, ENVIRONMENT("WORLD_SIZE=2"), "RANK is missing");
    assert_one_mistake(ROLE_WORKER, ENVIRONMENT("WORLD_SIZE=2", "RANK=0"), "set MASTER_ADDR");
    assert_one_mistake(ROLE_WORKER, ENVIRONMENT("WORLD_SIZE='2'", "RANK='0'"), "WORLD_SIZE takes");
    accepted(ROLE_WORKER, ENVIRONMENT("WORLD_SIZE=-1", "RANK=-1"));
    assert_one_mistake(ROLE_WORKER, ENVIRONMENT("PMIX_RANK=1"), "set DMLC_NUM_WORKER");
    assert_one_mistake(ROLE_WORKER, ENVIRONMENT("PMIX_RANK=1", "DMLC_NUM_WORKER=1"), "PMIX_RANK");
#define PMI_PORT "PMI_PORT=first:1", "PMI_ID=0", "MPI_LOCALRANKID=0", "MPI_LOCALNRANKS=2"
    assert_one_mistake(ROLE_WORKER, ENVIRONMENT(PMI_PORT), "set DMLC_NUM_WORKER");
    assert_one_mistake(ROLE_WORKER, ENVIRONMENT(PMI_PORT, "RANK=0", "WORLD_SIZE=1"), "PMI_ID");
    assert_int_equal(accepted(ROLE_WORKER, ENVIRONMENT(PMI_PORT, "DMLC_NUM_WORKER=1")).local_size,
                     2);
}

#define TORCHRUN                                                                                \
    "TORCHELASTIC_RUN_ID=none", "RANK=1", "WORLD_SIZE=2", "LOCAL_WORLD_SIZE=1", "GROUP_RANK=1", \
        "MASTER_ADDR=first", "MASTER_PORT=29500"

static void test_hosts_that_count_torchrun_s_restarts_differently_still_meet(void **state)
{
    (void)state;
    struct settings one =
        accepted(ROLE_WORKER, ENVIRONMENT(TORCHRUN, "TORCHELASTIC_RESTART_COUNT=0"));
    struct settings other =
        accepted(ROLE_WORKER, ENVIRONMENT(TORCHRUN, "TORCHELASTIC_RESTART_COUNT=1"));
    assert_int_equal(one.scheduler_port, other.scheduler_port);
    assert_string_equal(one.job_name, other.job_name);
    other = accepted(ROLE_WORKER, ENVIRONMENT("MASTER_PORT=29501", TORCHRUN));
    assert_string_not_equal(one.job_name, other.job_name);
}

static void test_a_launcher_inside_gradsum_run_is_heeded_and_one_around_it_is_not(void **state)
{
    (void)state;
#define GRADSUM_RUN \
    "GRADSUM_IGNORE_LAUNCHER=SLURM_STEP_NUM_TASKS,", "DMLC_NUM_WORKER=1", "DMLC_WORKER_ID=0"
    accepted(ROLE_WORKER, ENVIRONMENT(SRUN("8", "4"), GRADSUM_RUN));
    assert_one_mistake(ROLE_WORKER, ENVIRONMENT(SRUN("8", "4"), GRADSUM_RUN, TORCHRUN), "torchrun");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_a_launcher_s_ranks_place_a_worker),
        cmocka_unit_test(test_the_scheduler_is_on_the_first_of_slurm_s_nodes),
        cmocka_unit_test(test_stated_settings_come_before_a_launcher_s),
        cmocka_unit_test(test_a_launcher_s_layout_may_be_refused),
        cmocka_unit_test(test_every_launcher_forms_one_job),
        cmocka_unit_test(test_no_leaked_variable_divides_a_launcher_s_job),
        cmocka_unit_test(test_no_launcher_of_one_process_divides_another_s_job),
        cmocka_unit_test(test_pytorch_s_variables_count_where_they_tell_of_more_processes),
        cmocka_unit_test(test_a_launcher_that_tells_too_little_is_refused_by_name),
        cmocka_unit_test(test_hosts_that_count_torchrun_s_restarts_differently_still_meet),
        cmocka_unit_test(test_a_launcher_inside_gradsum_run_is_heeded_and_one_around_it_is_not),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
