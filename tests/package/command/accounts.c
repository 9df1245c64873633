/* A program that takes memory in every way that a report must account for. A comment marks each line
 * that a test looks for.
 *
 *   accounts SCENARIO [ARGUMENT]
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cuda.h>
#include <cuda_runtime_api.h>

#define MIB ((size_t)1 << 20)
#define OK(call) ((call) == 0 ? (void)0 : (fprintf(stderr, "%s failed\n", #call), _exit(1)))
#define APART __attribute__((noinline))

static void *block;
static volatile int calls;

static void use_scratch(size_t size)
{
    void *scratch;
    OK(cudaMalloc(&scratch, size)); /* scratch */
    OK(cudaFree(scratch));
}

static void run_graph(cudaStream_t stream, int frees)
{
    cudaGraph_t graph;
    cudaGraphExec_t executable;
    OK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    OK(cudaMallocAsync(&block, 4 * MIB, stream)); /* in a graph */
    if (frees == 1) {
        OK(cudaFreeAsync(block, stream));
    }
    OK(cudaStreamEndCapture(stream, &graph));
    OK(cudaGraphInstantiateWithFlags(&executable, graph, cudaGraphInstantiateFlagAutoFreeOnLaunch));
    OK(cudaGraphLaunch(executable, stream));
    OK(cudaStreamSynchronize(stream));
    OK(cudaGraphExecDestroy(executable) || cudaGraphDestroy(graph));
    if (frees == 2) {
        OK(cudaFree(block));
    }
}

static void build_graph(cudaStream_t stream, int frees)
{
    CUgraph graph;
    CUgraphNode node;
    CUgraphExec executable;
    CUgraphNodeParams allocation = {.type = CU_GRAPH_NODE_TYPE_MEM_ALLOC};
    allocation.alloc.poolProps.allocType = CU_MEM_ALLOCATION_TYPE_PINNED;
    allocation.alloc.poolProps.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
    allocation.alloc.bytesize = 4 * MIB;
    OK(cuGraphCreate(&graph, 0));
    OK(cuGraphAddNode(&node, graph, NULL, NULL, 0, &allocation)); /* a node */
    if (frees) {
        CUgraphNodeParams release = {.type = CU_GRAPH_NODE_TYPE_MEM_FREE};
        release.free.dptr = allocation.alloc.dptr;
        OK(cuGraphAddNode(&node, graph, &node, NULL, 1, &release));
    }
    OK(cuGraphInstantiate(&executable, graph, 0) || cuGraphLaunch(executable, stream));
    OK(cuStreamSynchronize(stream) || cuGraphExecDestroy(executable) || cuGraphDestroy(graph));
}

