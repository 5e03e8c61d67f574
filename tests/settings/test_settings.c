#include <stdio.h>

#include "common/settings/nccl_list.h"
#include "common/settings/settings_table.h"
#include "tests/settings/outcome.h"

static void test_no_variables_make_a_job_of_one(void **state)
{
    (void)state;
    struct settings settings = accepted(ROLE_WORKER, ENVIRONMENT("HOME=/"));
    assert_false(settings_distributed(&settings));
    assert_int_equal(settings.machine_count, 1);
    assert_int_equal(settings.machine, 0);
    assert_int_equal(settings.local_size, 1);
    assert_int_equal(settings.server_count, 0);
    assert_int_equal(settings.role, SETTING_UNSET);
    assert_int_equal(settings.global_rank, SETTING_UNSET);
    assert_true(settings.timeout == 30 && settings.heartbeat_interval == 1);
    assert_true(settings.join_timeout == 600 && settings.stall_timeout == 1800);
    assert_int_equal(settings.engine_threads, 0);
    assert_int_equal(settings.log_level, LOG_WARNING);
    assert_int_equal(settings.window_bytes, 0);
    assert_true(settings.pin);
}

static void test_a_byteps_worker_is_understood(void **state)
{
    (void)state;
    struct settings settings = accepted(
        ROLE_WORKER,
        ENVIRONMENT(TWO_MACHINES, "DMLC_ROLE=Worker", "DMLC_NUM_SERVER=3", "DMLC_WORKER_ID=1",
                    "BYTEPS_LOCAL_SIZE=8", "BYTEPS_LOCAL_RANK=7", "BYTEPS_PARTITION_BYTES=4M",
                    "DMLC_ENABLE_RDMA=zmq", "BYTEPS_ENABLE_ASYNC=0", "BYTEPS_ENABLE_IPC=1",
                    "BYTEPS_VISIBLE_CPU_CORES=1,4-5:20", "BYTEPS_NUMA_ON=0", "PS_VERBOSE=1"));
    assert_true(settings_distributed(&settings));
    assert_string_equal(settings.scheduler_host, "host0");
    assert_int_equal(settings.scheduler_port, 9000);
    assert_int_equal(settings.role, ROLE_WORKER);
    assert_int_equal(settings.server_count, 3);
    assert_int_equal(settings.machine, 1);
    assert_int_equal(settings.local_rank, 7);
    assert_int_equal(settings.partition_bytes, 4194304);
    assert_string_equal(settings.cores_by_rank, "1,4-5:20");
    assert_false(settings.pin);
    assert_int_equal(settings.log_level, LOG_INFO);
    assert_int_equal(accepted(ROLE_WORKER, ENVIRONMENT(TWO_MACHINES)).machine, SETTING_UNSET);
}

static void test_the_first_entry_wins_and_an_empty_one_unsets(void **state)
{
    (void)state;
    struct settings settings =
        accepted(ROLE_WORKER, ENVIRONMENT("GRADSUM_LANES=2", "GRADSUM_LANES=wrong",
                                          "GRADSUM_TIMEOUT=", "GRADSUM_TIMEOUT=5",
                                          "BYTEPS_KEY_HASH_FN=", "BYTEPS_KEY_HASH_FN=1"));
    assert_int_equal(settings.lanes, 2);
    assert_true(settings.timeout == 30);
}

static void test_heartbeats_follow_the_timeout_and_stay_on(void **state)
{
    (void)state;
    struct settings settings = accepted(ROLE_WORKER, ENVIRONMENT("PS_HEARTBEAT_TIMEOUT=2"));
    assert_true(settings.timeout == 2 && settings.heartbeat_interval == 0.5);
    settings = accepted(ROLE_WORKER, ENVIRONMENT("PS_HEARTBEAT_TIMEOUT=2", "GRADSUM_TIMEOUT=9"));
    assert_true(settings.timeout == 9);
    settings =
        accepted(ROLE_WORKER, ENVIRONMENT("PS_HEARTBEAT_TIMEOUT=0", "PS_HEARTBEAT_INTERVAL=0"));
    assert_true(settings.timeout == 30 && settings.heartbeat_interval == 1);
}

static void test_daemons_ignore_a_workers_ranks(void **state)
{
    (void)state;
    char *const *leaky = ENVIRONMENT(TWO_MACHINES, "DMLC_NUM_SERVER=1", "DMLC_WORKER_ID=7",
                                     "BYTEPS_LOCAL_RANK=x", "BYTEPS_LOCAL_SIZE=4");
    assert_int_equal(accepted(ROLE_SERVER, leaky).machine, SETTING_UNSET);
    assert_int_equal(accepted(ROLE_SCHEDULER, leaky).local_size, 1);
    assert_int_equal(accepted(ROLE_SERVER, ENVIRONMENT("DMLC_NUM_WORKER=1")).machine_count, 1);
}

