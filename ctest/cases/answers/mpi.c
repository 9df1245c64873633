/* What the caches of MPI libraries need of CUDA's IPC calls. */
#include "answers.h"

enum { SIZE = 3 * PAGE };

CASE(a_free_ends_an_mpis_mapping_and_its_late_close_harms_nothing,
     .env = {"GPUMEM_CACHE=off", "GPUMEM_MALLOC_CACHE=off"})
{
    static const enum caller callers[] = {OPEN_MPI, UCX, MPICH_4_0, OPEN_MPI_6, LIBFABRIC};
    struct peer peer = peer_start(NULL);
    use_device(0);
    for (size_t i = 0; i < COUNT(callers) * 3; i++) {
        enum caller caller = callers[i / 3];
        enum kind kind = (enum kind)(i % 3);
        if (caller == UCX && kind == VMM) {
            continue;
        }
        doing("caller %d, %s", caller, kind_name(kind));
        struct buffer buffer = buffer_new(kind, SIZE);
        struct message old = message_new(caller, buffer.ptr, SIZE, 1);
        ON_PEER(peer, open_and_read, &old);
        buffer_free(buffer);
        ON_PEER(peer, wait_until_unmapped, &old);

        /* These tend to get the address that the late close names. */
        buffer = buffer_new(kind, SIZE);
        struct message next = message_new(i % 2 ? PROGRAM : caller, buffer.ptr, SIZE, 2);
        ON_PEER(peer, open_and_read, &next);
        ON_PEER(peer, close_it, &old);
        ON_PEER(peer, read_again, &next);
        ON_PEER(peer, close_it, &next);
        ON_PEER(peer, try_close, &old);
        CHECK_NE(old.code, CUDA_SUCCESS);
        buffer_free(buffer);
        ON_PEER(peer, wait_until_unmapped, &next);
    }
    peer_finish(peer);
}

static void expect_one_mapping_of_each(void *state)
{
    (void)state;
    CHECK_EQ(stats().map_misses, 2);
}

CASE(a_sent_block_is_recycled_and_its_peer_keeps_the_mapping, .keeps_all = true)
{
    static const enum caller callers[] = {OPEN_MPI, UCX, MPICH_4_0};
    struct peer peer = peer_start(NULL);
    struct message first;
    use_device(0);
    /* The peer then knows the exporter, and need not find it within 100 ms. */
    struct message introduction = message_new(UCX, nccl_alloc(PAGE), PAGE, 30);
    ON_PEER(peer, open_and_read, &introduction);
    for (uint32_t round = 0; round < 3 * COUNT(callers); round++) {
        doing("round %u", round);
        size_t size = SIZE - 8 * KIB * (round * 5 % 7 + !round * 9);
        char *ptr = cuda_alloc(size);
        struct message message = message_new(callers[round / 3], ptr, size, round + 1);
        ON_PEER(peer, open_and_read, &message);
        first = round == 0 ? message : first;
        CHECK(same_handle(&message, &first) && message.id == first.id);
        CHECK_EQ(message.opened, first.opened);
        CHECK_OK(cudaFree(ptr));
    }
    ON_PEER(peer, expect_one_mapping_of_each, &first);

    doing("a handle that the program takes too");
    char *ptr = cuda_alloc(SIZE);
    message_new(UCX, ptr, SIZE, 20);
    message_new(PROGRAM, ptr, SIZE, 20);
    CHECK_OK(cudaFree(ptr));
    CHECK_EQ(stats().malloc_cached_blocks, 0);
    ON_PEER(peer, wait_until_unmapped, &first);
    peer_finish(peer);
}

CASE(a_small_sent_block_is_released_after_its_peer_has_let_go, .keeps_all = true)
{
    struct peer peer = peer_start(NULL);
    use_device(0);
    cuda_alloc(KIB);
    for (uint32_t seed = 1; seed <= 20; seed++) {
        char *ptr = cuda_alloc(64 * KIB);
        struct message message = message_new(MPICH_4_0, ptr, 64 * KIB, seed);
        ON_PEER(peer, open_and_read, &message);
        CHECK_OK(cudaFree(ptr));
        CHECK_EQ(stats().malloc_cached_blocks, 1);
        CHECK_OK(gpumem_trim());
        WAIT_UNTIL(!driver_holds(ptr));
    }
    peer_finish(peer);
}

