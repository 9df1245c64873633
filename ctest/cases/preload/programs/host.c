/* Opens a plug-in privately, as Python does, and runs it. */
#include <dlfcn.h>
#include <stdio.h>

int main(int argc, char **argv)
{
    void *plugin = argc > 1 ? dlopen(argv[1], RTLD_NOW | RTLD_LOCAL) : NULL;
    if (plugin == NULL) {
        puts(dlerror());
        return 2;
    }
    int (*run)(void) = dlsym(plugin, "run_pairs");
    return run();
}
