import ctypes

runtime = ctypes.CDLL("libcudart.so.13")


def allocate(size):
    block = ctypes.c_void_p()
    assert runtime.cudaMalloc(ctypes.byref(block), ctypes.c_size_t(size)) == 0
    return block


def free(block):
    assert runtime.cudaFree(block) == 0
