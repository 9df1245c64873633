/* MPL's functions, as MPICH 3.4.1 calls them. */
#include "support.h"

TEST(the_abi_is_that_of_mpich_3_4_1, .modes = INTERCEPT_ON)
{
    MPL_gpu_type_t support;
    MPL_gpu_device_handle_t handle;
    int id;
    CHECK_EQ(sizeof(MPL_gpu_ipc_mem_handle_t), 64);
    CHECK_EQ(sizeof(MPL_pointer_attr_t), 8);
    CHECK_EQ(offsetof(MPL_pointer_attr_t, device), 4);
    CHECK_EQ(MPL_SUCCESS, 0);
    CHECK_EQ(MPL_ERR_GPU_INTERNAL, 13);
    CHECK_EQ(MPL_GPU_POINTER_UNREGISTERED_HOST, 0);
    CHECK_EQ(MPL_GPU_POINTER_REGISTERED_HOST, 1);
    CHECK_EQ(MPL_GPU_POINTER_DEV, 2);
    CHECK_EQ(MPL_GPU_POINTER_MANAGED, 3);

    CHECK_OK(MPL_gpu_query_support(&support));
    CHECK_EQ(support, 1);
    CHECK_OK(MPL_gpu_get_dev_handle(3, &handle));
    CHECK_EQ(handle, 3);
    CHECK_OK(MPL_gpu_get_dev_id(handle, &id));
    CHECK_EQ(id, 3);
}

TEST(device_and_host_memory_come_and_go)
{
    static char pageable[64 * KIB];
    void *ptr;
    start_mpl();
    record_frees(0);

    /* Before the thread has a context. */
    CHECK_OK(MPL_gpu_malloc_host(&ptr, 1000));
    memset(ptr, 1, 1000);
    CHECK_TYPE((char *)ptr + 999, MPL_GPU_POINTER_REGISTERED_HOST, 0);
    CHECK_OK(MPL_gpu_free_host(ptr));
    CHECK_UNKNOWN(ptr);
    CHECK_REFUSED(MPL_gpu_free_host(ptr), MPL_ERR_GPU_INTERNAL, "");
    CHECK_OK(MPL_gpu_free_host(NULL));

    CHECK_OK(MPL_gpu_register_host(pageable, sizeof pageable));
    CHECK_TYPE(pageable + 5, MPL_GPU_POINTER_REGISTERED_HOST, 0);
    CHECK_REFUSED(MPL_gpu_register_host(pageable, sizeof pageable), MPL_ERR_GPU_INTERNAL, "regist");
    CHECK_OK(MPL_gpu_unregister_host(pageable));
    CHECK_UNKNOWN(pageable + 5);
    CHECK_REFUSED(MPL_gpu_unregister_host(pageable), MPL_ERR_GPU_INTERNAL, "regist");
    CHECK_NOTHING_FREED();

    CHECK_OK(MPL_gpu_malloc(&ptr, 1000, 0));
    CHECK_TYPE(ptr, MPL_GPU_POINTER_DEV, 0);
    CHECK_BOUNDS((char *)ptr + 999, ptr, 1000);
    write_pattern(ptr, 1000, 1);
    CHECK_PATTERN(ptr, 1000, 1);
    CHECK_REFUSED(MPL_gpu_free((char *)ptr + 4), MPL_ERR_GPU_INTERNAL, "");
    CHECK_OK(MPL_gpu_free(ptr));
    CHECK_FREED(ptr, 1000);
    CHECK_REFUSED(MPL_gpu_free(ptr), MPL_ERR_GPU_INTERNAL, "");
    CHECK_OK(MPL_gpu_free(NULL));

    CHECK_OK(MPL_gpu_malloc(&ptr, 0, 0));
    CHECK_EQ(ptr, NULL);
    CHECK_OK(MPL_gpu_malloc_host(&ptr, 0));
    CHECK_EQ(ptr, NULL);
    CHECK_REFUSED(MPL_gpu_malloc(&ptr, 1024 * GIB, 0), MPL_ERR_GPU_INTERNAL, "memory");
    CHECK_NOTHING_FREED();
    CHECK_OK(MPL_gpu_finalize());
}

#define CHECK_MPL_REFUSES(call, cause) CHECK_REFUSED(call, MPL_ERR_GPU_INTERNAL, cause)

