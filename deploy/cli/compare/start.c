/* gradsum compare is the Python package in this folder, which is installed beside the modules. */
#include <errno.h>
#include <libgen.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/base/log.h"
#include "deploy/cli/commands.h"

/* Its arguments are the package's parent folder, the version, this program, and the user's. */
static const char starter[] = "import sys\n"
                              "if sys.version_info < (3, 10):\n"
                              "    sys.exit('gradsum compare: python3 is older than 3.10')\n"
                              "sys.path[0] = sys.argv[1]\n"
                              "from compare.command import main\n"
                              "sys.exit(main(sys.argv[2], sys.argv[3], sys.argv[4:]))";

static void find_package(const char *self, char *folder, size_t size)
{
    char home[PATH_MAX], built[PATH_MAX];
    snprintf(home, sizeof home, "%s", self);
    dirname(home);
    if (realpath(DEPLOY_BUILD_FOLDER, built) && strcmp(home, built) == 0)
        snprintf(folder, size, "%s", DEPLOY_SOURCE_FOLDER);
    else
        snprintf(folder, size, "%s/" BINDIR_TO_LIBDIR "/gradsum", home);
}

int compare_main(int argc, char **argv)
{
    char self[PATH_MAX], folder[2 * PATH_MAX];
    const char *first[] = {"python3", "-B", "-c", starter, folder, GRADSUM_VERSION_STRING, self};
    char **words = calloc(COUNT_OF(first) + (size_t)argc, sizeof *words);
    if (words && realpath("/proc/self/exe", self)) {
        find_package(self, folder, sizeof folder);
        memcpy(words, first, sizeof first);
        memcpy(words + COUNT_OF(first), argv + 1, (size_t)argc * sizeof *words);
        execvp(words[0], words);
    }
    log_error("gradsum compare cannot run python3, which it needs: %s", strerror(errno));
    free(words);
    return 1;
}
