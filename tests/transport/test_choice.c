/* The choice among the ports of a machine that hwloc's XML describes. */
#include <hwloc.h>
#include <stdio.h>
#include <string.h>

#include "common/net/verbs/ports.h"
#include "tests/unit/unit.h"

#define COMPUTE_PORTS "mlx5_0 mlx5_3 mlx5_4 mlx5_5 mlx5_6 mlx5_9 mlx5_10 mlx5_11"

enum {
    PORTS = 12,
    CORES_PER_SOCKET = 56,
    GPU_CLASS = 0x0302,
    STORAGE_MANAGER = 9,
};

static struct host {
    struct settings settings;
    struct ports all;
    struct gpu_paths gpus;
} host;

/* As sysfs would have it. */
static void write_path(hwloc_obj_t device, char path[PCI_PATH_SIZE])
{
    char below[PCI_PATH_SIZE] = "";
    for (; hwloc_obj_type_is_io(device->parent->type); device = device->parent) {
        const struct hwloc_pcidev_attr_s *pci = &device->attr->pcidev;
        snprintf(path, PCI_PATH_SIZE, "/0000:%02x:%02x.%x%.100s", pci->bus, pci->dev, pci->func,
                 below);
        memcpy(below, path, sizeof below);
    }
    snprintf(path, PCI_PATH_SIZE, "pci0000:%02x%.120s",
             device->attr->bridge.downstream.pci.secondary_bus, below);
}

static void allow_cores(struct port *port, int count)
{
    CPU_ZERO(&port->cores);
    for (int i = 0; i < count; i++)
        CPU_SET(port->numa_node * CORES_PER_SOCKET + i, &port->cores);
}

/* The process runs on the first socket. Only the storage NICs have a subnet manager of their own.
 */
static void add_port(hwloc_topology_t topology, hwloc_obj_t device)
{
    long number = strtol(strchr(device->name, '_') + 1, NULL, 10);
    struct port *port = &host.all.items[number];
    *port = (struct port){.number = 1, .is_infiniband = true, .gigabits = 400};
    port->numa_node = hwloc_bitmap_first(hwloc_get_non_io_ancestor_obj(topology, device)->nodeset);
    if (port->numa_node == 0)
        allow_cores(port, 1);
    port->manager_lid = number % 6 == 1 || number % 6 == 2 ? STORAGE_MANAGER : 1;
    snprintf(port->device, sizeof port->device, "%s", device->name);
    snprintf(port->name, sizeof port->name, "%s:1", device->name);
    write_path(device->parent, port->pci_path);
    host.all.count++;
}

static int set_up(void **state)
{
    hwloc_topology_t topology = NULL;
    struct error error;
    memset(&host, 0, sizeof host);
    assert_false(hwloc_topology_init(&topology) || hwloc_topology_set_xml(topology, *state) ||
                 hwloc_topology_set_io_types_filter(topology, HWLOC_TYPE_FILTER_KEEP_ALL) ||
                 hwloc_topology_load(topology));
    for (hwloc_obj_t device = NULL; (device = hwloc_get_next_osdev(topology, device));)
        add_port(topology, device);
    for (hwloc_obj_t device = NULL; (device = hwloc_get_next_pcidev(topology, device));) {
        if (device->attr->pcidev.class_id == GPU_CLASS)
            write_path(device, host.gpus.items[host.gpus.count++]);
    }
    hwloc_topology_destroy(topology);
    assert_true(host.all.count == PORTS && host.gpus.count == 8);
    return settings_read(&host.settings, ROLE_WORKER, (char *[]){NULL}, &error);
}

/* What the processes choose, one after the other. */
static const char *choose(int local_size, int first_gpu)
{
    static char names[512];
    struct ports chosen;
    struct error error;
    size_t used = 0;
    host.settings.local_size = local_size;
    for (int rank = 0; rank < local_size; rank++) {
        host.gpus.own = first_gpu + rank;
        assert_int_equal(ports_choose(&host.all, &host.settings, &host.gpus, &chosen, &error),
                         STATUS_OK);
        for (uint32_t i = 0; i < chosen.count; i++)
            used += snprintf(names + used, sizeof names - used, " %s", chosen.items[i].device);
    }
    return names + 1;
}

