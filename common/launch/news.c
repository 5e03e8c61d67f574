#include "common/launch/news.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/base/parse.h"
#include "common/launch/process.h"

static const char variable[] = "_GRADSUM_NEWS_FD";
static const char prefix[] = "\036gradsum news ";

void news_direct_to(int fd)
{
    process_export(variable, "%d", fcntl(fd, F_DUPFD, STDERR_FILENO + 1));
}

int news_take_outlet(void)
{
    const char *text = getenv(variable);
    int64_t fd = -1;
    bool is_open = text && parse_integer(text, &fd) && fcntl((int)fd, F_SETFD, FD_CLOEXEC) == 0;
    unsetenv(variable);
    return is_open ? (int)fd : -1;
}

void news_write(int fd, struct news news)
{
    dprintf(fd, "%s%5d %d\n", prefix, news.machine, (int)news.standing);
}

bool news_parse(const char *line, struct news *news)
{
    if (memcmp(line, prefix, sizeof prefix - 1) != 0 || line[NEWS_LENGTH - 1] != '\n')
        return false;
    char numbers[NEWS_LENGTH] = "", *rest = NULL;
    memcpy(numbers, line + sizeof prefix - 1, NEWS_LENGTH - sizeof prefix);
    news->machine = (int)strtol(numbers, &rest, 10);
    long standing = strtol(rest, NULL, 10);
    if (standing <= STANDING_OUTSIDE || standing > STANDING_FINISHED)
        return false;
    news->standing = (enum standing)standing;
    return true;
}

bool news_read(int fd, struct news *news)
{
    char line[NEWS_LENGTH];
    return read(fd, line, sizeof line) == sizeof line && news_parse(line, news);
}
