/* Global device ids, for every form of CUDA_VISIBLE_DEVICES. */
#include "support.h"

#include <fcntl.h>

enum { MAX_DEVICES = 16 };

struct view {
    int count;
    int ids[MAX_DEVICES];
    CUuuid uuids[MAX_DEVICES];
};

static void look(void *state)
{
    struct view *view = state;
    int max_id;
    int driver_count = 0;
    int largest = -1;
    CHECK_OK(MPL_gpu_init(&view->count, &max_id));
    if (cuInit(0) == CUDA_SUCCESS) {
        CHECK_OK(cuDeviceGetCount(&driver_count));
    }
    CHECK_EQ(view->count, driver_count);
    CHECK_LE(view->count, MAX_DEVICES);
    CHECK_OK(MPL_gpu_get_global_dev_ids(view->ids, view->count));
    for (int device = 0; device < view->count; device++) {
        int id;
        CHECK_OK(gpumem_device_global_id(device, &id));
        CHECK_EQ(id, view->ids[device]);
        CHECK_LE(0, id);
        CHECK_LE(id, MAX_DEVICES - 1);
        CHECK_OK(cuDeviceGetUuid(&view->uuids[device], device));
        CHECK(!has_context(device));
        largest = id > largest ? id : largest;
    }
    CHECK_EQ(max_id, largest);
    CHECK_UNKNOWN(view);
    CHECK_OK(MPL_gpu_finalize());
}

static struct view view_through(const char *visible)
{
    struct view view = {0};
    doing("CUDA_VISIBLE_DEVICES=%s", visible);
    IN_NEW_PROCESS(LIST(format_text("CUDA_VISIBLE_DEVICES=%s", visible)), look, &view);
    return view;
}

static void expect_ids(const char *visible, const char *expected)
{
    struct view view = view_through(visible);
    char ids[MAX_DEVICES + 1] = "";
    for (int device = 0; device < view.count; device++) {
        ids[device] = (char)('0' + view.ids[device]);
    }
    if (strcmp(ids, expected) != 0) {
        FAIL("the ids are \"%s\", not \"%s\"", ids, expected);
    }
}

/* The simulator's devices 1 and 3 */
#define UUID_1 "51a10000-0000-4000-8000-000000000002"
#define UUID_3 "51a30000-0000-4000-8000-000000000004"

TEST(ids_follow_every_form_of_the_device_list, .needs = SIMULATOR, .modes = INTERCEPT_ON,
     .devices = 4)
{
    expect_ids("0,1,2,3", "0123");
    expect_ids("3,1", "31");
    expect_ids(" 2, 0", "20");
    expect_ids("2,", "2");
    expect_ids("GPU-" UUID_3 ",GPU-" UUID_1, "31");
    expect_ids("GPU-51a2", "2");
    expect_ids("1,9,2", "1");
    expect_ids("2,-1,0", "2");
    expect_ids("3,none,0", "3");
    expect_ids("none", "");
    expect_ids("", "");
    /* Whatever the driver makes of these, the count is the driver's. */
    view_through("GPU-51a");
    view_through("0,GPU-" UUID_3);
    view_through("1 ,2x,3");
}

TEST(a_list_that_the_driver_refuses_is_an_error, .needs = SIMULATOR, .modes = INTERCEPT_ON,
     .env = {"CUDA_VISIBLE_DEVICES=0,0"})
{
    int count;
    int max_id;
    CHECK_REFUSED(MPL_gpu_init(&count, &max_id), MPL_ERR_GPU_INTERNAL, "INVALID_DEVICE");
}

TEST(ids_of_mig_instances_agree_across_ranks, .needs = SIMULATOR, .modes = INTERCEPT_ON,
     .devices = 4, .env = {"GPUMEM_SIM_MIG=1"})
{
    expect_ids("MIG-" UUID_1, "1");
    expect_ids("MIG-" UUID_3, "3");
}

TEST(without_nvml_ids_come_from_the_list, .needs = SIMULATOR, .modes = INTERCEPT_ON, .devices = 4)
{
    /* An empty file ahead of the real library makes loading it fail. */
    CHECK_OK(close(creat(format_text("%s/libnvidia-ml.so.1", scratch_dir()), 0644)));
    setenv("LD_LIBRARY_PATH", format_text("%s:%s", scratch_dir(), getenv("LD_LIBRARY_PATH")), 1);
    expect_ids("3,1", "31");
    expect_ids(" 2,9", "2");
}

static const char *uuid_name(CUuuid uuid)
{
    const char *name = "GPU";
    for (int i = 0; i < 16; i++) {
        bool starts_group = i == 0 || i == 4 || i == 6 || i == 8 || i == 10;
        name = format_text("%s%s%02x", name, starts_group ? "-" : "", (unsigned char)uuid.bytes[i]);
    }
    return name;
}

TEST(a_device_has_one_id_however_it_is_named, .modes = INTERCEPT_ON)
{
    struct view all;
    look(&all);
    const char *name = uuid_name(all.uuids[all.count - 1]);
    struct view one = view_through(format_text("%s,none", name));
    CHECK_EQ(one.count, 1);
    CHECK_EQ(one.ids[0], all.ids[all.count - 1]);
    expect_ids("", "");
}

TEST(no_gpu_is_zero_devices, .needs = SIMULATOR, .env = {"GPUMEM_SIM_DEVICES=0"})
{
    struct view view;
    void *ptr;
    look(&view);
    CHECK_EQ(view.count, 0);
    CHECK_REFUSED(ncclMemAlloc(&ptr, MIB), NCCL_CUDA_ERROR, "");
    CHECK_REFUSED(gpumem_device_alloc(&ptr, MIB, 0), GPUMEM_ERR_NO_DEVICE, "");
}