static void test_a_wrong_value_is_named_once(void **state)
{
    (void)state;
    static char *const wrong[] = {
        "DMLC_NUM_WORKER=two",
        "DMLC_NUM_WORKER=0",
        "DMLC_NUM_WORKER=4294967298",
        "DMLC_NUM_SERVER=-1",
        "DMLC_PS_ROOT_PORT=65536",
        "DMLC_ROLE=master",
        "DMLC_WORKER_ID=2",
        "BYTEPS_LOCAL_RANK=1",
        "BYTEPS_LOCAL_SIZE=2",
        "BYTEPS_LOCAL_SIZE=2.0",
        "BYTEPS_GLOBAL_RANK=2",
        "BYTEPS_FORCE_DISTRIBUTED=2",
        "GRADSUM_TIMEOUT=0",
        "GRADSUM_TIMEOUT=nan",
        "PS_HEARTBEAT_TIMEOUT=5s",
        "PS_HEARTBEAT_INTERVAL=30",
        "GRADSUM_WINDOW_BYTES=8K",
        "GRADSUM_CHUNK_BYTES=8M",
        "BYTEPS_PARTITION_BYTES=4X",
        "BYTEPS_SCHEDULING_CREDIT=65",
        "BYTEPS_LOG_LEVEL=loud",
        "BYTEPS_CPU_BLACKLIST=1:2",
        "BYTEPS_CPU_BLACKLIST=3-1",
        "BYTEPS_CPU_BLACKLIST=1,",
        "BYTEPS_VISIBLE_CPU_CORES=1-",
        "BYTEPS_VISIBLE_CPU_CORES=0;1",
        "GRADSUM_RDMA_GID_INDEX=256",
        "DMLC_ENABLE_RDMA=ucx",
        "DMLC_ENABLE_UCX=1",
        "GRADSUM_MAX_STALENESS=0",
        "DMLC_GROUP_SIZE=2",
        "GRADSUM_SECRET= ",
        "GRADSUM_SECRET_FILE=/",
        "DMLC_ROLE=server",
    };
    for (size_t i = 0; i < COUNT_OF(wrong); i++) {
        char name[64];
        snprintf(name, sizeof name, "%.*s", (int)strcspn(wrong[i], "="), wrong[i]);
        assert_one_mistake(ROLE_WORKER, ENVIRONMENT(wrong[i], TWO_MACHINES), name);
    }

    char host[400];
    snprintf(host, sizeof host, "DMLC_NODE_HOST=%0256d", 0);
    assert_one_mistake(ROLE_WORKER, ENVIRONMENT(host), "up to 255 bytes");
}

static void test_an_incomplete_job_is_refused(void **state)
{
    (void)state;
    assert_one_mistake(ROLE_WORKER, ENVIRONMENT(SCHEDULER), "DMLC_NUM_WORKER is not set");
    assert_one_mistake(ROLE_SCHEDULER, ENVIRONMENT(SCHEDULER), "DMLC_NUM_WORKER is not set");
    assert_one_mistake(ROLE_WORKER, ENVIRONMENT("DMLC_PS_ROOT_URI=", TWO_MACHINES),
                       "DMLC_PS_ROOT_URI is not set");
    assert_one_mistake(ROLE_WORKER,
                       ENVIRONMENT(SCHEDULER, "DMLC_NUM_WORKER=1", "BYTEPS_FORCE_DISTRIBUTED=1"),
                       "needs a server");
    assert_one_mistake(ROLE_WORKER,
                       ENVIRONMENT("GRADSUM_WINDOW_BYTES=16K", "GRADSUM_CHUNK_BYTES=32K"),
                       "must not exceed");
}

static void test_mistakes_are_reported_together(void **state)
{
    (void)state;
    char secret[2 * MAX_SECRET_BYTES];
    snprintf(secret, sizeof secret, "GRADSUM_SECRET=hunter2%0*d", MAX_SECRET_BYTES, 0);
    struct outcome outcome = read_as(ROLE_WORKER, ENVIRONMENT("DMLC_NUM_WORKER=2", secret));
    assert_contains(outcome.error.message,
                    "3 settings are wrong:\n  GRADSUM_SECRET takes a secret");
    assert_contains(outcome.error.message, "\n  DMLC_PS_ROOT_URI is not set");
    assert_contains(outcome.error.message, "\n  DMLC_PS_ROOT_PORT is not set");
    assert_null(strstr(outcome.error.message, "hunter2"));
}