TEST(bad_arguments_are_refused, .modes = INTERCEPT_ON)
{
    int count = start_mpl();
    int ids[64];
    void *ptr;
    uintptr_t size;
    MPL_gpu_ipc_mem_handle_t handle;
    char *buffer = cuda_alloc(KIB);
    CHECK_OK(MPL_gpu_ipc_handle_create(buffer, &handle));

    CHECK_MPL_REFUSES(MPL_gpu_init(NULL, NULL), "null");
    CHECK_MPL_REFUSES(MPL_gpu_query_support(NULL), "null");
    CHECK_MPL_REFUSES(MPL_gpu_query_pointer_attr(buffer, NULL), "null");
    CHECK_MPL_REFUSES(MPL_gpu_get_buffer_bounds(ids, &ptr, &size), format_text("%p", (void *)ids));
    CHECK_MPL_REFUSES(MPL_gpu_get_dev_id(0, NULL), "null");
    CHECK_MPL_REFUSES(MPL_gpu_get_dev_handle(0, NULL), "null");
    CHECK_MPL_REFUSES(MPL_gpu_get_global_dev_ids(NULL, count), "null");
    CHECK_MPL_REFUSES(MPL_gpu_get_global_dev_ids(ids, count + 1), "");
    CHECK_MPL_REFUSES(MPL_gpu_malloc(NULL, KIB, 0), "null");
    CHECK_MPL_REFUSES(MPL_gpu_malloc(&ptr, KIB, -1), "device");
    CHECK_MPL_REFUSES(MPL_gpu_malloc(&ptr, KIB, count), "device");
    CHECK_MPL_REFUSES(MPL_gpu_malloc_host(NULL, KIB), "null");
    CHECK_MPL_REFUSES(MPL_gpu_register_host(NULL, KIB), "");
    CHECK_MPL_REFUSES(MPL_gpu_free_hook_register(NULL), "null");
    CHECK_MPL_REFUSES(MPL_gpu_ipc_handle_create(buffer, NULL), "null");
    CHECK_MPL_REFUSES(MPL_gpu_ipc_handle_map(handle, 0, NULL), "null");
    CHECK_MPL_REFUSES(MPL_gpu_ipc_handle_map(handle, count, &ptr), "device");
    CHECK_MPL_REFUSES(MPL_gpu_ipc_handle_unmap(ids), format_text("%p", (void *)ids));
}

struct message {
    MPL_gpu_ipc_mem_handle_t handle;
    size_t offset;
    int device;
};

static void receive_and_reply(void *state)
{
    struct message *message = state;
    void *base;
    start_mpl();
    use_device(0);
    CHECK_OK(MPL_gpu_ipc_handle_map(message->handle, message->device, &base));
    CHECK_EQ(current_device(), 0);
    CHECK_PATTERN((char *)base + message->offset, KIB, 1);
    write_pattern((char *)base + message->offset, KIB, 2);
    CHECK_OK(MPL_gpu_ipc_handle_unmap(base));
    CHECK_EQ(current_device(), 0);

    memset(&message->handle, 0xff, sizeof message->handle);
    CHECK_MPL_REFUSES(MPL_gpu_ipc_handle_map(message->handle, message->device, &base), "handle");
    CHECK_EQ(current_device(), 0);
    CHECK_OK(MPL_gpu_finalize());
}

static void *hooked;

static void note_free(void *ptr)
{
    CHECK_EQ(hooked, NULL);
    hooked = ptr;
}

static void send_from_the_middle(struct peer peer, char *buffer, int device)
{
    struct message message = {.offset = MIB + 64, .device = device};
    void *base;
    uintptr_t size;
    write_pattern(buffer + message.offset, KIB, 1);
    CHECK_OK(MPL_gpu_get_buffer_bounds(buffer + message.offset, &base, &size));
    CHECK_EQ(base, buffer);
    CHECK_OK(MPL_gpu_ipc_handle_create(base, &message.handle));
    ON_PEER(peer, receive_and_reply, &message);
    CHECK_PATTERN(buffer + message.offset, KIB, 2);
}

TEST(two_ranks_share_a_block_and_the_hook_sees_its_free)
{
    struct peer peer = peer_start(NULL);
    start_mpl();
    CHECK_OK(MPL_gpu_free_hook_register(note_free));
    char *block = nccl_alloc(PAGE);
    send_from_the_middle(peer, block, 0);
    CHECK_EQ(hooked, NULL);
    CHECK_OK(ncclMemFree(block));
    CHECK_EQ(hooked, block);
    peer_finish(peer);
}

TEST(the_current_device_is_unchanged_on_every_path, .needs = SIMULATOR, .devices = 2)
{
    struct peer peer = peer_start(NULL);
    void *ptr;
    start_mpl();
    use_device(1);
    char *block = nccl_alloc(PAGE);
    use_device(0);

    CHECK_OK(MPL_gpu_malloc(&ptr, PAGE, 1));
    CHECK_EQ(current_device(), 0);
    CHECK_TYPE(ptr, MPL_GPU_POINTER_DEV, 1);
    send_from_the_middle(peer, ptr, 1);
    send_from_the_middle(peer, block, 1);
    CHECK_EQ(current_device(), 0);
    CHECK_OK(MPL_gpu_free(ptr));
    CHECK_EQ(current_device(), 0);
    CHECK_MPL_REFUSES(MPL_gpu_malloc(&ptr, 1024 * GIB, 1), "memory");
    CHECK_EQ(current_device(), 0);
    peer_finish(peer);
}