/* smcuda and older versions of UCX open a handle only if its bytes are new. */
static void read_as_a_cache_would(struct peer peer, const struct message *old, struct message *next)
{
    next->opened = old->opened;
    ON_PEER(peer, same_handle(old, next) ? read_again : open_and_read, next);
}

CASE(a_handle_whose_mapping_was_taken_away_is_not_given_again, .env = {"GPUMEM_MALLOC_CACHE=off"})
{
    struct peer peer = peer_start(NULL);
    use_device(0);
    char *ptr = cuda_alloc(64 * KIB);
    cuda_alloc(64 * KIB);
    struct message old = message_new(MPICH_4_0, ptr, 64 * KIB, 1);
    ON_PEER(peer, open_and_read, &old);
    for (uint32_t seed = 2; seed < 5; seed++) {
        CHECK_OK(cudaFree(ptr));
        WAIT_UNTIL(!driver_holds(ptr));
        CHECK_EQ(cuda_alloc(64 * KIB), ptr);
        struct message next = message_new(OPEN_MPI, ptr, 64 * KIB, seed);
        struct message again = describe(OPEN_MPI, ptr);
        CHECK(!same_handle(&old, &next) && same_handle(&next, &again));
        read_as_a_cache_would(peer, &old, &next);
        old = next;
    }
    peer_finish(peer);
}

CASE(a_mapping_stays_where_the_next_buffer_may_have_the_same_handle,
     .env = {"GPUMEM_MALLOC_CACHE=off"})
{
    static const size_t sizes[] = {KIB, 64 * KIB, MIB, MIB + KIB, PAGE, PAGE + 64 * KIB, 3 * MIB};
    struct peer peer = peer_start(NULL);
    use_device(0);
    for (size_t i = 0; i < 2 * COUNT(sizes); i++) {
        enum caller caller = i % 2 ? UCX : OPEN_MPI;
        size_t size = sizes[i / 2];
        doing("caller %d, %zu bytes", caller, size);
        char *ptr = cuda_alloc(size);
        /* These keep any page that the driver lets them share. */
        for (int neighbour = 0; neighbour < 40; neighbour++) {
            cuda_alloc(neighbour % 2 ? 64 * KIB : KIB);
        }
        cuda_alloc(size);
        struct message old = message_new(caller, ptr, size, 1);
        ON_PEER(peer, open_and_read, &old);
        CHECK_OK(cudaFree(ptr));
        sleep_ms(20);
        struct message next = message_new(caller, cuda_alloc(size), size, 2);
        read_as_a_cache_would(peer, &old, &next);
        ON_PEER(peer, close_it, &old);
    }
    peer_finish(peer);
}

CASE(setting_the_contexts_flag_again_leaves_it_as_the_driver_would)
{
    unsigned first, flags;
    use_device(0);
    CHECK_OK(cuCtxSetFlags(CU_CTX_SYNC_MEMOPS));
    CHECK_OK(cuCtxGetFlags(&first));
    for (unsigned between = 0; between <= CU_CTX_SYNC_MEMOPS; between += CU_CTX_SYNC_MEMOPS) {
        CHECK_OK(cuCtxSetFlags(between | CU_CTX_SCHED_YIELD));
        CHECK_OK(cuCtxSetFlags(CU_CTX_SYNC_MEMOPS));
        CHECK_OK(cuCtxGetFlags(&flags));
        CHECK_EQ(flags, first);
    }
    if (on_simulator()) {
        uint64_t before = SIM(calls)("cuCtxSetFlags");
        CHECK_OK(cuCtxSetFlags(CU_CTX_SYNC_MEMOPS));
        CHECK_EQ(SIM(calls)("cuCtxSetFlags"), before);
    }
}

CASE(a_ucx_that_hears_of_no_unmap_gets_no_handle_of_vmm_memory)
{
    use_device(0);
    check_refused(OLDER_UCX, nccl_alloc(SIZE));
    CHECK_OK(describe(OLDER_UCX, cuda_alloc(SIZE)).code);
    CHECK_EQ(stats().exported_buffers, 1);
}

CASE(an_unknown_library_or_version_gets_the_drivers_answers)
{
    use_device(0);
    for (enum caller caller = FUTURE_UCX; caller <= NCCL_LIBRARY; caller++) {
        doing("caller %d", caller);
        check_refused(caller, nccl_alloc(SIZE));
        check_refused(caller, buffer_new(VMM, PAGE).ptr);
        CHECK_OK(describe(caller, cuda_alloc(SIZE)).code);
        CHECK(strcmp(setting_read_by(caller), "unset") == 0);
    }
    CHECK_EQ(stats().exported_buffers, 0);
}

