/* bpslaunch: `gradsum launch` under the name that BytePS's scripts use. */
#include "deploy/cli/commands.h"

int main(int argc, char **argv)
{
    return launch_main("bpslaunch", argc, argv);
}
