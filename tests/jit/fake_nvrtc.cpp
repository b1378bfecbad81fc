// Stands in for NVRTC 12.99 or 13.99, which know sm_80 and sm_90. Its "cubin" is one letter.

#include <dlfcn.h>

#include <clocale>
#include <cstddef>

namespace {

#ifdef PATCHED
constexpr char kCubin = 'B';
#elif defined(OF_CUDA_13)
constexpr char kCubin = 'C';
#else
constexpr char kCubin = 'A';
#endif
constexpr int kMajor = kCubin == 'C' ? 13 : 12;

template <class T>
int answer(T* place, T value) {
  *place = value;
  return 0;
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming): NVRTC's interface.
extern "C" {
int nvrtcVersion(int* major, int* minor) { return answer(major, kMajor) + answer(minor, 99); }
int nvrtcGetNumSupportedArchs(int* count) { return answer(count, 2); }
int nvrtcGetSupportedArchs(int* archs) { return answer(archs, 80) + answer(archs + 1, 90); }
int nvrtcCreateProgram(void**, const char*, const char*, int, const char**, const char**) {
  return 0;
}
int nvrtcDestroyProgram(void**) { return 0; }
int nvrtcCompileProgram(void*, int, const char**) {
  // As NVRTC before 12.6.2 does, it leaves the thread in the C locale.
  ::uselocale(::newlocale(LC_ALL_MASK, "C", nullptr));
  return ::dlopen(kMajor == 12 ? "libnvrtc-builtins.so.12.99" : "libnvrtc-builtins.so.13.99",
                  RTLD_NOW) == nullptr
             ? 7
             : 0;
}
const char* nvrtcGetErrorString(int) { return "NVRTC_ERROR_BUILTIN_OPERATION_FAILURE"; }
int nvrtcGetProgramLogSize(void*, std::size_t* size) { return answer<std::size_t>(size, 0); }
int nvrtcGetPTXSize(void*, std::size_t* size) { return answer<std::size_t>(size, 0); }
int nvrtcGetCUBINSize(void*, std::size_t* size) { return answer<std::size_t>(size, 1); }
int nvrtcGetCUBIN(void*, char* cubin) { return answer(cubin, kCubin); }
}
// NOLINTEND(readability-identifier-naming)