static void load_an_mpi(void *state)
{
    (void)state;
    CHECK(symbol_of(OPEN_MPI, "call_from_here") != NULL);
}

CASE(a_programs_own_open_outlasts_the_free_beside_an_mpi)
{
    struct peer peer = peer_start(NULL);
    use_device(0);
    char *ptr = cuda_alloc(SIZE);
    struct message message = message_new(OPEN_MPI, ptr, SIZE, 1);
    message.caller = PROGRAM;
    ON_PEER(peer, load_an_mpi, &message);
    ON_PEER(peer, open_and_read, &message);
    CHECK_OK(cudaFree(ptr));
    sleep_ms(30);
    ON_PEER(peer, read_again, &message);
    ON_PEER(peer, close_it, &message);
    peer_finish(peer);
}

CASE(a_programs_own_open_outlasts_the_free_of_what_an_mpi_has_opened_too,
     .env = {"GPUMEM_MALLOC_CACHE=off"})
{
    struct peer peer = peer_start(NULL);
    use_device(0);
    char *ptr = cuda_alloc(SIZE);
    struct message mpis = message_new(OPEN_MPI, ptr, SIZE, 1), own = message_new(PROGRAM, ptr, SIZE, 1);
    ON_PEER(peer, open_and_read, &mpis);
    ON_PEER(peer, open_and_read, &own);
    CHECK_OK(cudaFree(ptr));
    ON_PEER(peer, step_trim, &own);
    ON_PEER(peer, close_it, &mpis);
    ON_PEER(peer, read_again, &own);
    ON_PEER(peer, close_it, &own);
    ON_PEER(peer, wait_until_unmapped, &own);
    peer_finish(peer);
}

static struct gate peers_gate;

static void start_work(void *unused)
{
    (void)unused;
    gate_close(&peers_gate);
}

static void end_work_and_close(void *state)
{
    WAIT_UNTIL(stats().mappings_in_use == 1);
    CHECK(driver_has_mapped(((struct message *)state)->opened));
    gate_open(&peers_gate);
    close_it(state);
    CHECK(!driver_has_mapped(((struct message *)state)->opened));
}

CASE(an_mpis_late_close_gives_the_memory_back_as_on_stock, .env = {"GPUMEM_MALLOC_CACHE=off"})
{
    struct peer peer = peer_start(NULL);
    use_device(0);
    char *ptr = cuda_alloc(128 * MIB);
    struct message message = message_new(OPEN_MPI, ptr, SIZE, 1);
    /* The peer then knows the exporter, and need not find it within 100 ms. */
    struct message introduction = message_new(OPEN_MPI, nccl_alloc(PAGE), PAGE, 2);
    ON_PEER(peer, open_and_read, &introduction);
    ON_PEER(peer, open_and_read, &message);
    ON_PEER(peer, start_work, &message);
    CHECK_OK(cudaFree(ptr));
    ON_PEER(peer, end_work_and_close, &message);
    peer_finish(peer);
}

static void open_in_a_callback(void *state)
{
    call_back(UCX, open_and_read, state);
}

static void read_after_a_pause(void *state)
{
    sleep_ms(100);
    read_again(state);
}

CASE(an_open_in_an_mpis_callback_is_the_programs_own, .env = {"GPUMEM_MALLOC_CACHE=off"})
{
    struct peer peer = peer_start(NULL);
    use_device(0);
    struct message message = message_new(UCX, cuda_alloc(SIZE), SIZE, 1);
    message.caller = PROGRAM;
    ON_PEER(peer, open_in_a_callback, &message);
    CHECK_OK(cudaFree(message.ptr));
    ON_PEER(peer, read_after_a_pause, &message);
    ON_PEER(peer, close_it, &message);
    peer_finish(peer);
}

CASE(a_peer_that_does_not_share_uses_the_drivers_handle)
{
    struct peer peer = peer_start(LIST("GPUMEM_SHARE=off"));
    use_device(0);
    struct message message = message_new(OPEN_MPI, cuda_alloc(SIZE) + 512, PAGE, 1);
    CHECK_EQ(stats().exported_buffers, 1);
    ON_PEER(peer, open_and_read, &message);
    ON_PEER(peer, close_it, &message);
    peer_finish(peer);
}

