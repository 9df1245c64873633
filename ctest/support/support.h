/* What cases that link CUDA and gpumem share. */
#ifndef SUITE_SUPPORT_H
#define SUITE_SUPPORT_H

#include "harness.h"

#include <cuda.h>
#include <cuda_runtime_api.h>
#include <gpumem/gpumem.h>
#include <gpumem/mpl_gpu.h>
#include <gpumem/nccl_mem.h>
#include <gpumem/sim.h>
#include <semaphore.h>

/* The recommended granularity of every GPU tried, and of the simulator. */
#define PAGE (2 * MIB)

/* ncclUnhandledCudaError */
enum { NCCL_CUDA_ERROR = 1 };

#define CHECK_INVALID(call, cause) CHECK_REFUSED(call, GPUMEM_ERR_INVALID_ARGUMENT, cause)

#define DEVICE_ADDRESS(ptr) ((CUdeviceptr)(uintptr_t)(ptr))

/* Devices and gpumem's state */

/* Makes the device current, with a context. */
void use_device(int device);
int current_device(void);
bool has_context(int device);
size_t free_device_bytes(void);
cudaStream_t new_stream(void);

/* Makes a context that is not the primary one, and makes it current. */
CUcontext new_context(int device);
/* Creates a green context with all of device 0, and does not make it current. */
CUcontext new_green_context(CUgreenCtx *green);

/* Calls MPL_gpu_init and returns the device count. */
int start_mpl(void);
gpumem_stats_t stats(void);

/* Waits until the next ncclMemAlloc of a cached size must hit. */
void wait_until_clean(void);

/* The driver's own answer, which includes memory that gpumem has cached. */
bool driver_has_mapped(const void *ptr);

/* Memory of every kind, on the current device */

enum kind {
    NCCL,       /* ncclMemAlloc */
    PLAIN,      /* cudaMalloc */
    VMM,        /* the program's own mapping, one segment for each PAGE */
    POOL,       /* an exportable stream-ordered pool */
    PITCHED,    /* cudaMallocPitch */
    ASYNC,      /* the default pool, which cannot be exported */
    MANAGED,    /* cudaMallocManaged */
    PINNED,     /* cudaMallocHost */
    REGISTERED, /* mmap and cudaHostRegister */
    PAGEABLE,   /* mmap */
    KINDS,
};
#define EXPORTABLE_KINDS (POOL + 1)

struct buffer {
    enum kind kind;
    char *ptr;
    size_t size;
};

const char *kind_name(enum kind kind);
struct buffer buffer_new(enum kind kind, size_t size);
void buffer_free(struct buffer buffer);
char *nccl_alloc(size_t size);
char *cuda_alloc(size_t size);

CUmemAllocationProp vmm_properties(CUmemAllocationHandleType handle_types);
char *vmm_reserve(size_t size);
/* Maps a new allocation, readable and writable, that goes away with its mapping. */
void vmm_map(char *at, size_t size, CUmemAllocationHandleType handle_types);

/* Captures an allocation. The graph frees it too, unless `kept` is there to take its address. */
cudaGraphExec_t graph_that_allocates(cudaStream_t stream, size_t size, void **kept);
/* Makes a graph whose allocation lasts until its next launch. */
cudaGraphExec_t graph_that_reallocates(cudaStream_t stream, size_t size);
void run_graph(cudaGraphExec_t executable, cudaStream_t stream);
/* Launches a graph that allocates, and leaves the memory to the caller to free. */
char *graph_alloc(size_t size, cudaGraphExec_t *launched);

/* Loads a module with the global "table", of MODULE_TABLE_SIZE bytes. */
#define MODULE_TABLE_SIZE 4096
CUmodule module_load(char **table);

/* Contents. A pattern depends on the seed and on each word's offset; seed 0 is all zero. */

