/* Derived datatypes in device memory, on two ranks. Every word is checked, gaps included.
 *
 *   datatypes [time]
 *
 * Prints "ok NAME" for each type and kind. With "time" it prints "NAME<tab>MICROSECONDS" for a column. */
#include "buffers.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { WIDTH = 8, SAMPLES = 5 };
enum shape { VECTOR, SUBARRAY, STRUCT, SHAPES };
static const char *const shape_names[SHAPES] = {"vector", "subarray", "struct"};

/* Each takes one column of a table of doubles, except that the struct has two. */
static MPI_Datatype column_type(enum shape shape, int rows)
{
    MPI_Datatype type, part;
    if (shape == VECTOR) {
        MUST(MPI_Type_vector(rows, 1, WIDTH, MPI_DOUBLE, &type));
    } else if (shape == SUBARRAY) {
        MUST(MPI_Type_create_subarray(2, (int[]){rows, WIDTH}, (int[]){rows, 1}, (int[]){0, 0},
                                      MPI_ORDER_C, MPI_DOUBLE, &type));
    } else {
        MUST(MPI_Type_vector(rows, 2, 2 * WIDTH, MPI_INT, &part));
        MPI_Datatype parts[] = {column_type(VECTOR, rows), part};
        MUST(MPI_Type_create_struct(2, (int[]){1, 1}, (MPI_Aint[]){0, 24}, parts, &type));
    }
    MUST(MPI_Type_commit(&type));
    return type;
}

static uint64_t word(int owner, size_t index, uint32_t round)
{
    return (uint64_t)round << 40 | (uint64_t)owner << 32 | index;
}

/* Rank 0 sends from a new buffer into one of rank 1's. Gives the seconds that it took. */
static double send_column(enum kind kind, enum shape shape, int rows)
{
    static uint32_t round;
    size_t count = (size_t)rows * WIDTH, size = count * sizeof(uint64_t);
    uint64_t *words = malloc(size);
    struct buffer table = buffer_new(kind, size);
    MPI_Datatype type = column_type(shape, rows);
    round++;
    for (size_t i = 0; i < count; i++) {
        words[i] = word(rank, i, round);
    }
    MUST(cudaMemcpy(table.ptr, words, size, cudaMemcpyDefault));
    MUST(cudaDeviceSynchronize());
    MUST(MPI_Barrier(MPI_COMM_WORLD));
    double began = MPI_Wtime();
    MUST(rank == 0 ? MPI_Send(table.ptr, 1, type, 1, 0, MPI_COMM_WORLD)
                   : MPI_Recv(table.ptr, 1, type, 0, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE));
    MUST(MPI_Barrier(MPI_COMM_WORLD));
    double seconds = MPI_Wtime() - began;

    MUST(cudaMemcpy(words, table.ptr, size, cudaMemcpyDefault));
    for (size_t i = 0; i < count; i++) {
        bool is_sent = i % WIDTH == 0 || (shape == STRUCT && i % WIDTH == 3);
        if (words[i] != word(is_sent ? 0 : rank, i, round)) {
            fail("wrong data: word %zu of a %s of %d rows", i, shape_names[shape], rows);
        }
    }
    MUST(MPI_Type_free(&type));
    buffer_free(table);
    free(words);
    return seconds;
}

static const int ROWS[] = {2048, 2304, 4608};

static void time_columns(enum shape shape)
{
    for (size_t i = 0; i < COUNT(ROWS); i++) {
        double least = 1e9, spent = 0;
        for (int sample = 0; sample < SAMPLES && spent < 0.3; sample++) {
            double seconds = send_column(PLAIN, shape, ROWS[i]);
            MUST(MPI_Bcast(&seconds, 1, MPI_DOUBLE, 0, MPI_COMM_WORLD));
            least = seconds < least ? seconds : least;
            spent += seconds;
        }
        if (rank == 0) {
            printf("%s of %d rows\t%.0f\n", shape_names[shape], ROWS[i], least * 1e6);
        }
    }
}

int main(int argc, char **argv)
{
    static const enum kind kinds[] = {PLAIN, NCCL, VMM, ASYNC};
    start(&argc, &argv, MPI_THREAD_SINGLE);
    for (enum shape shape = 0; shape < SHAPES; shape++) {
        for (size_t i = 0; i < COUNT(kinds) && argc == 1; i++) {
            /* MPICH copies the first through the host, and shares the buffer of the second. */
            send_column(kinds[i], shape, 64);
            send_column(kinds[i], shape, shape == VECTOR ? 4608 : 2304);
            if (rank == 0) {
                printf("ok %s/%s\n", shape_names[shape], kind_names[kinds[i]]);
            }
        }
        if (argc > 1 && shape != STRUCT) {
            time_columns(shape);
        }
    }
    MUST(MPI_Finalize());
    return 0;
}