static void send_new(void *state)
{
    struct message *it = state;
    use_device(0);
    char *ptr = buffer_new((enum kind)it->id, SIZE).ptr;
    *it = message_new(it->caller, ptr, PAGE, it->seed);
}

CASE(an_exporter_that_does_not_share_is_left_to_the_driver)
{
    struct peer peer = peer_start(LIST("GPUMEM_SHARE=off"));
    struct message message = {.caller = OPEN_MPI, .id = PLAIN, .seed = 1};
    ON_PEER(peer, send_new, &message);
    open_and_read(&message);
    CHECK_EQ(stats().mappings_in_use, 0);
    close_it(&message);
    wait_until_unmapped(&message);
    peer_finish(peer);
}

static void unmap_last_segment(void *state)
{
    CHECK_OK(cuMemUnmap(DEVICE_ADDRESS(((struct message *)state)->ptr + SIZE - PAGE), PAGE));
}

CASE(an_exporters_exit_ends_no_open_mapping)
{
    skip_if_emulated("robust futexes, by which a death shows");
    struct peer peer = peer_start(NULL);
    struct message messages[] = {{.id = NCCL}, {.id = PLAIN}, {.id = VMM}};
    for (size_t i = 0; i < COUNT(messages); i++) {
        messages[i].caller = MPICH_5_0;
        messages[i].seed = (uint32_t)i + 1;
        ON_PEER(peer, send_new, &messages[i]);
        open_and_read(&messages[i]);
    }
    ON_PEER(peer, unmap_last_segment, &messages[2]);
    peer_kill(peer);
    sleep_ms(50);
    CHECK_OK(gpumem_trim());
    for (size_t i = 0; i < COUNT(messages); i++) {
        read_again(&messages[i]);
        close_it(&messages[i]);
    }
    for (size_t i = 0; i < COUNT(messages); i++) {
        wait_until_unmapped(&messages[i]);
    }
}

CASE(ucx_may_keep_the_handle_of_a_recycled_block, .keeps_all = true)
{
    struct peer peer = peer_start(NULL);
    use_device(0);
    char *block = nccl_alloc(PAGE);
    struct message kept = message_new(UCX, block, PAGE, 1);
    CHECK_OK(ncclMemFree(block));
    wait_until_clean();
    CHECK_EQ(nccl_alloc(PAGE), block);
    write_pattern(block, PAGE, ++kept.seed);
    ON_PEER(peer, open_and_read, &kept);
    struct message now = describe(UCX, block);
    CHECK(same_handle(&now, &kept) && now.id == kept.id);
    peer_finish(peer);
}

CASE(ucx_keeps_its_own_way_for_fabric_memory, .needs = SIMULATOR, .env = {"GPUMEM_SIM_FABRIC=working"})
{
    use_device(0);
    char *block = nccl_alloc(PAGE);
    check_refused(UCX, block);
    CHECK_OK(describe(OPEN_MPI, block).code);
}

CASE(an_mpis_open_waits_for_a_stopped_exporter, .env = {"GPUMEM_IPC_TIMEOUT=100ms"})
{
    struct peer exporter = peer_start(NULL);
    struct peer importer = peer_start(LIST("GPUMEM_LOG=error"));
    struct message message = {.caller = OPEN_MPI, .id = NCCL, .seed = 1};
    ON_PEER(exporter, send_new, &message);
    ON_PEER(importer, try_close, &message);
    peer_stop(exporter);
    PEER_BEGIN(importer, open_and_read, &message);
    sleep_ms(400);
    peer_resume(exporter);
    PEER_WAIT(importer, &message);
    peer_finish(importer);
    peer_finish(exporter);
}

CASE(each_mpich_reads_its_own_word_for_off)
{
    CHECK(strcmp(setting_read_by(MPICH_4_0), "0") == 0);
    CHECK(strcmp(setting_read_by(MPICH_5_0), "disabled") == 0);
    CHECK(strcmp(setting_read_by(OPEN_MPI), "unset") == 0);
    CHECK(getenv("MPIR_CVAR_CH4_IPC_GPU_HANDLE_CACHE") == NULL);
}

