// Stands in for a hipRTC, and for its comgr, that knows gfx942 and compiles nothing.

#include <cstddef>

// NOLINTBEGIN(readability-identifier-naming): their interfaces.
extern "C" {
int amd_comgr_get_isa_count(std::size_t* count) {
  *count = 1;
  return 0;
}
int amd_comgr_get_isa_name(std::size_t, const char** name) {
  *name = "amdgcn-amd-amdhsa--gfx942";
  return 0;
}
int hiprtcCreateProgram(void**, const char*, const char*, int, const char**, const char**) {
  return 0;
}
int hiprtcDestroyProgram(void**) { return 0; }
int hiprtcCompileProgram(void*, int, const char**) { return 6; }
int hiprtcGetProgramLogSize(void*, std::size_t* size) {
  *size = 1;
  return 0;
}
int hiprtcGetProgramLog(void*, char* log) {
  *log = '!';
  return 0;
}
}
// NOLINTEND(readability-identifier-naming)
