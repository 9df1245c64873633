/* Symbols, sizes and offsets, as each MPICH's own headers have them. */
#include "adapter.h"

_Static_assert(offsetof(struct attr, device_attr) == 8, "as in MPL");
_Static_assert(sizeof(struct attr) == (CUDART_VERSION < 13000 ? 32 : 96), "as in MPL");
_Static_assert(sizeof(struct handle) == 72, "as in MPL from 4.3.1");

static const struct {
    int first;
    int last;
    const char *names;
} imports[] = {
    {40, 50,
     "finalize free free_hook_register free_host get_buffer_bounds get_dev_count "
     "get_dev_id_from_attr global_to_local_dev_id init ipc_handle_create ipc_handle_map "
     "ipc_handle_unmap local_to_global_dev_id malloc malloc_host query_pointer_attr query_support "
     "register_host unregister_host"},
    {41, 50,
     "dev_affinity_to_env enqueue_trigger enqueue_wait event_complete event_init_count "
     "event_is_complete get_dev_list launch_hostfn stream_is_valid"},
    {42, 50, "fast_memcpy get_root_device imemcpy info ipc_handle_destroy query_is_same_dev test"},
    {42, 42, "query_pointer_is_dev query_pointer_is_strict_dev"},
    {42, 43, "init_device_mappings"},
    {43, 50, "attr_is_dev attr_is_strict_dev ipc_handle_is_valid"},
};

TEST(each_adapter_has_its_own_versions_symbols, .modes = INTERCEPT_ON)
{
    EACH_SERIES(series, 40) {
        for (size_t i = 0; i < COUNT(imports); i++) {
            char *names = strdup(imports[i].names);
            for (char *name = strtok(names, " "); name != NULL; name = strtok(NULL, " ")) {
                doing("MPL_gpu_%s in series %d", name, series);
                CHECK_EQ(find_in_adapter(format_text("MPL_gpu_%s", name)) != NULL,
                         imports[i].first <= series && series <= imports[i].last);
            }
            free(names);
        }
    }
}

TEST(info_enables_ipc_and_keeps_mpichs_caches_bypassed, .modes = INTERCEPT_ON)
{
    EACH_SERIES(series, 42) {
        /* 4.3 puts max_cache_entries before the flags. */
        size_t flags = series == 42 ? 4 : 8;
        size_t enable_ipc = flags + 2;
        size_t specialized_cache = flags + 8;
        char *info = find_in_adapter("MPL_gpu_info");
        char expected[20] = {0};
        expected[enable_ipc] = expected[specialized_cache] = true;
        memset(info, 0, flags + 12);
        info[specialized_cache] = true;
        CHECK_OK(CALL(int, init, int)(0));
        CHECK_OK(memcmp(info, expected, flags + 12));
    }
}

TEST(attributes_match_the_runtimes_within_cuda_12s_32_bytes)
{
    use_device(0);
    for (enum kind kind = 0; kind < KINDS; kind++) {
        struct buffer buffer = buffer_new(kind, PAGE);
        struct cudaPointerAttributes expected;
        CHECK_OK(cudaPointerGetAttributes(&expected, buffer.ptr + 8));
        EACH_SERIES(series, 40) {
            struct attr attr = query(buffer.ptr + 8);
            CHECK_EQ(attr.type, expected.type);
            CHECK_EQ(CALL(int, get_dev_id_from_attr, struct attr *)(&attr), expected.device);
            CHECK_EQ(attr.device_attr.type, expected.type);
            CHECK_EQ(attr.device_attr.device, expected.device);
            CHECK_EQ(attr.device_attr.devicePointer, expected.devicePointer);
            for (size_t i = 32; i < sizeof attr; i++) {
                CHECK_EQ(((char *)&attr)[i], 0x5a);
            }
        }
        buffer_free(buffer);
    }
}

TEST(a_handle_fits_the_64_bytes_of_4_3_0, .modes = INTERCEPT_ON)
{
    use_device(0);
    char *ptr = cuda_alloc(PAGE);
    EACH_SERIES(series, 40) {
        struct handle handle = {.id = 7};
        CHECK_OK(create_handle(ptr, &handle));
        CHECK_EQ(handle.id, 7);
    }
}

TEST(gpumem_links_before_or_after_libmpi, .modes = INTERCEPT_ON)
{
    char output[1024];
    CHECK_OK(run_program(LIST(fixture("mpich-gpumem-first")), NULL, output, sizeof output));
    CHECK_OK(run_program(LIST(fixture("mpich-gpumem-last")), NULL, output, sizeof output));
}

TEST(the_wrong_adapter_fails_at_load, .modes = INTERCEPT_ON)
{
    char output[1024];
    CHECK_EQ(run_program(LIST(fixture("mpich-wrong-adapter")), NULL, output, sizeof output), 127);
    CHECK_CONTAINS(output, "libgpumem-mpich-4.2 cannot serve MPICH 4.0.2");
    CHECK(strstr(output, "main runs") == NULL);
}

TEST(bad_arguments_give_each_versions_own_error, .modes = INTERCEPT_ON)
{
    use_device(0);
    EACH_SERIES(series, 40) {
        struct handle garbage = {0};
        void *ptr;
        size_t size;
        CHECK_REFUSED(CALL(int, query_pointer_attr, void *, void *)(&ptr, NULL), gpu_error(),
                      "NULL");
        CHECK_REFUSED(bounds(&ptr, NULL, &size), gpu_error(), "NULL");
        CHECK_REFUSED(CALL(int, free_hook_register, void *)(NULL), gpu_error(), "NULL");
        CHECK_REFUSED(CALL(int, query_support, int *)(NULL), gpu_error(), "NULL");
        CHECK_REFUSED(CALL(int, local_to_global_dev_id, int)(99), -1, "no device 99");
        CHECK_REFUSED(create_handle(&ptr, &garbage), gpu_error(), "");
        CHECK_REFUSED(map_handle(&garbage, &ptr), gpu_error(), "handle");
        CHECK_REFUSED(unmap(&ptr), gpu_error(), "map");
    }
}

TEST(a_handle_cache_that_the_user_turns_on_gets_a_warning, .modes = INTERCEPT_ON,
     .env = {"MPICH_CH4_IPC_GPU_HANDLE_CACHE=1"})
{
    for (int series = 40; series <= 41; series++) {
        use_series(series);
        CHECK_LOGGED("warning", "unset MPICH_CH4_IPC_GPU_HANDLE_CACHE");
    }
}
