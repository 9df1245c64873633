#pragma once

#include <cstdio>
#include <cstdlib>

#include <gpumem/gpumem.h>

#define REQUIRE(condition)                                                                         \
    do {                                                                                           \
        if (!(condition)) {                                                                        \
            std::fprintf(stderr, "%s:%d: failed: %s\n%s\n", __FILE__, __LINE__, #condition,        \
                         gpumem_last_error());                                                     \
            std::exit(1);                                                                          \
        }                                                                                          \
    } while (0)

#define OK(call) REQUIRE((call) == 0)
