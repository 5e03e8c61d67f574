/* What Soft-RoCE cannot show: native InfiniBand, other GID tables, and ports of several speeds. The
 * ibv_* calls are replaced at link time by ones that answer from `host`. */
#include <arpa/inet.h>
#include <errno.h>
#include <ftw.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "common/net/verbs/queue_pair.h"
#include "tests/unit/unit.h"

enum {
    DEVICES = 4,
    GIDS = 8,
    EDR = 100, /* Gbit/s */
    QDR = 40,
};

struct gid {
    const char *address; /* NULL for a hole in the table */
    enum ibv_gid_type type;
};

struct device {
    struct ibv_device verbs;
    struct ibv_context context;
    struct ibv_port_attr port;
    uint32_t vendor;
    struct gid gids[GIDS];
};

static struct host {
    struct device devices[DEVICES];
    struct ibv_device *list[DEVICES + 1];
    size_t count;
    struct ibv_qp qp;
    struct ibv_qp_attr initial, ready_to_receive;
    struct verbs_offer own;
    uint8_t peers_flags;
    char sysfs[32];
    struct settings settings;
    struct ports all, chosen;
    struct error error;
} host;

static struct ibv_device **list_devices(int *count)
{
    (void)count;
    return host.list;
}

static void free_list(struct ibv_device **list)
{
    assert_ptr_equal(list, host.list);
}

static struct ibv_context *open_device(struct ibv_device *device)
{
    return &CONTAINER_OF(device, struct device, verbs)->context;
}

static int close_device(struct ibv_context *context)
{
    return !context;
}

static int query_device(struct ibv_context *context, struct ibv_device_attr *attributes)
{
    attributes->phys_port_cnt = 1;
    attributes->vendor_id = CONTAINER_OF(context, struct device, context)->vendor;
    return 0;
}

static int query_port(struct ibv_context *context, uint8_t number,
                      struct _compat_ibv_port_attr *attributes)
{
    *(struct ibv_port_attr *)attributes = CONTAINER_OF(context, struct device, context)->port;
    return number != 1;
}

static int query_gid(struct ibv_context *context, uint32_t port, uint32_t index,
                     struct ibv_gid_entry *entry, uint32_t flags, size_t size)
{
    (void)flags, (void)size;
    const struct gid *gid = &CONTAINER_OF(context, struct device, context)->gids[index];
    *entry = (struct ibv_gid_entry){.gid_index = index, .port_num = port, .gid_type = gid->type};
    return gid->address && inet_pton(AF_INET6, gid->address, entry->gid.raw) == 1 ? 0 : ENODATA;
}

/* Like some real devices, it sends little inline. */
static struct ibv_qp *create_qp(struct ibv_pd *domain, struct ibv_qp_init_attr *attributes)
{
    (void)domain;
    return attributes->cap.max_inline_data <= 96 ? &host.qp : NULL;
}

static int modify_qp(struct ibv_qp *qp, struct ibv_qp_attr *attributes, int mask)
{
    if (mask & IBV_QP_PKEY_INDEX)
        host.initial = *attributes;
    if (mask & IBV_QP_AV)
        host.ready_to_receive = *attributes;
    return qp != &host.qp;
}

static const struct ibv wrapped = {
    .ibv_get_device_list = list_devices,
    .ibv_free_device_list = free_list,
    .ibv_open_device = open_device,
    .ibv_close_device = close_device,
    .ibv_query_device = query_device,
    .ibv_query_port = query_port,
    ._ibv_query_gid_ex = query_gid,
    .ibv_create_qp = create_qp,
    .ibv_modify_qp = modify_qp,
};

enum status __wrap_ibv_load(struct ibv *ibv, struct error *error);
enum status __wrap_ibv_load(struct ibv *ibv, struct error *error)
{
    (void)error;
    *ibv = wrapped;
    return STATUS_OK;
}

static int set_up(void **state)
{
    (void)state;
    memset(&host, 0, sizeof host);
    strcpy(host.sysfs, "/tmp/gradsum-sysfs-XXXXXX");
    assert_non_null(mkdtemp(host.sysfs));
    return settings_read(&host.settings, ROLE_WORKER, (char *[]){NULL}, &host.error);
}

static int remove_entry(const char *path, const struct stat *status, int kind, struct FTW *place)
{
    (void)status, (void)kind, (void)place;
    return remove(path);
}

static int tear_down(void **state)
{
    (void)state;
    return nftw(host.sysfs, remove_entry, 8, FTW_DEPTH | FTW_PHYS);
}

