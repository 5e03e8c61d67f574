/* Text from users or from the network, made safe to show on a terminal. */
#pragma once

/* Puts '?' in place of control characters and of bytes that are not UTF-8. */
void make_printable(char *text);

/* The same, for a message that may have several lines. */
void make_lines_printable(char *text);
