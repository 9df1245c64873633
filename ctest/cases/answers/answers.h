/* CUDA's own IPC calls under the preload library, made on behalf of each kind of caller. */
#ifndef SUITE_ANSWERS_H
#define SUITE_ANSWERS_H

#include "support.h"

#define CASE(id, ...) TEST(id, .modes = INTERCEPT_ON, ##__VA_ARGS__)
#define SHAREABLE CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR

#define TWO_RANKS "OMPI_COMM_WORLD_LOCAL_SIZE=2"
#define SECOND_RANK "OMPI_COMM_WORLD_LOCAL_RANK=1"

enum caller {
    PROGRAM,
    OPEN_MPI,
    OPEN_MPI_6,
    UCX,
    OLDER_UCX,
    LIBFABRIC,
    MPICH_4_0,
    MPICH_5_0,
    /* gpumem's table has no row for these. */
    FUTURE_UCX,
    FUTURE_MPICH,
    OTHER_MPI,
    NCCL_LIBRARY,
};

struct message {
    enum caller caller;
    char *ptr; /* what is sent, in the exporter */
    size_t size;
    uint32_t seed;
    CUresult code; /* of the last call that may fail */
    CUipcMemHandle handle;
    char *base;
    size_t length;
    uint64_t id;
    unsigned is_capable;
    char *opened; /* in the importer */
};

/* Cases that run side by side must not be taken for ranks of one job. */
void name_the_job(void);
/* Names the job, starts CUDA in this rank, and starts the other rank, which has yet to start CUDA. */
struct peer start_second_rank(void);
step_fn start_cuda;

void *symbol_of(enum caller caller, const char *name);
/* What `caller` finds in the variable for MPICH's handle cache, or "unset". */
const char *setting_read_by(enum caller caller);
/* Runs `step` as a callback of the program's, beneath `caller`. */
void call_back(enum caller caller, step_fn *step, void *state);
/* Has `caller` itself call a driver function with up to three integers or pointers. */
CUresult call_by(enum caller caller, void *function, const uintptr_t arguments[3]);
#define CALL_BY(caller, function, a, b, c) \
    call_by(caller, function, (uintptr_t[]){(uintptr_t)(a), (uintptr_t)(b), (uintptr_t)(c)})

/* Asks for the range, the attributes and the handle, as `caller` does. */
struct message describe(enum caller caller, char *ptr);
/* The caller must get no handle for VMM memory at `ptr`, and no promise of one. */
void check_refused(enum caller caller, char *ptr);
/* Also writes the pattern, and must get a handle. */
struct message message_new(enum caller caller, char *ptr, size_t size, uint32_t seed);
bool same_handle(const struct message *one, const struct message *other);

/* The importer's steps. Each takes a struct message. */
step_fn try_open;
step_fn open_and_read;
step_fn read_again;
step_fn try_close;
step_fn close_it;
step_fn wait_until_unmapped;

#endif
