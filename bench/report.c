/* Prints the results as a table or as JSON lines. */
#include "bench.h"

#include <stdio.h>
#include <string.h>
#include <unistd.h>

bool json_output;

static void print_json_text(const char *before, const char *text)
{
    printf("%s\"", before);
    for (const unsigned char *next = (const unsigned char *)text; *next != '\0'; next++) {
        bool plain = *next >= ' ' && *next != '"' && *next != '\\';
        printf(plain ? "%c" : "\\u%04x", *next);
    }
    putchar('"');
}

static void print_json_number(const char *key, double value)
{
    printf(", \"%s\": ", key);
    if (isfinite(value)) {
        printf("%.6g", value);
    } else {
        printf("null");
    }
}

void report_machine(const char *description)
{
    if (json_output) {
        print_json_text("{\"machine\": ", description);
        printf(", \"settings\": [");
    } else {
        puts(description);
    }
    const char *separator = "";
    for (char **entry = environ; *entry != NULL; entry++) {
        if (strncmp(*entry, "GPUMEM_", strlen("GPUMEM_")) != 0) {
            continue;
        }
        if (json_output) {
            print_json_text(separator, *entry);
            separator = ", ";
        } else {
            printf("Setting: %s\n", *entry);
        }
    }
    puts(json_output ? "]}" : "Columns: median, the rounds' range, and stock's median over it.");
}

void report_title(const struct benchmark *benchmark)
{
    if (!json_output) {
        printf("\n%s: %s (%s)\n", benchmark->name, benchmark->title, benchmark->unit);
    }
}

static void print_json_row(const struct benchmark *benchmark, size_t argument,
                           const struct result *result, double ratio)
{
    print_json_text("{\"benchmark\": ", benchmark->name);
    printf(", \"%s\": %zu", benchmark->argument_unit, argument);
    print_json_text(", \"role\": ", result->subject->role);
    print_json_text(", \"subject\": ", result->subject->name);
    print_json_text(", \"unit\": ", benchmark->unit);
    print_json_number("median", result->median);
    print_json_number("lowest", result->lowest);
    print_json_number("highest", result->highest);
    print_json_number("stock_over_this", ratio);
    printf(", \"failed\": %s}\n", result->failed ? "true" : "false");
}

static void print_argument(const char *unit, size_t argument)
{
    static const char *const byte_units[] = {"bytes", "KiB", "MiB", "GiB"};
    if (strcmp(unit, "bytes") == 0) {
        for (size_t i = 1; i < COUNT(byte_units) && argument % KIB == 0; i++) {
            argument /= KIB;
            unit = byte_units[i];
        }
    }
    printf("  %zu %s\n", argument, unit);
}

static void print_table_row(const struct result *result, double ratio)
{
    printf("    %-6s %-42s ", result->subject->role, result->subject->name);
    if (isnan(result->median)) {
        puts(result->failed ? "FAILED" : "not available here");
        return;
    }
    printf("%11.1f  %9.1f to %-9.1f", result->median, result->lowest, result->highest);
    if (isfinite(ratio)) {
        printf(" %9.2fx", ratio);
    }
    putchar('\n');
}

void report_results(const struct benchmark *benchmark, size_t argument,
                    const struct result *results, size_t count)
{
    if (!json_output) {
        print_argument(benchmark->argument_unit, argument);
    }
    for (size_t i = 0; i < count; i++) {
        double ratio = results[0].median / results[i].median;
        if (json_output) {
            print_json_row(benchmark, argument, &results[i], ratio);
        } else {
            print_table_row(&results[i], ratio);
        }
    }
    fflush(stdout);
}
