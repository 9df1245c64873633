/* Two ranks exchange one buffer of each kind, twice, so that a summary can say which were staged. */
#include "buffers.h"

#include <mpi.h>

int main(int argc, char **argv)
{
    static const enum kind kinds[] = {PLAIN, ASYNC, MANAGED};
    start(&argc, &argv, MPI_THREAD_SINGLE);
    for (size_t i = 0; i < COUNT(kinds); i++) {
        struct buffer buffer = buffer_new(kinds[i], 4 * MIB);
        for (uint32_t seed = 1; seed <= 2; seed++) {
            if (rank == 0) {
                write_pattern(buffer.ptr, buffer.size, seed);
                send_to(1, 0, buffer.ptr, buffer.size);
            } else {
                receive_from(0, 0, buffer.ptr, buffer.size);
                check_pattern(buffer.ptr, buffer.size, seed);
            }
        }
        MUST(MPI_Barrier(MPI_COMM_WORLD));
        buffer_free(buffer);
    }
    return MPI_Finalize();
}
