/* Stands for an MPI library that depends on gpumem. */
#include <gpumem/mpl_gpu.h>

int mock_mpi_init(void)
{
    int count;
    int max_id;
    return MPL_gpu_init(&count, &max_id);
}
