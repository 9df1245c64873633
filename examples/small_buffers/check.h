#include <stdio.h>
#include <stdlib.h>

/* gpumem has already logged the cause of a failure. */
#define OK(call)                                                                                   \
    do {                                                                                           \
        if ((call) != 0) {                                                                         \
            fprintf(stderr, "failed: %s\n", #call);                                                \
            exit(1);                                                                               \
        }                                                                                          \
    } while (0)