void write_pattern(void *ptr, size_t size, uint32_t seed);
void check_pattern_at(const char *file, int line, const void *ptr, size_t size, uint32_t seed);
#define CHECK_PATTERN(ptr, size, seed) check_pattern_at(__FILE__, __LINE__, ptr, size, seed)
#define CHECK_ZERO(ptr, size) CHECK_PATTERN(ptr, size, 0)

/* MPL's answers */

void check_type_at(const char *file, int line, const void *ptr, int type, int device);
void check_bounds_at(const char *file, int line, const void *ptr, const void *base, size_t size);
#define CHECK_TYPE(ptr, type, device) check_type_at(__FILE__, __LINE__, ptr, type, device)
#define CHECK_UNKNOWN(ptr) CHECK_TYPE(ptr, MPL_GPU_POINTER_UNREGISTERED_HOST, -2)
#define CHECK_BOUNDS(ptr, base, size) check_bounds_at(__FILE__, __LINE__, ptr, base, size)

/* Work that finishes later: what is queued on `stream` waits for gate_open. */

struct gate {
    cudaStream_t stream;
    sem_t opened;
    _Atomic bool gave_up;
};

void gate_close(struct gate *gate);
/* Fails if something waited for the stream in between. Returns when the stream is idle. */
void gate_open(struct gate *gate);

/* Free hooks */

/* Adds a hook that notes each free, and returns its id. */
uint64_t record_frees(unsigned flags);
void check_freed_at(const char *file, int line, const void *base, size_t size);

/* What the hook has seen since the last check: exactly this buffer, or nothing. */
#define CHECK_FREED(base, size) check_freed_at(__FILE__, __LINE__, base, size)
#define CHECK_NOTHING_FREED() CHECK_FREED(NULL, 0)

/* Leaks */

struct usage {
    int descriptors;
    gpumem_stats_t gpumem;
    gpumem_sim_counts_t driver; /* zero on a GPU */
};

/* Trims gpumem's caches, then counts. Use each feature once first: threads and sockets stay. */
struct usage usage_now(void);
void check_no_leaks_at(const char *file, int line, const struct usage *before);
#define CHECK_NO_LEAKS(before) check_no_leaks_at(__FILE__, __LINE__, &(before))

/* The same for a peer; each takes a struct usage. */
step_fn step_count_usage;
step_fn step_expect_no_leaks;

/* Whether the driver has an allocation there, be it the program's or the cache's. */
static inline bool driver_holds(const void *ptr)
{
    CUdeviceptr base;
    size_t size;
    return cuMemGetAddressRange(&base, &size, DEVICE_ADDRESS(ptr)) == CUDA_SUCCESS;
}

/* Sharing. Each step takes a struct share, here or through ON_PEER, and checks its own success. */

struct share {
    enum kind kind;
    size_t size;
    uint32_t seed;
    char *ptr; /* in the exporter */
    gpumem_ipc_handle_t handle;
    int device;     /* the importer's */
    unsigned flags; /* for gpumem_ipc_map */
    char *mapped;   /* in the importer */
    int status;
    gpumem_stats_t stats;
};

/* Allocates, writes the pattern of `seed` and exports. */
struct share share_new(enum kind kind, size_t size, uint32_t seed);
/* The same in a peer. */
struct share made_by(struct peer exporter, enum kind kind, size_t size, uint32_t seed);

step_fn step_create; /* share_new from kind, size and seed */
step_fn step_free;   /* the exporter's free */
step_fn step_map;    /* maps, and checks the pattern */
step_fn step_check;  /* checks the pattern */
step_fn step_write;  /* writes the pattern through the mapping */
step_fn step_unmap;
step_fn step_receive; /* step_map, then step_unmap */
step_fn step_refused; /* the map must fail with `status` and one error line */
step_fn step_trim;
step_fn step_free_and_trim;
step_fn step_stats;

/* A peer's statistics. Reading them starts no clean-up there. */
gpumem_stats_t peer_stats(struct peer peer);

#endif