static void write_to_sysfs(const struct ibv_device *device, const char *name, int number,
                           const char *rest)
{
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%s", device->ibdev_path, name);
    FILE *file = fopen(path, "we");
    assert_true(file && fprintf(file, "%d%s\n", number, rest) > 0 && fclose(file) == 0);
}

static void add_to_sysfs(struct ibv_device *device, int gigabits)
{
    static const char *const folders[] = {"", "/ports", "/ports/1", "/device"};
    char path[PATH_MAX];
    snprintf(device->ibdev_path, sizeof device->ibdev_path, "%s/%zu", host.sysfs, host.count);
    for (size_t i = 0; i < COUNT_OF(folders); i++) {
        snprintf(path, sizeof path, "%s%s", device->ibdev_path, folders[i]);
        assert_int_equal(mkdir(path, 0700), 0);
    }
    write_to_sysfs(device, "ports/1/rate", gigabits, " Gb/sec (4X)");
}

static struct device *add_device(const char *name, uint8_t link_layer, int gigabits)
{
    struct device *device = &host.devices[host.count];
    host.list[host.count++] = &device->verbs;
    snprintf(device->verbs.name, sizeof device->verbs.name, "%s", name);
    device->verbs.transport_type = IBV_TRANSPORT_IB;
    add_to_sysfs(&device->verbs, gigabits);
    device->port = (struct ibv_port_attr){
        .state = IBV_PORT_ACTIVE,
        .active_mtu = IBV_MTU_4096,
        .gid_tbl_len = GIDS,
        .lid = link_layer == IBV_LINK_LAYER_INFINIBAND ? 7 : 0,
        .link_layer = link_layer,
    };
    device->gids[0] = link_layer == IBV_LINK_LAYER_INFINIBAND
                          ? (struct gid){"fe80::7", IBV_GID_TYPE_IB}
                          : (struct gid){"::ffff:10.1.0.1", IBV_GID_TYPE_ROCE_V2};
    return device;
}

/* The chosen ports' names, or the error. */
static const char *choose(const char *address)
{
    static char names[256];
    if (ports_find(&host.all, &host.settings, address, &host.error) != STATUS_OK ||
        ports_choose(&host.all, &host.settings, &(struct gpu_paths){0}, &host.chosen,
                     &host.error) != STATUS_OK)
        return host.error.message;
    for (uint32_t i = 0, used = 0; i < host.chosen.count; i++)
        used += snprintf(names + used, sizeof names - used, "%s%s", i ? " " : "",
                         host.chosen.items[i].name);
    return names;
}

static enum status connect_to(const char *gid, uint16_t lid)
{
    static struct fabric fabric = {.settings = &host.settings};
    struct nic nic = {&wrapped, host.chosen.items, &fabric, .context = &host.devices[0].context,
                      .limits = {.max_qp_wr = 1024, .max_sge = 4}};
    struct verbs_offer peers = {.lid = lid,
                                .mtu = IBV_MTU_2048,
                                .flags = host.peers_flags | (lid ? VERBS_IS_INFINIBAND : 0)};
    struct queue_pair pair;
    inet_pton(AF_INET6, gid, peers.gid);
    TRY(queue_pair_open(&pair, &nic, &(struct ibv_cq){.cqe = 1024}, &host.own, &host.error));
    assert_int_equal(pair.inline_bytes, 64);
    assert_int_equal(host.own.lid, host.devices[0].port.lid);
    return queue_pair_connect(&pair, &peers, &host.error);
}

static void test_infiniband_goes_by_lid_within_a_subnet_and_by_gid_beyond(void **state)
{
    (void)state;
    const struct ibv_ah_attr *path = &host.ready_to_receive.ah_attr;
    add_device("mlx5_0", IBV_LINK_LAYER_INFINIBAND, EDR);
    host.settings.rdma_service_level = 3;
    assert_string_equal(choose("10.0.0.7"), "mlx5_0:1");
    assert_int_equal(host.chosen.items[0].gigabits, 100);
    assert_int_equal(connect_to("fe80::9", 9), STATUS_OK);
    assert_true(!path->is_global && path->dlid == 9 && path->sl == 3 && path->port_num == 1);
    assert_int_equal(host.ready_to_receive.path_mtu, IBV_MTU_2048);

    assert_int_equal(connect_to("fec0:0:0:1::9", 9), STATUS_OK);
    assert_true(path->is_global && path->grh.dgid.raw[15] == 9);
    assert_int_equal(connect_to("::ffff:10.0.0.9", 0), STATUS_SETTING);
    assert_non_null(strstr(host.error.message, "one uses InfiniBand and the other RoCE"));
}

