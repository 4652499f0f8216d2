/* `moeblas exec` preloads this. A llama.cpp whose back ends are linked in never reads GGML_BACKEND_PATH, so the plug-in
 * is loaded here, once llama.cpp has found its own back ends. This is C so that it brings no runtime into the program.
 */
#include <dlfcn.h>
#include <stdlib.h>

/* A library that was opened at run time may see a llama.cpp that the program as a whole does not. */
static void* find(const char* name, const void* caller) {
    void* found = dlsym(RTLD_NEXT, name);
    Dl_info place;
    void* library = found == NULL && dladdr(caller, &place) ? dlopen(place.dli_fname, RTLD_LAZY | RTLD_NOLOAD) : NULL;
    if (library != NULL) {
        found = dlsym(library, name);
        dlclose(library);
    }
    return found;
}

__attribute__((visibility("default"))) void llama_backend_init(void) {
    const void* caller = __builtin_return_address(0);
    void (*init)(void) = (void (*)(void))find("llama_backend_init", caller);
    void* (*loaded)(const char*) = (void* (*)(const char*))find("ggml_backend_reg_by_name", caller);
    void* (*load)(const char*) = (void* (*)(const char*))find("ggml_backend_load", caller);
    const char* plugin = getenv("MOEBLAS_GGML_PLUGIN");
    if (init != NULL) init();
    if (plugin != NULL && loaded != NULL && load != NULL && loaded("MOEBLAS") == NULL) load(plugin);
}