static void test_mistakes_that_do_not_fit_are_counted(void **state)
{
    (void)state;
    char entries[128][64];
    char *environment[COUNT_OF(entries)] = {0};
    for (size_t i = 0; settings_table[i].name; i++) {
        assert_true(i + 1 < COUNT_OF(entries));
        snprintf(entries[i], sizeof entries[i], "%s=wrong", settings_table[i].name);
        environment[i] = entries[i];
    }
    struct outcome outcome = read_as(ROLE_WORKER, environment);
    assert_string_equal(strrchr(outcome.error.message, ' '), " more");
}

static void test_other_variables_get_one_notice_a_machine(void **state)
{
    (void)state;
    char *const *environment =
        ENVIRONMENT("BYTEPS_LOCAL_RANK=1", "BYTEPS_LOCAL_RANK=0", "BYTEPS_LOCAL_SIZE=2",
                    "BYTEPS_LOG_HIDE_TIME=1", "BYTEPS_KEY_HASH_FN=1", "PS_RESEND=1", "PS_RESEND=2",
                    "GRADSUM_TIMOUT=3", "BYTEPS_WITHOUT_MXNET=1", "BYTEPS_NCCL_HOME=/opt",
                    "GRADSUM_BUILD=b", "GRADSUM_MODULE_PATH=m", "GRADSUM_TEST_X=1", "PS1=$");
    accepted(ROLE_WORKER, environment);
    struct outcome outcome = read_as(ROLE_WORKER, environment + 1);
    assert_int_equal(outcome.status, STATUS_OK);
    assert_string_equal(
        outcome.log,
        "gradsum: these BytePS settings have no effect here: BYTEPS_KEY_HASH_FN, PS_RESEND\n"
        "gradsum: these are not settings of this version; check their spelling: GRADSUM_TIMOUT\n");
}

static void test_a_launcher_learns_whether_the_local_size_was_given(void **state)
{
    (void)state;
    struct settings settings;
    struct error error;
    assert_int_equal(settings_read_for_launcher(&settings, ENVIRONMENT("HOME=/"), &error), 0);
    assert_int_equal(settings.local_size, SETTING_UNSET);
    assert_int_equal(
        settings_read_for_launcher(&settings, ENVIRONMENT("BYTEPS_LOCAL_SIZE=4"), &error), 0);
    assert_int_equal(settings.local_size, 4);
}

static void test_white_space_around_a_value_does_not_count(void **state)
{
    (void)state;
    struct settings settings = accepted(
        ROLE_WORKER, ENVIRONMENT("DMLC_PS_ROOT_URI= host0\r", "DMLC_PS_ROOT_PORT=9000\r\n",
                                 "DMLC_NUM_WORKER=\t2 ", "DMLC_ROLE=worker\r", "GRADSUM_LANES=\r"));
    assert_string_equal(settings.scheduler_host, "host0");
    assert_int_equal(settings.scheduler_port, 9000);
    assert_int_equal(settings.machine_count, 2);
}

static void test_true_and_false_stand_for_1_and_0(void **state)
{
    (void)state;
    struct settings on =
        accepted(ROLE_WORKER, ENVIRONMENT(TWO_MACHINES, "DMLC_WORKER_ID=0", "DMLC_ENABLE_RDMA=True",
                                          "GRADSUM_HOST_SCHEDULER=TRUE", "PS_VERBOSE=True"));
    assert_true(settings_require_rdma(&on) && settings_hosts_scheduler(&on) && on.verbosity == 1);
    struct settings off =
        accepted(ROLE_WORKER, ENVIRONMENT(TWO_MACHINES, "DMLC_ENABLE_RDMA=False",
                                          "BYTEPS_ENABLE_ASYNC=False", "BYTEPS_NUMA_ON=False"));
    assert_false(settings_allow_rdma(&off) || off.pin);
    assert_one_mistake(ROLE_WORKER, ENVIRONMENT("DMLC_ENABLE_UCX=True"), "is refused");
}