/* Takes 4 MiB in one way, and gives it back unless `frees` is 0. */
static void take(const char *way, cudaStream_t stream, int frees)
{
#define IS(name) (strcmp(way, name) == 0)
    if (IS("graph")) {
        run_graph(stream, frees);
    } else if (IS("node")) {
        build_graph(stream, frees);
    } else if (IS("pinned")) {
        OK(cudaMallocHost(&block, 4 * MIB)); /* pinned */
        OK(frees && cudaFreeHost(block));
    } else if (IS("registered")) {
        block = aligned_alloc(4096, 4 * MIB);
        OK(cudaHostRegister(block, 4 * MIB, 0)); /* registered */
        OK(frees && cudaHostUnregister(block));
    } else if (IS("array")) {
        CUarray array;
        CUDA_ARRAY_DESCRIPTOR shape = {1024, 512, CU_AD_FORMAT_FLOAT, 2};
        OK(cuArrayCreate(&array, &shape)); /* array */
        OK(frees && cuArrayDestroy(array));
    } else if (IS("pitched")) {
        size_t pitch;
        OK(cudaMallocPitch(&block, &pitch, 4096, 1024)); /* pitched */
        OK(frees && cudaFree(block));
    } else if (IS("module")) {
        CUmodule module;
        CUdeviceptr address;
        OK(cuModuleLoadData(&module, "image"));
        OK(cuModuleGetGlobal(&address, NULL, module, "big")); /* module */
        OK(frees && cuModuleUnload(module));
    } else if (IS("pool")) {
        OK(cudaMallocAsync(&block, 4 * MIB, stream));
        OK(frees && cudaFreeAsync(block, stream));
    } else if (IS("new-pool")) {
        cudaMemPool_t pool;
        struct cudaMemPoolProps properties = {.allocType = cudaMemAllocationTypePinned};
        unsigned long long everything = -1;
        properties.location.type = cudaMemLocationTypeDevice;
        OK(cudaMemPoolCreate(&pool, &properties));
        OK(cudaMemPoolSetAttribute(pool, cudaMemPoolAttrReleaseThreshold, &everything));
        OK(cudaMallocFromPoolAsync(&block, 4 * MIB, pool, stream) || cudaFreeAsync(block, stream));
        OK(cudaStreamSynchronize(stream) || (frees && cudaMemPoolDestroy(pool)));
    } else if (IS("handle")) {
        CUmemGenericAllocationHandle handle;
        CUmemAllocationProp properties = {.type = CU_MEM_ALLOCATION_TYPE_PINNED};
        properties.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
        OK(cuMemCreate(&handle, 4 * MIB, &properties, 0));
        OK(frees && cuMemRelease(handle));
    } else {
        OK(!IS("nothing"));
    }
#undef IS
}

APART static void *device_alloc(size_t size)
{
    OK(cudaMalloc(&block, size)); /* innermost */
    return block;
}

APART static void *get_buffer(size_t size)
{
    void *buffer = device_alloc(size);
    calls++;
    return buffer;
}

APART static void make_vector(size_t size)
{
    get_buffer(size); /* vector */
    calls++;
}

static void use_wrappers(void)
{
    get_buffer(10 * MIB); /* first caller */
    get_buffer(8 * MIB);
    get_buffer(6 * MIB);
    make_vector(4 * MIB); /* makes a vector */
}

/* Many lines call this step too, but the sizes are its own. */
APART static void solve(void)
{
    use_scratch(8 * MIB);
    OK(cudaMalloc(&block, 2 * MIB)); /* leaks in a step */
    calls++;
}

static void solve_often(void)
{
    for (int step = 0; step < 10; step++) {
        solve();
        solve();
        solve();
        solve();
    }
}

/* Maps 4 MiB at 40 addresses: the same memory each time, or with `renews` new memory. */
static void map_often(int renews)
{
    CUdeviceptr base;
    CUmemGenericAllocationHandle handle;
    CUmemAllocationProp properties = {.type = CU_MEM_ALLOCATION_TYPE_PINNED};
    properties.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
    OK(cuMemAddressReserve(&base, 40 * 4 * MIB, 0, 0, 0));
    for (int step = 0; step < 40; step++) {
        if (step == 0 || renews) {
            OK(cuMemCreate(&handle, 4 * MIB, &properties, 0));
        } else {
            OK(cuMemRetainAllocationHandle(&handle, (void *)base));
        }
        OK(cuMemMap(base + step * 4 * MIB, 4 * MIB, 0, handle, 0)); /* maps */
        OK(cuMemRelease(handle));
        use_scratch(8 * MIB);
    }
    OK(cuMemUnmap(base, 2 * 4 * MIB));
}

/* A child holds most of the device, and the parent runs out as it sets up. */
static void crowd_out(void)
{
    int ready[2], done[2];
    char byte = 0;
    OK(pipe(ready) || pipe(done));
    pid_t child = fork();
    if (child == 0) {
        close(done[1]);
        OK(cudaMalloc(&block, 200 * MIB));
        _exit(write(ready[1], &byte, 1) != 1 || read(done[0], &byte, 1) != 0);
    }
    OK(read(ready[0], &byte, 1) != 1);
    printf("%d\n", (int)child);
    while (cudaMalloc(&block, 4 * MIB) == cudaSuccess) { /* crowded out */
        calls++;
    }
    close(done[1]);
    wait(NULL);
}