static void test_roce_finds_the_nodes_v2_gid_wherever_it_lies(void **state)
{
    (void)state;
    struct gid gids[GIDS] = {
        {"::ffff:10.0.0.7", IBV_GID_TYPE_ROCE_V2}, {"::ffff:10.0.0.7", IBV_GID_TYPE_ROCE_V1},
        {"::ffff:10.9.9.9", IBV_GID_TYPE_ROCE_V2}, {"fe80::1", IBV_GID_TYPE_ROCE_V1},
        {"fe80::1", IBV_GID_TYPE_ROCE_V2},         {"2001:db8::7", IBV_GID_TYPE_ROCE_V2},
    };
    struct device *device = add_device("mlx5_0", IBV_LINK_LAYER_ETHERNET, EDR);
    const struct ibv_ah_attr *path = &host.ready_to_receive.ah_attr;
    host.settings.rdma_traffic_class = 104;
    uint64_t seed = 1;
    for (int round = 0; round < 200; round++) {
        uint32_t one = draw(&seed, GIDS), other = draw(&seed, GIDS);
        struct gid swapped = gids[one];
        gids[one] = gids[other];
        gids[other] = swapped;
        memcpy(device->gids, gids, sizeof gids);

        static const char *const cases[][2] = {
            {"10.0.0.7", "::ffff:10.0.0.7"}, {"2001:db8::7", "2001:db8::7"}, {"", "::ffff:10."}};
        const char *const *each = cases[round % COUNT_OF(cases)];
        assert_string_equal(choose(each[0]), "mlx5_0:1");
        assert_int_equal(connect_to("::ffff:10.0.0.9", 0), STATUS_OK);
        assert_true(path->is_global && path->grh.hop_limit > 1 && path->grh.traffic_class == 104);
        assert_int_equal(gids[path->grh.sgid_index].type, IBV_GID_TYPE_ROCE_V2);
        const char *address = gids[path->grh.sgid_index].address;
        assert_true(address && strstr(address, each[1]));
    }
}

static void test_a_gid_can_be_named_where_none_would_be_chosen(void **state)
{
    (void)state;
    struct device *device = add_device("mlx4_0", IBV_LINK_LAYER_ETHERNET, QDR);
    device->gids[0] = (struct gid){"fe80::1", IBV_GID_TYPE_ROCE_V2};
    device->gids[2] = (struct gid){"::ffff:10.0.0.7", IBV_GID_TYPE_ROCE_V1};
    assert_non_null(strstr(choose("10.0.0.7"), "no RoCE v2 address"));
    host.settings.rdma_gid_index = 1;
    assert_non_null(strstr(choose("10.0.0.7"), "it has no GID 1"));
    host.settings.rdma_gid_index = 2;
    assert_string_equal(choose("10.0.0.7"), "mlx4_0:1");
    assert_int_equal(host.chosen.items[0].gid_index, 2);
}

static void test_the_fastest_ports_of_one_kind_are_chosen_unless_others_are_named(void **state)
{
    (void)state;
    add_device("mlx5_10", IBV_LINK_LAYER_INFINIBAND, EDR);
    add_device("mlx5_0", IBV_LINK_LAYER_ETHERNET, EDR);
    add_device("mlx5_2", IBV_LINK_LAYER_INFINIBAND, EDR);
    add_device("mlx5_1", IBV_LINK_LAYER_INFINIBAND, QDR);
    assert_string_equal(choose("10.1.0.1"), "mlx5_2:1 mlx5_10:1");
    snprintf(host.settings.rdma_devices, SETTING_TEXT_SIZE, "mlx5_1,mlx5_10:1");
    assert_string_equal(choose(""), "mlx5_1:1 mlx5_10:1");
    snprintf(host.settings.rdma_devices, SETTING_TEXT_SIZE, "mlx5_1,mlx5");
    assert_non_null(strstr(choose(""), "has no RDMA device 'mlx5'"));
}

static void test_a_port_that_requires_a_grh_gets_one_from_both_ends(void **state)
{
    (void)state;
    struct device *device = add_device("mlx5_0", IBV_LINK_LAYER_INFINIBAND, EDR);
    for (int end = 0; end < 2; end++) {
        device->port.flags = end == 0 ? IBV_QPF_GRH_REQUIRED : 0;
        host.peers_flags = end == 1 ? VERBS_NEEDS_GRH : 0;
        choose("");
        assert_int_equal(connect_to("fe80::9", 9), STATUS_OK);
        assert_true(host.ready_to_receive.ah_attr.is_global);
        assert_int_equal(host.own.flags & VERBS_NEEDS_GRH, end == 0 ? VERBS_NEEDS_GRH : 0);
    }
}