static void test_each_rank_takes_the_port_on_its_gpus_switch(void **state)
{
    (void)state;
    for (int i = 0; i < PORTS; i++)
        host.all.items[i].manager_lid = 1;
    assert_string_equal(choose(8, 0), COMPUTE_PORTS);
    assert_string_equal(choose(2, 4), "mlx5_6 mlx5_9");
}

static void test_a_lone_process_starts_at_its_gpu_and_takes_no_storage_port(void **state)
{
    (void)state;
    assert_string_equal(choose(1, 5), "mlx5_9 mlx5_0 mlx5_3 mlx5_4 mlx5_5 mlx5_6 mlx5_10 mlx5_11");
}

static void
test_without_gpus_the_largest_subnet_is_taken_and_far_ports_are_left_to_siblings(void **state)
{
    (void)state;
    host.gpus.count = 0;
    assert_string_equal(choose(1, 0), COMPUTE_PORTS);
    assert_string_equal(choose(2, 0), "mlx5_0 mlx5_3 mlx5_4 mlx5_5 mlx5_0 mlx5_3 mlx5_4 mlx5_5");
}

static void test_a_rank_whose_port_is_down_takes_those_of_its_socket(void **state)
{
    (void)state;
    strcpy(host.all.items[0].problem, "it is down");
    assert_string_equal(choose(2, 0), "mlx5_3 mlx5_4 mlx5_5 mlx5_3");
}

static void test_nccls_list_narrows_the_choice_unless_it_takes_no_port(void **state)
{
    (void)state;
    strcpy(host.settings.nccl.devices, "=mlx5_1,mlx5_7");
    assert_string_equal(choose(1, 0), "mlx5_1 mlx5_7");
    strcpy(host.settings.nccl.devices, "^=mlx5_1,mlx5_7");
    assert_string_equal(choose(8, 0), COMPUTE_PORTS);
    strcpy(host.settings.nccl.devices, "bnxt_re");
    assert_string_equal(choose(8, 0), COMPUTE_PORTS);
}

/* The socket of each of a server's threads, or '-' for one that runs anywhere. */
static const char *place(int cores_per_socket, uint32_t lanes, uint32_t threads)
{
    static char sockets[64];
    struct ports chosen;
    struct error error;
    host.gpus.count = 0;
    for (int i = 0; i < PORTS; i++)
        allow_cores(&host.all.items[i], cores_per_socket);
    assert_int_equal(ports_choose(&host.all, &host.settings, &host.gpus, &chosen, &error),
                     STATUS_OK);
    memset(sockets, 0, sizeof sockets);
    for (uint32_t i = 0; i < threads; i++) {
        cpu_set_t cores;
        bool is_placed = ports_place_thread(&chosen, lanes, threads, i, &cores);
        assert_true(!is_placed || CPU_COUNT(&cores) == cores_per_socket);
        sockets[i] = *(!is_placed ? "-" : CPU_ISSET(0, &cores) ? "0" : "1");
    }
    return sockets;
}

static void test_a_servers_threads_run_on_their_ports_socket(void **state)
{
    (void)state;
    assert_string_equal(place(CORES_PER_SOCKET, 32, 32), "00001111000011110000111100001111");
    assert_string_equal(place(4, 32, 8), "00001111");
}

static void
test_a_thread_is_left_free_if_it_has_ports_on_both_sockets_or_would_crowd_one(void **state)
{
    (void)state;
    assert_string_equal(place(CORES_PER_SOCKET, 8, 6), "--0011");
    assert_string_equal(place(3, 6, 6), "----11");
}

int main(int argc, char **argv)
{
#define CASE(test) cmocka_unit_test_prestate_setup_teardown(test, set_up, NULL, argv[argc - 1])
    const struct CMUnitTest tests[] = {
        CASE(test_each_rank_takes_the_port_on_its_gpus_switch),
        CASE(test_a_lone_process_starts_at_its_gpu_and_takes_no_storage_port),
        CASE(test_without_gpus_the_largest_subnet_is_taken_and_far_ports_are_left_to_siblings),
        CASE(test_a_rank_whose_port_is_down_takes_those_of_its_socket),
        CASE(test_nccls_list_narrows_the_choice_unless_it_takes_no_port),
        CASE(test_a_servers_threads_run_on_their_ports_socket),
        CASE(test_a_thread_is_left_free_if_it_has_ports_on_both_sockets_or_would_crowd_one),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
