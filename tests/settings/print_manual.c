/* Prints docs/reference/settings.md from the table of settings. */
#include <stdio.h>

#include "common/settings/settings_table.h"

static const char introduction[] =
    "<!-- Printed by tests/settings/print_manual.c from common/settings/settings_table.c. -->\n"
    "# Settings\n"
    "\n"
    "Every role reads its settings from the environment, and BytePS's variables keep their\n"
    "meaning. With none set, a program is a job of one process and needs no daemons, unless\n"
    "[a launcher](../guides/clusters.md#launchers) has started several.\n"
    "\n"
    "- An empty value is the same as an unset one, and white space around a value does not count.\n"
    "- `false` and `true`, `no` and `yes`, or `off` and `on` may stand for 0 and 1.\n"
    "- Sizes are bytes, or K, M or G in powers of 1024.\n"
    "- Wrong values stop the program before it starts, and are reported together. Those of\n"
    "  NCCL's variables are ignored.\n"
    "- Any other `BYTEPS_*`, `DMLC_*`, `PS_*` or `GRADSUM_*` variable has no effect, and is named\n"
    "  in a notice.\n";

static void print_row(const struct setting *setting)
{
    char values[128];
    setting_describe(setting, values, sizeof values);
    printf("| `%s` | %s | %s | %s", setting->name, values,
           setting->fallback ? setting->fallback : "", setting->help);
    if (setting->alias || setting->nccl_name)
        printf(" Also read from `%s`.", setting->alias ? setting->alias : setting->nccl_name);
    puts(" |");
}

int main(void)
{
    fputs(introduction, stdout);
    for (const struct setting *setting = settings_table; setting->name; setting++) {
        if (setting->section)
            printf("\n## %s\n\n| Name | Takes | Default | Meaning |\n|---|---|---|---|\n",
                   setting->section);
        print_row(setting);
    }
    return 0;
}