static void read_mpichs_setting(void *value)
{
    snprintf(value, 16, "%s", setting_read_by(MPICH_4_0));
    if (getenv("MPICH_CH4_IPC_GPU_HANDLE_CACHE") != NULL) {
        CHECK_LOGGED("warning", "handle cache is on");
    }
}

static void check_vote_beside(const char *setting, const char *expected)
{
    name_the_job();
    struct peer peer = peer_start(LIST(SECOND_RANK, setting));
    char theirs[16] = "";
    PEER_BEGIN(peer, read_mpichs_setting, &theirs);
    CHECK(strcmp(setting_read_by(MPICH_4_0), expected) == 0);
    PEER_WAIT(peer, &theirs);
    CHECK(strcmp(theirs, expected) == 0);
    peer_finish(peer);
}

CASE(mpichs_cache_goes_off_once_every_rank_has_voted, .env = {TWO_RANKS, "PMI_PORT=none"})
{
    check_vote_beside("GPUMEM_SHARE=on", "0");
}

CASE(mpichs_cache_stays_on_beside_a_rank_that_does_not_share, .env = {TWO_RANKS, "PMI_PORT=none"})
{
    check_vote_beside("GPUMEM_SHARE=off", "unset");
}

CASE(mpichs_cache_stays_on_beside_a_rank_that_asks_for_it, .env = {TWO_RANKS, "PMI_PORT=none"})
{
    check_vote_beside("MPICH_CH4_IPC_GPU_HANDLE_CACHE=1", "unset");
}

CASE(mpichs_cache_goes_off_beside_a_rank_that_has_turned_it_off, .env = {TWO_RANKS, "PMI_PORT=none"})
{
    name_the_job();
    struct peer peer = peer_start(LIST(SECOND_RANK, "MPIR_CVAR_CH4_IPC_GPU_HANDLE_CACHE=0"));
    char theirs[16] = "";
    ON_PEER(peer, read_mpichs_setting, &theirs);
    CHECK(strcmp(setting_read_by(MPICH_4_0), "0") == 0);
    peer_finish(peer);
}

/* Slurm sets these variables for each task of a farm too. */
CASE(mpichs_cache_goes_off_without_a_vote_in_a_singleton, .env = {TWO_RANKS, "PMIX_RANK=0"})
{
    CHECK(strcmp(setting_read_by(MPICH_4_0), "0") == 0);
}

CASE(mpichs_cache_stays_on_if_the_ranks_cannot_be_counted, .env = {"PMI_PORT=none", "OMPI_COMM_WORLD_LOCAL_SIZE="})
{
    CHECK(strcmp(setting_read_by(MPICH_4_0), "unset") == 0);
}

CASE(with_mpichs_cache_forced_on_the_refusals_stay, .env = {"MPICH_CH4_IPC_GPU_HANDLE_CACHE=1"})
{
    CHECK(strcmp(setting_read_by(MPICH_4_0), "unset") == 0);
    CHECK_LOGGED("warning", "unset MPICH_CH4_IPC_GPU_HANDLE_CACHE");
    use_device(0);
    CHECK_EQ(describe(MPICH_4_0, nccl_alloc(PAGE)).code, CUDA_ERROR_INVALID_VALUE);
    CHECK_OK(describe(MPICH_4_0, cuda_alloc(PAGE)).code);
    CHECK_EQ(stats().exported_buffers, 0);
}

static void open_many_times(void *state)
{
    open_and_read(state);
    close_it(state);
    uint64_t before = SIM(calls)("cuIpcOpenMemHandle_v2") + SIM(calls)("cuMemMap");
    for (int i = 0; i < 10; i++) {
        try_open(state);
        close_it(state);
    }
    CHECK_EQ(SIM(calls)("cuIpcOpenMemHandle_v2") + SIM(calls)("cuMemMap"), before);
    CHECK_EQ(SIM(calls)("cuIpcCloseMemHandle"), 0);
}

CASE(mpichs_opens_come_from_the_mapping_cache, .needs = SIMULATOR)
{
    struct peer peer = peer_start(NULL);
    use_device(0);
    for (enum kind kind = NCCL; kind <= VMM; kind++) {
        for (uint32_t seed = 1; seed <= 2; seed++) {
            struct message message = message_new(MPICH_4_0, buffer_new(kind, SIZE).ptr + 8, PAGE, seed);
            ON_PEER(peer, open_many_times, &message);
        }
    }
    peer_finish(peer);
}
