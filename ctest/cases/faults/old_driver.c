/* A CUDA 12.0 driver has no fabric handles and no context events. */
#include "support.h"

TEST(a_cuda_12_0_driver_works_with_fewer_features, .needs = SIMULATOR,
     .env = {"GPUMEM_SIM_DRIVER=12000"}, .keeps_all = true)
{
    struct peer peer = peer_start(NULL);
    CHECK_EQ(start_mpl(), 1);
    CHECK_EQ(gpumem_is_intercepting(), intercept_mode());
    use_device(0);
    record_frees(0);
    for (enum kind kind = 0; kind < EXPORTABLE_KINDS; kind++) {
        struct share share = share_new(kind, PAGE, 1 + kind);
        CHECK_BOUNDS(share.ptr + 1, share.ptr, PAGE);
        ON_PEER(peer, step_receive, &share);
        step_free(&share);
        if (intercept_mode() || kind <= PLAIN) {
            CHECK_FREED(share.ptr, PAGE);
        }
    }
    /* Nothing can order a block after earlier work, so it is released as stock NCCL does. */
    CHECK_EQ(stats().cached_blocks, 0);
    CHECK_ZERO(nccl_alloc(PAGE), PAGE);
    CHECK_EQ(stats().fabric_fallbacks, 0);
    peer_finish(peer);
}