int main(int argc, char **argv)
{
    const char *scenario = argv[1];
    cudaStream_t stream;
#define IS(name) (strcmp(scenario, name) == 0)
    if (IS("crowded")) {
        crowd_out();
        return 0;
    }
    OK(cudaStreamCreate(&stream)); /* starts CUDA */
    if (IS("leak") || IS("healthy")) {
        for (int step = 0; step < 40; step++) {
            use_scratch(8 * MIB);
            take(argv[2], stream, IS("leak") ? 0 : 1 + step % 2);
        }
    } else if (IS("everything")) {
        for (int way = 2; way < argc; way++) {
            take(argv[way], stream, 0);
        }
        for (int cell = 0; cell < 10; cell++) {
            OK(cudaMalloc(&block, MIB + 4096));
        }
        /* A reading follows after a few more calls. */
        for (int cell = 0; cell < 8; cell++) {
            OK(cudaMallocManaged(&block, 2 * MIB, cudaMemAttachGlobal));
        }
    } else if (IS("spiky")) {
        for (int step = 0; step < 44; step++) {
            OK(cudaMalloc(&block, 2 * MIB)); /* leaks beside spikes */
            usleep(2000);
            use_scratch(200 * MIB);
            usleep(2000);
        }
    } else if (IS("wrappers")) {
        use_wrappers();
    } else if (IS("steps")) {
        solve_often();
    } else if (IS("handles")) {
        for (int step = 0; step < 40; step++) {
            take("handle", stream, 0);
        }
    } else if (IS("contexts")) {
        for (int step = 0; step < 40; step++) {
            CUcontext context;
            take("array", stream, 0);
            OK(cuCtxCreate(&context, NULL, 0, 0));
            take("array", stream, 0);
            OK(cuCtxDestroy(context));
        }
    } else if (IS("aliases") || IS("mappings")) {
        map_often(IS("mappings"));
    } else if (IS("ends-with")) {
        /* So many calls have come before the last one that it is followed by no reading. */
        take(argv[2], stream, 0);
        for (int step = 0; step < 130; step++) {
            use_scratch(64 * MIB);
        }
        for (int step = 0; step < 10; step++) {
            take(argv[3], stream, 0);
        }
    } else if (IS("resets")) {
        /* One block is freed before each reset, and the reset frees the other. */
        for (int step = 0; step < 40; step++) {
            OK(cudaMallocManaged(&block, 4 * MIB, cudaMemAttachGlobal));
            use_scratch(8 * MIB);
            OK(cudaDeviceReset());
        }
    } else if (IS("unkeepable")) {
        /* One block is shared by the program itself, and the other is beyond the cache's cap. */
        size_t free_bytes, total;
        cudaIpcMemHandle_t handle;
        OK(cudaMemGetInfo(&free_bytes, &total));
        for (int step = 0; step < 10; step++) {
            OK(cudaMalloc(&block, 8 * MIB) || cudaIpcGetMemHandle(&handle, block) || cudaFree(block));
            OK(cudaMalloc(&block, total / 3) || cudaFree(block));
        }
    } else if (IS("unlaunched")) {
        for (int step = 0; step < 40; step++) {
            cudaGraph_t graph;
            OK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
            OK(cudaMallocAsync(&block, 4 * MIB, stream));
            OK(cudaStreamEndCapture(stream, &graph) || cudaGraphDestroy(graph));
            use_scratch(MIB);
        }
    } else if (IS("too-much")) {
        OK(cudaMallocHost(&block, (size_t)1 << 50) != cudaErrorMemoryAllocation);
    } else if (IS("closes")) {
        OK(close(2) || fopen(argv[2], "w") == NULL);
    } else if (IS("waits")) {
        use_scratch(MIB);
        puts("ready");
        fflush(stdout);
        getchar();
    }
    return 0;
}
