/* What crosses the ssh of `gradsum run`: a request one way, and a node's output the other. */
#include <sys/eventfd.h>

#include "deploy/cli/commands.h"
#include "tests/fuzz/targets/commands/commands.h"

/* NOLINTNEXTLINE(bugprone-suspicious-include): its only entry forks, and never returns */
#include "deploy/cli/ssh/relay.c"

enum {
    MOST_STRINGS = 4096,
};

/* The bootstrap frees little, since it ends in an exec. So here all is freed after it instead. */
static struct {
    bool is_running;
    struct input request;
    void *blocks[MOST_STRINGS];
    size_t block_count;
    int line;
} bootstrap;

static void *keep(void *block)
{
    if (bootstrap.is_running)
        bootstrap.blocks[bootstrap.block_count++] = block;
    return block;
}

WRAP(void *, calloc)(size_t count, size_t size)
{
    return bootstrap.is_running && count > MOST_STRINGS ? NULL : keep(__real_calloc(count, size));
}

WRAP(void, free)(void *block)
{
    if (!bootstrap.is_running)
        __real_free(block);
}

WRAP(ssize_t, getdelim)(char **text, size_t *room, int end, FILE *stream)
{
    ssize_t length = __real_getdelim(text, room, end, stream);
    keep(*text);
    return length;
}

WRAP(int, chdir)(const char *folder)
{
    (void)folder;
    return 0;
}

static void require_ordered(const char *text)
{
    REQUIRE(memmem(bootstrap.request.bytes, bootstrap.request.size, text, strlen(text) + 1));
}

WRAP(int, putenv)(char *entry)
{
    require_ordered(entry);
    return 0;
}

/* In place of stdin, whose end would bring SIGTERM. */
WRAP(int, dup)(int fd)
{
    return bootstrap.is_running ? (bootstrap.line = eventfd(0, EFD_CLOEXEC)) : __real_dup(fd);
}

WRAP(void, news_direct_to)(int fd)
{
    REQUIRE(fd == STDOUT_FILENO);
}

void become_daemon(enum role role, char *const *words)
{
    REQUIRE(role <= ROLE_SCHEDULER);
    for (; *words; words++)
        require_ordered(*words);
    close(bootstrap.line);
    exit(0);
}

/* The request, in which "VERSION" stands for this release's at the end of the greeting. */
bool read_request(struct input input)
{
    static const char blank[] = "gradsum tether VERSION";
    bootstrap.request = take_bytes(&input, MOST_STRINGS - 2);
    struct input rest = bootstrap.request;
    FILE *real_stdin = stdin;
    stdin = fopen(scratch_write("request", take_bytes(&rest, 0)), "r+e");
    REQUIRE(stdin);
    if (rest.size >= strlen(blank) && memcmp(rest.bytes, blank, strlen(blank)) == 0) {
        take_bytes(&rest, strlen(blank));
        fputs(BOOTSTRAP_GREETING, stdin);
    }
    fwrite(rest.bytes, 1, rest.size, stdin);
    rewind(stdin);

    capture_stdout();
    bootstrap.is_running = true;
    int status = run_command(bootstrap_main, 1, (char *[]){"tether", NULL});
    bootstrap.is_running = false;
    char *answer = release_stdout();
    REQUIRE(strcmp(answer, status == 0 ? BOOTSTRAP_GREETING "\n" : "") == 0);
    free(answer);
    while (bootstrap.block_count > 0)
        free(bootstrap.blocks[--bootstrap.block_count]);
    fclose(stdin);
    stdin = real_stdin;
    return status == 0;
}

static size_t relayed_bytes;

WRAP(ssize_t, writev)(int fd, const struct iovec *parts, int count)
{
    (void)fd;
    REQUIRE(count == 3 && !memchr(parts[1].iov_base, '\n', parts[1].iov_len));
    relayed_bytes += parts[1].iov_len;
    return 1;
}

WRAP(void, news_write)(int fd, struct news news)
{
    (void)fd;
    REQUIRE(news.standing <= STANDING_FINISHED);
    relayed_bytes += NEWS_LENGTH - 1;
}

/* A byte for how often, and what a node prints that often after its greeting. None of it is lost.
 */
bool relay_output(struct input input)
{
    static const struct relay_options options;
    static struct relay relay = {.options = &options};
    int times = 1 + take_byte(&input) % 16;
    int fd = open(scratch_write("output", take_bytes(&input, 0)), O_RDWR | O_CLOEXEC);
    REQUIRE(dprintf(fd, "%s\n", BOOTSTRAP_GREETING) > 0);
    size_t letters = 0;
    for (size_t i = 0; i < input.size; i++)
        letters += input.bytes[i] != '\n';
    for (int i = 0; i < times; i++)
        REQUIRE(write(fd, input.bytes, input.size) == (ssize_t)input.size);
    REQUIRE(lseek(fd, 0, SEEK_SET) == 0);

    struct output *output = &relay.outputs[0];
    relay.greeted = false;
    output->from = fd;
    output->to = STDOUT_FILENO;
    for (relayed_bytes = 0; output->from >= 0;)
        pass_on(&relay, output);
    close(fd);
    REQUIRE(relay.greeted && relayed_bytes == letters * times);
    return true;
}
