/* Two processes allocate with ncclMemAlloc, read each other's buffer through MPL's IPC calls, and
 * watch their free hooks fire. Builds as C or C++, with no CUDA headers:
 *
 *   cc demo.c $(pkg-config --cflags --libs gpumem) -ldl
 */
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <gpumem/gpumem.h>
#include <gpumem/mpl_gpu.h>
#include <gpumem/nccl_mem.h>

enum { BUFFER_BYTES = 4 << 20, EXIT_NO_GPU = 77 };

static int rank;
static int peer_socket;
static void *hooked_pointer;
static int hook_calls;
static unsigned char bytes[BUFFER_BYTES];

#define REQUIRE(condition) require(condition, #condition)

static void require(int condition, const char *text)
{
    if (!condition) {
        fprintf(stderr, "rank %d: failed: %s\n%s\n", rank, text, gpumem_last_error());
        exit(1);
    }
}

/* A real program would link the CUDA runtime for these copies. */
#define DRIVER(name, ...) ((int (*)(__VA_ARGS__))driver_function(#name))

static void *driver_function(const char *name)
{
    void *function = dlsym(dlopen("libcuda.so.1", RTLD_NOW), name);
    require(function != NULL, name);
    return function;
}

static void use_first_device(void)
{
    void *context;
    char name[128];
    REQUIRE(DRIVER(cuDevicePrimaryCtxRetain, void **, int)(&context, 0) == 0);
    REQUIRE(DRIVER(cuCtxSetCurrent, void *)(context) == 0);
    REQUIRE(DRIVER(cuDeviceGetName, char *, int, int)(name, sizeof name, 0) == 0);
    printf("rank %d: running on %s\n", rank, name);
}

static unsigned char pattern(int owner, size_t offset)
{
    return (unsigned char)(offset % 251 + owner + 1);
}

static void fill(void *buffer)
{
    for (size_t i = 0; i < sizeof bytes; i++) {
        bytes[i] = pattern(rank, i);
    }
    REQUIRE(DRIVER(cuMemcpyHtoD_v2, void *, void *, size_t)(buffer, bytes, sizeof bytes) == 0);
    REQUIRE(DRIVER(cuCtxSynchronize, void)() == 0);
}

static void check(void *buffer, int owner)
{
    REQUIRE(DRIVER(cuMemcpyDtoH_v2, void *, void *, size_t)(bytes, buffer, sizeof bytes) == 0);
    for (size_t i = 0; i < sizeof bytes; i++) {
        REQUIRE(bytes[i] == pattern(owner, i));
    }
}

static void swap_with_peer(void *message, ssize_t size)
{
    REQUIRE(send(peer_socket, message, size, MSG_NOSIGNAL) == size);
    REQUIRE(recv(peer_socket, message, size, MSG_WAITALL) == size);
}

static void on_free(void *pointer)
{
    hooked_pointer = pointer;
    hook_calls++;
}

static int run_rank(void)
{
    int device_count;
    int max_device_id;
    REQUIRE(MPL_gpu_init(&device_count, &max_device_id) == MPL_SUCCESS);
    if (device_count == 0) {
        return EXIT_NO_GPU;
    }
    REQUIRE(MPL_gpu_free_hook_register(on_free) == MPL_SUCCESS);
    use_first_device();

    void *mine;
    REQUIRE(ncclMemAlloc(&mine, BUFFER_BYTES) == 0);
    fill(mine);
    printf("rank %d: filled %d MiB from ncclMemAlloc at %p\n", rank, BUFFER_BYTES >> 20, mine);

    MPL_gpu_ipc_mem_handle_t handle;
    void *theirs;
    REQUIRE(MPL_gpu_ipc_handle_create(mine, &handle) == MPL_SUCCESS);
    swap_with_peer(&handle, sizeof handle);
    REQUIRE(MPL_gpu_ipc_handle_map(handle, 0, &theirs) == MPL_SUCCESS);
    check(theirs, 1 - rank);
    REQUIRE(MPL_gpu_ipc_handle_unmap(theirs) == MPL_SUCCESS);
    printf("rank %d: mapped rank %d's buffer, and every byte is right\n", rank, 1 - rank);

    char done = 0;
    swap_with_peer(&done, sizeof done);
    REQUIRE(hook_calls == 0);
    REQUIRE(ncclMemFree(mine) == 0);
    REQUIRE(hook_calls == 1 && hooked_pointer == mine);
    printf("rank %d: the free hook fired once, for %p\n", rank, hooked_pointer);

    REQUIRE(MPL_gpu_finalize() == MPL_SUCCESS);
    return 0;
}

int main(void)
{
    int sockets[2];
    setvbuf(stdout, NULL, _IOLBF, 0);
    REQUIRE(socketpair(AF_UNIX, SOCK_STREAM, 0, sockets) == 0);
    pid_t child = fork();
    REQUIRE(child >= 0);
    rank = child == 0;
    peer_socket = sockets[rank];
    close(sockets[1 - rank]);

    int result = run_rank();
    if (rank == 1) {
        return result;
    }
    int status;
    REQUIRE(waitpid(child, &status, 0) == child);
    REQUIRE(WIFEXITED(status) && WEXITSTATUS(status) == result);
    puts(result == EXIT_NO_GPU ? "No GPU found." : "The demo passed.");
    return result;
}
