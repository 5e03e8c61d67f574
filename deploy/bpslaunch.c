/* bpslaunch: `gradsum launch` under the name that BytePS's scripts use. */
#include "deploy/commands.h"

int main(int argc, char **argv)
{
    return launch_main("bpslaunch", argc, argv);
}
