/* YAML as Jansson's values, with aliases and merge keys resolved as PyYAML resolves them. A node is
 * an object that holds a value and says how and where it was written. */
#pragma once

#include <jansson.h>

#include "common/base/status.h"

/* The values and the bytes count every alias as a copy of what it names. */
enum {
    YAML_MAX_DEPTH = 32,
    YAML_MAX_VALUES = 100000,
    YAML_MAX_BYTES = 4 * MIB,
};

/* Fills the empty object `root`. `text` is UTF-8, and `file` is for messages. */
enum status node_load(json_t *root, const char *file, const char *text, size_t length,
                      struct error *error);

/* Each gives NULL for a node that is NULL or lacks it. A mapping's merged members come first. */
#define NODE_VALUE(node) json_object_get((node), "value")
#define NODE_MEMBERS(node) json_object_get((node), "members") /* a mapping's nodes, by key */
#define NODE_MEMBER(node, key) json_object_get(NODE_MEMBERS(node), (key))
#define NODE_TEXT(node) json_string_value(json_object_get((node), "text")) /* a scalar's */
#define NODE_ANCHOR(node) json_string_value(json_object_get((node), "anchor"))
#define NODE_FILE(node) json_string_value(json_object_get((node), "file"))

/* Of a mapping's member, the line of its key. */
#define NODE_LINE(node) ((int)json_integer_value(json_object_get((node), "line")))

/* For `return FAIL_AT(...)`: the message starts with the file and the line. */
#define FAIL_AT(file, line, error, ...)                \
    (error_set((error), STATUS_ARGUMENT, __VA_ARGS__), \
     error_prefix((error), "%s, line %d: ", (file), (line)), STATUS_ARGUMENT)
#define NODE_FAIL(node, error, ...) FAIL_AT(NODE_FILE(node), NODE_LINE(node), error, __VA_ARGS__)
