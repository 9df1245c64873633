/* Pointer queries give, byte for byte, what they give in a process where the driver answers. */
#include "answers.h"

#include <dlfcn.h>

#define UNWRITTEN 0x5c5c5c5c5c5c5c5cull

/* These may be remembered. The last may not. */
static const CUpointer_attribute names[] = {
    CU_POINTER_ATTRIBUTE_CONTEXT,        CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
    CU_POINTER_ATTRIBUTE_DEVICE_POINTER, CU_POINTER_ATTRIBUTE_HOST_POINTER,
    CU_POINTER_ATTRIBUTE_IS_MANAGED,     CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
    CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE, CU_POINTER_ATTRIBUTE_BUFFER_ID,
    CU_POINTER_ATTRIBUTE_MAPPED,
};
enum { NAMES = COUNT(names), MAX_ANSWERS = 40000 };

struct answers {
    size_t count;
    struct answer {
        uint64_t value;
        short code;
        unsigned char situation, kind, name, form;
    } all[MAX_ANSWERS];
};

static struct answers *answers;
static struct buffer buffers[KINDS + 2];
static CUcontext primary, other;
static unsigned char situation;

/* Addresses, handles and ids differ between processes, so each is put in a form that does not. */
static uint64_t comparable(CUpointer_attribute name, uint64_t value, const char *ptr)
{
    uint64_t id = UNWRITTEN, unused;
    if (value == 0 || value == UNWRITTEN) {
        return value;
    }
    switch (name) {
    case CU_POINTER_ATTRIBUTE_CONTEXT:
        return value == (uintptr_t)primary ? 1 : value == (uintptr_t)other ? 2 : 3;
    case CU_POINTER_ATTRIBUTE_DEVICE_POINTER:
    case CU_POINTER_ATTRIBUTE_HOST_POINTER:
        return value == (uintptr_t)ptr ? 1 : 2;
    case CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE:
        return 1;
    case CU_POINTER_ATTRIBUTE_BUFFER_ID:
        cuPointerGetAttributes(2, (CUpointer_attribute *)&names[NAMES - 2], (void *[]){&id, &unused},
                               DEVICE_ADDRESS(ptr));
        return value == id ? 1 : 2;
    default:
        return value;
    }
}

static void note(size_t kind, size_t name, int form, CUresult code, uint64_t value, const char *ptr)
{
    CHECK(answers->count < MAX_ANSWERS);
    answers->all[answers->count++] = (struct answer){
        comparable(names[name], value, ptr), (short)code,         situation,
        (unsigned char)kind,                 (unsigned char)name, (unsigned char)form};
}

/* Runtimes get the driver's own entry point, where `dlsym` gives gpumem's function. */
static void *entry_point(void)
{
    void *entry;
    CHECK_OK(cuGetProcAddress("cuPointerGetAttribute", &entry, 12000, 0, NULL));
    return entry;
}

static void ask_about(size_t kind, const char *ptr)
{
    uint64_t values[NAMES];
    void *places[NAMES];
    for (size_t i = 0; i < NAMES; i++) {
        values[i] = UNWRITTEN;
        places[i] = &values[i];
    }
    CUresult code = cuPointerGetAttributes(NAMES - 1, (CUpointer_attribute *)names, places, DEVICE_ADDRESS(ptr));
    for (size_t i = 0; i < NAMES; i++) {
        note(kind, i, 0, code, values[i], ptr);
    }
    __typeof__(cuPointerGetAttribute) *ways[] = {DRIVER(cuPointerGetAttribute), entry_point()};
    for (size_t i = 0; i < NAMES * 2; i++) {
        uint64_t value = UNWRITTEN;
        code = ways[i % 2](&value, names[i / 2], DEVICE_ADDRESS(ptr));
        note(kind, i / 2, 1 + (int)(i % 2), code, value, ptr);
    }
    note(kind, 1, 3, cuPointerGetAttribute(NULL, names[1], DEVICE_ADDRESS(ptr)), 0, ptr);
}

static void ask_about_all(void *unused)
{
    (void)unused;
    situation++;
    for (size_t kind = 0; kind < COUNT(buffers); kind++) {
        const struct buffer *it = &buffers[kind];
        size_t offsets[] = {0, 0, 8, it->size / 2, it->size - 1, it->size - 1};
        for (size_t i = 0; i < COUNT(offsets) && it->ptr != NULL; i++) {
            ask_about(kind, it->ptr + offsets[i]);
        }
    }
}