static void test_nccls_settings_count_where_ours_are_unset(void **state)
{
    (void)state;
#define NCCLS \
    "NCCL_IB_TC=106", "NCCL_IB_SL=3", "NCCL_IB_PKEY=1", "NCCL_IB_TIMEOUT=22", "NCCL_IB_DISABLE=1"
    struct settings nccls = accepted(ROLE_WORKER, ENVIRONMENT(NCCLS));
    assert_true(nccls.rdma_traffic_class == 106 && nccls.rdma_service_level == 3 &&
                nccls.rdma_pkey_index == 1);
    assert_float_equal(nccls.rdma_ack_timeout, 17.18, 0.01);
    assert_false(settings_allow_rdma(&nccls));

    struct settings ours =
        accepted(ROLE_WORKER, ENVIRONMENT(NCCLS, "GRADSUM_RDMA_TRAFFIC_CLASS=0",
                                          "GRADSUM_RDMA_ACK_TIMEOUT=1", "DMLC_ENABLE_RDMA=1"));
    assert_true(ours.rdma_traffic_class == 0 && ours.rdma_ack_timeout == 1 &&
                settings_require_rdma(&ours));

    struct settings odd = accepted(
        ROLE_WORKER, ENVIRONMENT("NCCL_IB_TC=-1", "NCCL_IB_SL=AUTO", "NCCL_IB_GID_INDEX=-1",
                                 "NCCL_IB_TIMEOUT=0", "NCCL_IB_DISABLE=maybe"));
    assert_true(odd.rdma_traffic_class == 0 && odd.rdma_service_level == 0 &&
                odd.rdma_ack_timeout == 1);
    assert_true(odd.nccl.gid_index == SETTING_UNSET && settings_allow_rdma(&odd) &&
                !settings_require_rdma(&odd));
}

static void test_nccls_lists_take_beginnings_whole_names_and_ports(void **state)
{
    (void)state;
    static const struct {
        const char *list, *name;
        int port;
        bool is_taken;
    } cases[] = {
        {"", "mlx5_0", 1, true},
        {"mlx5", "mlx5_10", 1, true},
        {"mlx5_1", "mlx5_10", 1, true},
        {"=mlx5_1", "mlx5_10", 1, false},
        {"=mlx5_0:1,mlx5_10:1", "mlx5_10", 1, true},
        {"mlx5_0:2", "mlx5_0", 1, false},
        {"^mlx5_1,mlx5_7", "mlx5_7", 1, false},
        {"^=mlx5_1,mlx5_7", "mlx5_10", 1, true},
        {"^docker, lo", "lo", 0, false},
        {"eth0,", "ib0", 0, false},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++)
        assert_int_equal(nccl_list_takes(cases[i].list, cases[i].name, cases[i].port),
                         cases[i].is_taken);
}

static void test_an_address_may_stand_in_brackets_but_has_no_port(void **state)
{
    (void)state;
    struct settings settings = accepted(
        ROLE_WORKER, ENVIRONMENT("DMLC_PS_ROOT_URI=[fd00::1]", "DMLC_NODE_HOST=::1", TWO_MACHINES));
    assert_string_equal(settings.scheduler_host, "fd00::1");
    assert_string_equal(settings.node_host, "::1");
    static char *const wrong[] = {"DMLC_PS_ROOT_URI=host0:9000", "DMLC_PS_ROOT_URI=[::1]:9000",
                                  "DMLC_PS_ROOT_URI=\"host0\"", "DMLC_PS_ROOT_URI=[]"};
    for (size_t i = 0; i < COUNT_OF(wrong); i++)
        assert_one_mistake(ROLE_WORKER, ENVIRONMENT(wrong[i], TWO_MACHINES), "name or address");
}

static void test_no_message_shows_a_control_character(void **state)
{
    (void)state;
    assert_one_mistake(ROLE_WORKER, ENVIRONMENT("GRADSUM_LANES=1\r\n\033[2J"), "not '1???[2J'");
    assert_contains(read_as(ROLE_WORKER, ENVIRONMENT("GRADSUM_\033=1")).log, "GRADSUM_?\n");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_no_variables_make_a_job_of_one),
        cmocka_unit_test(test_a_byteps_worker_is_understood),
        cmocka_unit_test(test_the_first_entry_wins_and_an_empty_one_unsets),
        cmocka_unit_test(test_heartbeats_follow_the_timeout_and_stay_on),
        cmocka_unit_test(test_daemons_ignore_a_workers_ranks),
        cmocka_unit_test(test_a_wrong_value_is_named_once),
        cmocka_unit_test(test_an_incomplete_job_is_refused),
        cmocka_unit_test(test_mistakes_are_reported_together),
        cmocka_unit_test(test_mistakes_that_do_not_fit_are_counted),
        cmocka_unit_test(test_other_variables_get_one_notice_a_machine),
        cmocka_unit_test(test_a_launcher_learns_whether_the_local_size_was_given),
        cmocka_unit_test(test_white_space_around_a_value_does_not_count),
        cmocka_unit_test(test_true_and_false_stand_for_1_and_0),
        cmocka_unit_test(test_nccls_settings_count_where_ours_are_unset),
        cmocka_unit_test(test_nccls_lists_take_beginnings_whole_names_and_ports),
        cmocka_unit_test(test_an_address_may_stand_in_brackets_but_has_no_port),
        cmocka_unit_test(test_no_message_shows_a_control_character),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