static void test_infiniband_takes_the_partition_key_and_ignores_nccls_gid(void **state)
{
    (void)state;
    struct device *device = add_device("mlx5_0", IBV_LINK_LAYER_INFINIBAND, EDR);
    device->gids[3] = (struct gid){"fe80::8", IBV_GID_TYPE_IB};
    host.settings.rdma_pkey_index = 2;
    host.settings.nccl.gid_index = 3;
    choose("");
    assert_int_equal(connect_to("fe80::9", 9), STATUS_OK);
    assert_true(host.initial.pkey_index == 2 && host.chosen.items[0].gid_index == 0);

    device->port.state = IBV_PORT_DOWN;
    assert_int_not_equal(connect_to("fe80::9", 9), STATUS_OK);
    assert_string_equal(host.error.message, "its port mlx5_0:1 is down");
}

static void test_roce_takes_nccls_gid_where_it_has_one(void **state)
{
    (void)state;
    struct device *device = add_device("mlx5_0", IBV_LINK_LAYER_ETHERNET, EDR);
    device->gids[3] = (struct gid){"::ffff:10.3.0.1", IBV_GID_TYPE_ROCE_V2};
    for (int wanted = 3; wanted <= 4; wanted++) {
        host.settings.nccl.gid_index = wanted;
        assert_string_equal(choose("10.1.0.1"), "mlx5_0:1");
        assert_int_equal(host.chosen.items[0].gid_index, wanted == 3 ? 3 : 0);
    }
}

static void test_what_stops_a_port_comes_with_its_remedy(void **state)
{
    (void)state;
    assert_non_null(strstr(choose(""), "has no RDMA device; load its driver"));
    struct device *device = add_device("mlx5_0", IBV_LINK_LAYER_INFINIBAND, EDR);
    device->port.state = IBV_PORT_INIT;
    assert_non_null(strstr(choose(""), "start a subnet manager"));
    device->port.state = IBV_PORT_DOWN;
    assert_non_null(strstr(choose(""), "mlx5_0:1: it is down; check its cable"));
    device->vendor = 0x1d0f;
    assert_non_null(strstr(choose(""), "it is an EFA"));
    add_device("mlx5_1", IBV_LINK_LAYER_INFINIBAND, QDR);
    assert_string_equal(choose(""), "mlx5_1:1");
}

static void test_a_port_has_the_cores_of_its_node_that_the_process_may_use(void **state)
{
    (void)state;
    cpu_set_t allowed;
    int core = sched_getcpu();
    assert_int_equal(sched_getaffinity(0, sizeof allowed, &allowed), 0);
    add_device("mlx5_0", IBV_LINK_LAYER_INFINIBAND, EDR);
    struct device *device = add_device("mlx5_1", IBV_LINK_LAYER_INFINIBAND, EDR);
    write_to_sysfs(&device->verbs, "device/numa_node", 3, "");
    write_to_sysfs(&device->verbs, "device/local_cpulist", core, ",1020-1030");
    assert_string_equal(choose(""), "mlx5_0:1 mlx5_1:1");
    const struct port *ports = host.chosen.items;
    assert_true(ports[0].numa_node < 0 && CPU_EQUAL(&ports[0].cores, &allowed));
    assert_int_equal(ports[1].numa_node, 3);
    assert_true(CPU_COUNT(&ports[1].cores) == 1 && CPU_ISSET(core, &ports[1].cores));
}

int main(void)
{
#define CASE(test) cmocka_unit_test_setup_teardown(test, set_up, tear_down)
    const struct CMUnitTest tests[] = {
        CASE(test_infiniband_goes_by_lid_within_a_subnet_and_by_gid_beyond),
        CASE(test_roce_finds_the_nodes_v2_gid_wherever_it_lies),
        CASE(test_a_gid_can_be_named_where_none_would_be_chosen),
        CASE(test_the_fastest_ports_of_one_kind_are_chosen_unless_others_are_named),
        CASE(test_a_port_that_requires_a_grh_gets_one_from_both_ends),
        CASE(test_infiniband_takes_the_partition_key_and_ignores_nccls_gid),
        CASE(test_roce_takes_nccls_gid_where_it_has_one),
        CASE(test_what_stops_a_port_comes_with_its_remedy),
        CASE(test_a_port_has_the_cores_of_its_node_that_the_process_may_use),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
