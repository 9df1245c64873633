/* Prints the results as a table, as JSON lines, or both. */
#include "bench.h"

#include <string.h>
#include <unistd.h>

FILE *table_output;
FILE *json_output;

#define TABLE(...) (table_output != NULL ? (void)fprintf(table_output, __VA_ARGS__) : (void)0)
#define JSON(...) (json_output != NULL ? (void)fprintf(json_output, __VA_ARGS__) : (void)0)

static void json_text(const char *before, const char *text)
{
    JSON("%s\"", before);
    for (const unsigned char *next = (const unsigned char *)text; *next != '\0'; next++) {
        bool plain = *next >= ' ' && *next != '"' && *next != '\\';
        JSON(plain ? "%c" : "\\u%04x", *next);
    }
    JSON("\"");
}

static void json_number(const char *key, double value)
{
    if (isfinite(value)) {
        JSON(", \"%s\": %.6g", key, value);
    } else {
        JSON(", \"%s\": null", key);
    }
}

void report_machine(const char *description)
{
    TABLE("%s\n", description);
    json_text("{\"machine\": ", description);
    JSON(", \"settings\": [");
    const char *separator = "";
    for (char **entry = environ; *entry != NULL; entry++) {
        if (strncmp(*entry, "GPUMEM_", strlen("GPUMEM_")) == 0) {
            TABLE("Setting: %s\n", *entry);
            json_text(separator, *entry);
            separator = ", ";
        }
    }
    JSON("]}\n");
    TABLE("Columns: median; the rounds' range; stock over this; this over gpumem.\n"
          "Each ratio is the median of the ratios within rounds.\n");
}

void report_title(const struct benchmark *benchmark)
{
    TABLE("\n%s: %s (%s)\n", benchmark->name, benchmark->title, benchmark->unit);
}

static void json_row(const struct benchmark *benchmark, size_t argument,
                     const struct result *result)
{
    json_text("{\"benchmark\": ", benchmark->name);
    JSON(", \"%s\": %zu", benchmark->argument_unit, argument);
    json_text(", \"role\": ", result->subject->role);
    json_text(", \"subject\": ", result->subject->name);
    json_text(", \"unit\": ", benchmark->unit);
    json_number("median", result->median);
    json_number("lowest", result->lowest);
    json_number("highest", result->highest);
    json_number("stock_over_this", result->stock_over_this);
    json_number("this_over_gpumem", result->this_over_headline);
    JSON(", \"rounds\": %zu, \"failed\": %s}\n", result->rounds, result->failed ? "true" : "false");
}

static void table_heading(const char *unit, size_t argument, size_t rounds)
{
    static const char *const byte_units[] = {"bytes", "KiB", "MiB", "GiB"};
    if (strcmp(unit, "bytes") == 0) {
        for (size_t i = 1; i < COUNT(byte_units) && argument % KIB == 0; i++) {
            argument /= KIB;
            unit = byte_units[i];
        }
    }
    TABLE("  %zu %s (rounds: %zu)\n", argument, unit, rounds);
}

static void table_ratio(double ratio)
{
    if (isfinite(ratio)) {
        TABLE(" %9.3fx", ratio);
    } else {
        TABLE(" %10s", "-");
    }
}

static void table_row(const struct result *result)
{
    TABLE("    %-6s %-42s ", result->subject->role, result->subject->name);
    if (isnan(result->median)) {
        TABLE("%s\n", result->failed ? "FAILED" : "not available here");
        return;
    }
    TABLE("%11.1f  %9.1f to %-9.1f", result->median, result->lowest, result->highest);
    table_ratio(result->stock_over_this);
    table_ratio(result->this_over_headline);
    TABLE("\n");
}

void report_results(const struct benchmark *benchmark, size_t argument,
                    const struct result *results, size_t count)
{
    table_heading(benchmark->argument_unit, argument, results[0].rounds);
    for (size_t i = 0; i < count; i++) {
        json_row(benchmark, argument, &results[i]);
        table_row(&results[i]);
    }
    fflush(NULL);
}
