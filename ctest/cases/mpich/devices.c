/* Device ids, the launcher's calls, and MPICH's own buffers. */
#include "adapter.h"

static int count_devices(int series, int *count, int *highest)
{
    int subdevice = 0;
    return series < 42 ? CALL(int, get_dev_count, int *, int *)(count, highest)
                       : CALL(int, get_dev_count, int *, int *, int *)(count, highest, &subdevice);
}

TEST(device_ids_are_global, .needs = SIMULATOR, .devices = 4, .modes = INTERCEPT_ON,
     .env = {"CUDA_VISIBLE_DEVICES=3,1"})
{
    EACH_SERIES(series, 40) {
        int count, highest;
        CHECK_OK(count_devices(series, &count, &highest));
        CHECK_EQ(count, 2);
        CHECK_EQ(highest, 3);
        CHECK_EQ(CALL(int, local_to_global_dev_id, int)(0), 3);
        CHECK_EQ(CALL(int, global_to_local_dev_id, int)(1), 1);
        CHECK_EQ(CALL(int, global_to_local_dev_id, int)(2), -1);
    }
    EACH_SERIES(series, 41) {
        int count;
        char **names, *value;
        CHECK_OK(CALL(int, get_dev_list, int *, char ***, bool)(&count, &names, false));
        CHECK_OK(CALL(int, dev_affinity_to_env, int, char **, char **)(count, names, &value));
        CHECK_OK(strcmp(value, "3,1"));
        CHECK_OK(CALL(int, dev_affinity_to_env, int, char **, char **)(0, NULL, &value));
        CHECK_OK(strcmp(value, "-1"));
    }
    CHECK(!has_context(0));
}

TEST(no_gpu_is_no_devices, .modes = INTERCEPT_ON, .env = {"CUDA_VISIBLE_DEVICES="})
{
    EACH_SERIES(series, 40) {
        int count, highest;
        CHECK_OK(count_devices(series, &count, &highest));
        CHECK_EQ(count, 0);
        CHECK_EQ(highest, -1);
        CHECK_EQ(query(&count).type, MPL_GPU_POINTER_UNREGISTERED_HOST);
    }
}

TEST(only_4_0_refuses_a_17th_device, .needs = SIMULATOR, .devices = 17, .modes = INTERCEPT_ON)
{
    int count, highest;
    use_series(40);
    CHECK_REFUSED(count_devices(40, &count, &highest), gpu_error(), "allows 16 devices");
    use_series(41);
    CHECK_OK(count_devices(41, &count, &highest));
    CHECK_EQ(count, 17);
}

TEST(mpichs_own_buffers_come_and_go)
{
    use_device(0);
    struct buffer plain = buffer_new(PAGEABLE, PAGE);
    EACH_SERIES(series, 40) {
        void *device, *pinned;
        CHECK_OK(CALL(int, malloc, void **, size_t, int)(&device, PAGE, 0));
        CHECK_OK(CALL(int, malloc_host, void **, size_t)(&pinned, PAGE));
        CHECK_OK(CALL(int, register_host, void *, size_t)(plain.ptr, PAGE));
        CHECK_EQ(query(device).type, MPL_GPU_POINTER_DEV);
        CHECK_EQ(query(pinned).type, MPL_GPU_POINTER_REGISTERED_HOST);
        CHECK_EQ(query(plain.ptr).type, MPL_GPU_POINTER_REGISTERED_HOST);
        CHECK_OK(CALL(int, free, void *)(device));
        CHECK_OK(CALL(int, free_host, void *)(pinned));
        CHECK_OK(CALL(int, unregister_host, void *)(plain.ptr));
        CHECK_EQ(query(device).type, MPL_GPU_POINTER_UNREGISTERED_HOST);
        CHECK_EQ(query(pinned).type, MPL_GPU_POINTER_UNREGISTERED_HOST);
        CHECK_EQ(query(plain.ptr).type, MPL_GPU_POINTER_UNREGISTERED_HOST);
    }
}