static void collect(void *state)
{
    char on_stack[64];
    answers = state;
    use_device(0);
    CHECK_OK(cuCtxGetCurrent(&primary));
    for (enum kind kind = 0; kind < KINDS; kind++) {
        buffers[kind] = buffer_new(kind, kind == PITCHED ? 4 * KIB : 2 * PAGE);
    }
    buffers[KINDS] = (struct buffer){.ptr = on_stack, .size = sizeof on_stack};
    buffers[KINDS + 1] = (struct buffer){.ptr = vmm_reserve(PAGE), .size = PAGE};
    ask_about_all(NULL);

    CHECK_OK(cuCtxSetCurrent(NULL));
    ask_about_all(NULL);
    other = new_context(0);
    ask_about_all(NULL);
    CHECK_OK(cuCtxSetCurrent(primary));

    /* What was known of host memory must not outlast its registration, either way. */
    ask_about_all(NULL);
    CHECK_OK(cudaHostRegister(buffers[PAGEABLE].ptr, buffers[PAGEABLE].size, 0));
    CHECK_OK(cudaHostUnregister(buffers[REGISTERED].ptr));
    ask_about_all(NULL);

    cudaStream_t stream = new_stream();
    CHECK_OK(cudaLaunchHostFunc(stream, ask_about_all, NULL));
    CHECK_OK(cudaStreamSynchronize(stream));

    static const enum kind freed[] = {PLAIN, MANAGED, PINNED};
    for (size_t i = 0; i < COUNT(freed); i++) {
        ask_about(freed[i], buffers[freed[i]].ptr);
        buffer_free(buffers[freed[i]]);
        ask_about(freed[i], buffers[freed[i]].ptr);
        buffers[freed[i]] = buffer_new(freed[i], 2 * PAGE);
    }
    ask_about_all(NULL);

    CHECK_OK(cudaDeviceReset());
    memset(buffers, 0, KINDS * sizeof *buffers);
    ask_about_all(NULL);
}

CASE(every_answer_is_the_drivers, .env = {"GPUMEM_MALLOC_CACHE=off"})
{
    static struct answers ours, drivers;
    IN_NEW_PROCESS(LIST("GPUMEM_SHARE=off"), collect, &drivers);
    collect(&ours);
    CHECK(ours.count > 10000 && ours.count == drivers.count);
    for (size_t i = 0; i < ours.count; i++) {
        struct answer *it = &ours.all[i];
        doing("situation %d, kind %d, attribute %d, form %d", it->situation, it->kind,
              names[it->name], it->form);
        CHECK_EQ(it->code, drivers.all[i].code);
        CHECK_EQ(it->value, drivers.all[i].value);
    }
}

CASE(repeated_queries_do_not_reach_the_driver, .needs = SIMULATOR)
{
    static const enum kind kinds[] = {PAGEABLE, PINNED, REGISTERED, PLAIN, MANAGED};
    use_device(0);
    for (size_t i = 0; i < COUNT(kinds); i++) {
        doing("%s", kind_name(kinds[i]));
        char *ptr = buffer_new(kinds[i], PAGE).ptr;
        uint64_t before = 0;
        for (int round = 0; round < 10; round++) {
            struct cudaPointerAttributes attributes;
            unsigned type;
            CHECK_OK(cudaPointerGetAttributes(&attributes, ptr + round));
            CHECK_EQ(cuPointerGetAttribute(&type, CU_POINTER_ATTRIBUTE_MEMORY_TYPE, DEVICE_ADDRESS(ptr)),
                     kinds[i] == PAGEABLE ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS);
            uint64_t calls = SIM(calls)("cuPointerGetAttribute") + SIM(calls)("cuPointerGetAttributes");
            CHECK(round < 2 || calls == before);
            before = calls;
        }
    }
}

/* The driver's entry point logs each refusal, which takes twenty times as long as gpumem's answer. */
CASE(a_query_that_is_looked_up_in_the_driver_passes_no_entry_point)
{
    Dl_info looked_up, entry;
    use_device(0);
    CHECK(dladdr((void *)DRIVER(cuPointerGetAttribute), &looked_up) && dladdr(entry_point(), &entry));
    CHECK(strstr(looked_up.dli_fname, "libgpumem.so"));
    CHECK(strstr(entry.dli_fname, "libcuda.so"));
}
