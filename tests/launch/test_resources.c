/* Limits are read from folders laid out as the kernel lays out both versions of cgroups. */
#include <ftw.h>
#include <math.h>
#include <stdlib.h>

#include "common/base/files.h"
#include "common/base/resources.h"
#include "tests/unit/unit.h"

struct file {
    const char *folder, *name, *text;
};

static int remove_entry(const char *path, const struct stat *facts, int kind, struct FTW *place)
{
    (void)facts, (void)kind, (void)place;
    return remove(path);
}

/* The first file lists the process's groups. */
static struct cgroup_limits limits_with(const struct file *files)
{
    char mount[] = "/tmp/gradsum-cgroup-XXXXXX", path[PATH_MAX];
    struct error error;
    assert_non_null(mkdtemp(mount));
    for (const struct file *file = files; file->name; file++) {
        assert_false(path_join(path, mount, file->folder, &error) || folder_make(path, &error) ||
                     file_save(path, file->name, file->text, strlen(file->text), &error));
    }
    assert_false(path_join(path, mount, files->name, &error));
    struct cgroup_limits limits = cgroup_limits_read(path, mount);
    assert_int_equal(nftw(mount, remove_entry, 8, FTW_DEPTH), 0);
    return limits;
}

static void test_the_least_limit_of_a_group_and_its_parents_holds(void **state)
{
    (void)state;
    struct cgroup_limits limits = limits_with((struct file[]){
        {"", "listing", "0::/pod/container\n"},
        {"pod", "cpu.max", "250000 100000\n"},
        {"pod", "memory.max", "8589934592\n"},
        {"pod/container", "cpu.max", "max 100000\n"},
        {"pod/container", "memory.max", "1073741824\n"},
        {"neighbour", "memory.max", "4096\n"},
        {0},
    });
    assert_true(limits.cores == 2.5 && limits.memory_bytes == GIB);
}

static void test_a_version_1_container_is_mounted_as_the_root(void **state)
{
    (void)state;
    struct cgroup_limits limits = limits_with((struct file[]){
        {"", "listing", "4:memory:/docker/ab12\n2:cpu,cpuacct:/docker/ab12\n0::/\n"},
        {"cpu,cpuacct", "cpu.cfs_quota_us", "50000\n"},
        {"cpu,cpuacct", "cpu.cfs_period_us", "100000\n"},
        {"memory", "memory.limit_in_bytes", "536870912\n"},
        {0},
    });
    assert_true(limits.cores == 0.5 && limits.memory_bytes == 512 * MIB);
}

static void test_groups_without_limits_set_none(void **state)
{
    (void)state;
    struct cgroup_limits limits = limits_with((struct file[]){
        {"", "listing", "1:cpu:/\n0::/\n"},
        {"cpu", "cpu.cfs_quota_us", "-1\n"},
        {"cpu", "cpu.cfs_period_us", "100000\n"},
        {"", "memory.max", "max\n"},
        {0},
    });
    assert_true(isinf(limits.cores) && isinf(limits.memory_bytes));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_the_least_limit_of_a_group_and_its_parents_holds),
        cmocka_unit_test(test_a_version_1_container_is_mounted_as_the_root),
        cmocka_unit_test(test_groups_without_limits_set_none),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
