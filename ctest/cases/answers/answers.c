#include "answers.h"

#include <dlfcn.h>
#include <stdio.h>
#include <unistd.h>

/* Unless a case says otherwise, each process is the only rank of a job, so all ranks run gpumem. */
__attribute__((constructor)) static void act_as_launcher(void)
{
    setenv("OMPI_COMM_WORLD_LOCAL_RANK", "0", 0);
    setenv("OMPI_COMM_WORLD_LOCAL_SIZE", "1", 0);
}

void name_the_job(void)
{
    char name[32];
    snprintf(name, sizeof name, "%d", getpid());
    CHECK_OK(setenv("PMIX_NAMESPACE", name, 1));
}

struct peer start_second_rank(void)
{
    name_the_job();
    use_device(0);
    return peer_start(LIST(SECOND_RANK));
}

void start_cuda(void *unused)
{
    (void)unused;
    use_device(0);
}

void *symbol_of(enum caller caller, const char *name)
{
    static const char *const files[] = {
        [OPEN_MPI] = "libmpi-open.so",
        [OPEN_MPI_6] = "libopen_mpi-mock.so",
        [UCX] = "libucp-1.22.so",
        [OLDER_UCX] = "libucp-1.17.so",
        [LIBFABRIC] = "libfabric-mock.so",
        [MPICH_4_0] = "libmpi-4.0.so",
        [MPICH_5_0] = "libmpi-5.0.so",
        [FUTURE_UCX] = "libucp-9.0.so",
        [FUTURE_MPICH] = "libmpi-9.0.so",
        [OTHER_MPI] = "libmpi-other.so",
        [NCCL_LIBRARY] = "libnccl-mock.so",
    };
    /* A case may poll through a library, and each name of a fixture takes room in the harness. */
    static void *_Atomic libraries[COUNT(files)];
    if (libraries[caller] == NULL) {
        libraries[caller] = dlopen(fixture(files[caller]), RTLD_NOW);
    }
    CHECK(libraries[caller] != NULL);
    return dlsym(libraries[caller], name);
}

const char *setting_read_by(enum caller caller)
{
    const char *(*read_variable)(const char *) = symbol_of(caller, "read_variable");
    const char *value = read_variable("MPIR_CVAR_CH4_IPC_GPU_HANDLE_CACHE");
    return value ? value : "unset";
}

void call_back(enum caller caller, step_fn *step, void *state)
{
    ((void (*)(step_fn *, void *))symbol_of(caller, "call_from_here"))(step, state);
}

static void prepare(enum caller caller)
{
    CUcontext current = NULL;
    if (cuCtxGetCurrent(&current) != CUDA_SUCCESS || !current) {
        use_device(0);
    }
    if (caller == MPICH_4_0 || caller == MPICH_5_0) {
        setting_read_by(caller);
    }
}

CUresult call_by(enum caller caller, void *function, const uintptr_t arguments[3])
{
    prepare(caller);
    if (caller == PROGRAM) {
        CUresult (*call)(uintptr_t, uintptr_t, uintptr_t) = function;
        return call(arguments[0], arguments[1], arguments[2]);
    }
    CUresult (*call)(void *, const uintptr_t *) = symbol_of(caller, "call_driver");
    return call(function, arguments);
}

struct message describe(enum caller caller, char *ptr)
{
    struct message it = {.caller = caller, .ptr = ptr};
    CHECK_OK(CALL_BY(caller, cuMemGetAddressRange, &it.base, &it.length, ptr));
    CHECK_OK(CALL_BY(caller, cuPointerGetAttribute, &it.id, CU_POINTER_ATTRIBUTE_BUFFER_ID, ptr));
    CHECK_OK(CALL_BY(caller, cuPointerGetAttribute, &it.is_capable,
                     CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE, ptr));
    bool names_base = caller == MPICH_4_0 || caller == MPICH_5_0 || caller == LIBFABRIC;
    char *named = names_base ? it.base : ptr;
    it.code = CALL_BY(caller, cuIpcGetMemHandle, &it.handle, named, 0);
    /* These libraries get no handle for a first message from the program's VMM memory. */
    if (it.code != CUDA_SUCCESS && (caller == OPEN_MPI || caller == OPEN_MPI_6 || caller == LIBFABRIC)) {
        it.code = CALL_BY(caller, cuIpcGetMemHandle, &it.handle, named, 0);
    }
    return it;
}

void check_refused(enum caller caller, char *ptr)
{
    struct message found = describe(caller, ptr);
    CHECK_EQ(found.code, CUDA_ERROR_INVALID_VALUE);
    CHECK(!found.is_capable);
}

struct message message_new(enum caller caller, char *ptr, size_t size, uint32_t seed)
{
    write_pattern(ptr, size, seed);
    struct message message = describe(caller, ptr);
    CHECK_OK(message.code);
    message.size = size;
    message.seed = seed;
    return message;
}

bool same_handle(const struct message *one, const struct message *other)
{
    return memcmp(&one->handle, &other->handle, sizeof one->handle) == 0;
}

void try_open(void *state)
{
    struct message *it = state;
    prepare(it->caller);
    if (it->caller == PROGRAM) {
        it->code = cuIpcOpenMemHandle((CUdeviceptr *)&it->opened, it->handle,
                                      CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS);
        return;
    }
    CUresult (*call)(void *, void *, void *) = symbol_of(it->caller, "open_handle");
    it->code = call(cuIpcOpenMemHandle, &it->opened, &it->handle);
}

void read_again(void *state)
{
    struct message *it = state;
    CHECK_PATTERN(it->opened + (it->ptr - it->base), it->size, it->seed);
}

void open_and_read(void *state)
{
    try_open(state);
    CHECK_OK(((struct message *)state)->code);
    read_again(state);
}

void try_close(void *state)
{
    struct message *it = state;
    it->code = CALL_BY(it->caller, cuIpcCloseMemHandle, it->opened, 0, 0);
}

void close_it(void *state)
{
    try_close(state);
    CHECK_OK(((struct message *)state)->code);
}

void wait_until_unmapped(void *state)
{
    struct message *it = state;
    gpumem_pointer_info_t info;
    char *ptr = it->opened + (it->ptr - it->base);
    WAIT_UNTIL(gpumem_pointer_query(ptr, &info) == 0 && info.device < 0);
}
