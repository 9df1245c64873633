/* The gpumem_* functions that no other group covers. */
#include "support.h"

static void expect_no_error_yet(int unused)
{
    (void)unused;
    CHECK_EQ(strlen(gpumem_last_error()), 0);
    CHECK_INVALID(gpumem_free_hook_remove(12345), "12345");
}

TEST(version_and_last_error, .modes = INTERCEPT_ON)
{
    unsigned part;
    CHECK_EQ(sscanf(gpumem_version(), "%u.%u.%u", &part, &part, &part), 3);
    CHECK_EQ(strlen(gpumem_last_error()), 0);
    CHECK_INVALID(gpumem_free_hook_remove(777), "777");
    run_threads(1, expect_no_error_yet);
    CHECK_CONTAINS(gpumem_last_error(), "777");
    CHECK_EQ(gpumem_serves_nccl(), 1);
}

TEST(statistics_fit_older_and_newer_callers, .needs = SIMULATOR, .modes = INTERCEPT_ON)
{
    struct {
        gpumem_stats_t known;
        uint64_t future;
    } newer;
    nccl_alloc(PAGE);
    memset(&newer, 0xff, sizeof newer);
    CHECK_OK(gpumem_get_stats(&newer.known, sizeof(uint64_t)));
    CHECK_EQ(newer.known.live_blocks, 1);
    CHECK_EQ(newer.known.live_bytes, UINT64_MAX);
    CHECK_OK(gpumem_get_stats(&newer.known, sizeof newer));
    CHECK_EQ(newer.known.live_bytes, PAGE);
    CHECK_EQ(newer.future, 0);
}

TEST(native_calls_allocate_and_explain)
{
    char text[512];
    void *ptr;
    CHECK_OK(gpumem_device_alloc(&ptr, 1000, 0));
    CHECK_OK(gpumem_explain((char *)ptr + 8, text, sizeof text));
    CHECK_CONTAINS(text, format_text("%p", ptr));
    CHECK_CONTAINS(text, "1000");
    CHECK_CONTAINS(text, "device 0");

    memset(text, 'x', sizeof text);
    CHECK_REFUSED(gpumem_explain(ptr, text, 8), GPUMEM_ERR_LIMIT, "room for 8");
    CHECK_EQ(strnlen(text, sizeof text), 7);
    CHECK_EQ(text[8], 'x');
    CHECK_OK(gpumem_device_free(ptr));
    CHECK_UNKNOWN(ptr);
    CHECK_REFUSED(gpumem_device_alloc(&ptr, 1024 * GIB, 0), GPUMEM_ERR_OUT_OF_MEMORY, "memory");

    CHECK_OK(gpumem_explain(text, text, sizeof text));
    CHECK_CONTAINS(text, "host");
    CHECK_OK(gpumem_host_alloc(&ptr, 1000));
    CHECK_TYPE(ptr, MPL_GPU_POINTER_REGISTERED_HOST, 0);
    CHECK_OK(gpumem_host_free(ptr));
    CHECK_OK(gpumem_host_register(text, sizeof text));
    CHECK_TYPE(text, MPL_GPU_POINTER_REGISTERED_HOST, 0);
    CHECK_OK(gpumem_host_unregister(text));
    CHECK_UNKNOWN(text);
}

static void ignore_free(void *base, size_t size, void *user)
{
    (void)base;
    (void)size;
    (void)user;
}

TEST(bad_native_arguments_are_refused, .needs = SIMULATOR, .modes = INTERCEPT_ON)
{
    struct share share = share_new(NCCL, PAGE, 1);
    void *ptr;
    size_t size;
    uint64_t id;
    int number;
    CHECK_INVALID(gpumem_get_stats(NULL, sizeof(gpumem_stats_t)), "null");
    CHECK_INVALID(gpumem_free_hook_add(NULL, NULL, 0, &id), "null");
    CHECK_INVALID(gpumem_free_hook_add(ignore_free, NULL, 0x80, &id), "flag");
    CHECK_INVALID(gpumem_pointer_query(share.ptr, NULL), "null");
    CHECK_INVALID(gpumem_buffer_bounds(NULL, &ptr, &size), "");
    CHECK_INVALID(gpumem_explain(share.ptr, NULL, 100), "null");
    CHECK_INVALID(gpumem_ipc_export(share.ptr, NULL), "null");
    CHECK_INVALID(gpumem_ipc_export_fabric(share.ptr, NULL), "null");
    CHECK_INVALID(gpumem_ipc_map(NULL, 0, 0, &ptr, NULL), "null");
    CHECK_INVALID(gpumem_ipc_map(&share.handle, 0, 0, NULL, NULL), "null");
    CHECK_INVALID(gpumem_ipc_map(&share.handle, 0, 0x80, &ptr, NULL), "flag");
    CHECK_INVALID(gpumem_ipc_unmap(NULL), "");
    CHECK_INVALID(gpumem_device_count(NULL), "null");
    CHECK_INVALID(gpumem_device_global_id(0, NULL), "null");
    CHECK_INVALID(gpumem_device_alloc(NULL, KIB, 0), "null");
    CHECK_INVALID(gpumem_host_alloc(NULL, KIB), "null");
    CHECK_INVALID(gpumem_device_global_id(1, &number), "no device 1");
    CHECK_INVALID(gpumem_device_global_id(-1, &number), "no device -1");
    CHECK_EQ(gpumem_ipc_is_current(NULL, share.ptr), 0);
    CHECK_EQ(gpumem_ipc_can_export(NULL), 0);
}
