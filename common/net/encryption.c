#include "common/net/encryption.h"

#include <arpa/inet.h>

#include "common/net/socket.h"

/* From IANA's registries of special-purpose addresses. Whatever is not listed counts as global. */
static const struct block {
    const char *first;
    unsigned bits;
} local_blocks[] = {
    {"0.0.0.0", 8},      {"10.0.0.0", 8},    {"100.64.0.0", 10},   {"127.0.0.0", 8},
    {"169.254.0.0", 16}, {"172.16.0.0", 12}, {"192.0.0.0", 24},    {"192.0.2.0", 24},
    {"192.168.0.0", 16}, {"198.18.0.0", 15}, {"198.51.100.0", 24}, {"203.0.113.0", 24},
    {"240.0.0.0", 4},    {"::", 127},        {"2001:db8::", 32},   {"fc00::", 7},
    {"fe80::", 9},
};

static bool block_holds(const struct block *block, int family, const uint8_t *address)
{
    uint8_t first[sizeof(struct in6_addr)];
    if (inet_pton(family, block->first, first) != 1)
        return false;
    for (unsigned bit = 0; bit < block->bits; bit++) {
        if ((first[bit / 8] ^ address[bit / 8]) & 0x80 >> bit % 8)
            return false;
    }
    return true;
}

/* A link-local address with its scope does not parse. */
bool address_is_global(const char *address)
{
    uint8_t bytes[sizeof(struct in6_addr)];
    int family = strchr(address, ':') ? AF_INET6 : AF_INET;
    bool is_global = inet_pton(family, address, bytes) == 1;
    for (size_t i = 0; is_global && i < COUNT_OF(local_blocks); i++)
        is_global = !block_holds(&local_blocks[i], family, bytes);
    return is_global;
}

bool encryption_is_asked_at(const struct settings *settings, const char *address)
{
    return settings->encryption == ENCRYPTION_AUTO ? address_is_global(address)
                                                   : settings->encryption == ENCRYPTION_ON;
}

bool encryption_is_asked_on(const struct settings *settings, int fd)
{
    char own[ADDRESS_SIZE] = "", peer[ADDRESS_SIZE] = "";
    if (settings->encryption == ENCRYPTION_AUTO && socket_peer_is_local(fd))
        return false;
    address_of_socket(fd, own);
    address_of_peer(fd, peer);
    return encryption_is_asked_at(settings, own) || encryption_is_asked_at(settings, peer);
}

enum status encryption_check_rdma(const struct settings *settings, const char *address,
                                  struct error *error)
{
    if (settings_require_rdma(settings) || !encryption_is_asked_at(settings, address))
        return STATUS_OK;
    if (settings->encryption == ENCRYPTION_ON)
        return FAIL(error, STATUS_SETTING, "has GRADSUM_ENCRYPT=1, and RDMA is never encrypted");
    return FAIL(error, STATUS_SETTING,
                "has the globally routable address %s, and RDMA is never encrypted; set "
                "DMLC_ENABLE_RDMA=1 on a fabric that you trust",
                address);
}

enum status encryption_check_secret(const struct settings *settings, const char *peer_address,
                                    struct error *error)
{
    static const char remedy[] = "set GRADSUM_SECRET or GRADSUM_SECRET_FILE for every role";
    if (settings->secret.size > 0)
        return STATUS_OK;
    if (settings->encryption == ENCRYPTION_ON)
        return FAIL(error, STATUS_SETTING,
                    "has GRADSUM_ENCRYPT=1, but the job has no secret to encrypt with; %s", remedy);
    return FAIL(error, STATUS_SETTING,
                "would exchange tensors with %s over a globally routable address, but the job has "
                "no secret to encrypt them with; %s, or GRADSUM_ENCRYPT=0 on a network that you "
                "trust",
                peer_address, remedy);
}
