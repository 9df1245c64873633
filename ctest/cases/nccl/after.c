/* gpumem is linked behind NCCL, whose ncclMemAlloc therefore wins. */
#include "support.h"

TEST(gpumem_says_that_stock_nccl_wins, .modes = INTERCEPT_ON)
{
    start_mpl();
    CHECK_EQ(gpumem_serves_nccl(), 0);
    CHECK_LOGGED("warning", "ncclMemAlloc");
}

TEST(stock_blocks_are_shared_and_their_frees_seen, .needs = GPU, .modes = INTERCEPT_ON,
     .env = {"GPUMEM_LOG=error"})
{
    struct peer peer = peer_start(NULL);
    use_device(0);
    record_frees(0);
    struct share share = share_new(NCCL, PAGE, 1);
    CHECK_EQ(stats().live_blocks, 0);
    ON_PEER(peer, step_receive, &share);
    step_free(&share);
    CHECK_FREED(share.ptr, PAGE);
    peer_finish(peer);
}
