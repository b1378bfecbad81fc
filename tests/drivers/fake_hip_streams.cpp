// The stand-in's modules, streams, events and graphs. Work that is not captured happens at once.

#include <elf.h>

#include <algorithm>
#include <cstring>
#include <list>
#include <string_view>
#include <utility>

#include "templates/abi.cuh"
#include "tests/drivers/fake_hip_core.hpp"

namespace jitccl::test::fake {
namespace {

using Graph = std::vector<std::function<void()>>;
using UserObject = std::shared_ptr<void>;

struct FakeStream {
  int device;
  Graph* capture = nullptr;
};

struct Event {
  Graph* capture = nullptr;
};

struct Kernel {
  int device;
  std::string name;
  std::size_t argument_bytes;
  std::size_t max_threads;
};

struct Module {
  int device;
  std::string_view image;  ///< The real runtime, too, keeps no copy.
  std::string original;
  std::list<Kernel> kernels;
};

thread_local std::vector<FakeStream*> capturing;

FakeStream& stream_of(void* handle) {
  thread_local FakeStream null_stream;
  null_stream.device = current_device();
  return handle == nullptr ? null_stream : find<FakeStream>(handle, "stream");
}

void enqueue(void* handle, const std::function<void()>& work) {
  const FakeStream& stream = stream_of(handle);
  forbid(stream.device != current_device(), "a stream of another device");
  stream.capture != nullptr ? stream.capture->push_back(work) : work();
}

/// The unsigned number that follows a key in a code object's MessagePack metadata.
std::size_t number_after(std::string_view metadata, std::string_view key) {
  const auto* at = reinterpret_cast<const unsigned char*>(&metadata.at(metadata.find(key)));
  at += key.size();
  if (at[0] < 0x80) return at[0];
  return at[0] == 0xCC ? at[1] : at[1] * 256 + at[2];
}

}  // namespace

bool is_capturing() { return !capturing.empty(); }

// NOLINTBEGIN(readability-identifier-naming)
extern "C" {

int hipModuleLoadData(void** module, const void* image) {
  return serve(__func__, [&] {
    Elf64_Ehdr header{};
    std::memcpy(&header, image, sizeof header);
    require(header.e_type == ET_DYN && header.e_machine == EM_AMDGPU, kErrorInvalidImage);
    const std::string_view bytes(static_cast<const char*>(image),
                                 header.e_shoff + std::size_t{header.e_shnum} * header.e_shentsize);
    const std::string& arch = state().gpus.at(current_device()).arch;
    require(bytes.find("amdhsa--" + arch.substr(0, arch.find(':'))) != std::string_view::npos,
            kErrorInvalidImage);
    *module = track(new Module{current_device(), bytes, std::string(bytes)}, "module");
  });
}

int hipModuleUnload(void* handle) {
  return serve_release(__func__, [&] {
    const Module& module = find<Module>(handle, "module");
    forbid(module.image != module.original, "an image freed before its module");
    destroy<Module>(handle, "module");
  });
}

int hipModuleGetFunction(void** function, void* handle, const char* name) {
  return serve(__func__, [&] {
    auto& module = find<Module>(handle, "module");
    // A kernel's keys are in alphabetical order, from ".args" to ".symbol".
    const std::size_t symbol = module.image.find(std::string(name) + ".kd");
    require(symbol != std::string_view::npos, kErrorNotFound);
    const std::string_view metadata = module.image.substr(module.image.rfind(".args", symbol));
    *function = &module.kernels.emplace_back(module.device, name, number_after(metadata, ".size"),
                                             number_after(metadata, ".max_flat_workgroup_size"));
  });
}

int hipModuleLaunchKernel(void* function, unsigned blocks, unsigned grid_y, unsigned grid_z,
                          unsigned threads, unsigned block_y, unsigned block_z, unsigned shared,
                          void* stream, void** parameters, void** extra) {
  return serve(__func__, [&] {
    const Kernel& kernel = *static_cast<Kernel*>(function);
    forbid(kernel.device != current_device(), "a kernel of another device");
    require(grid_y * grid_z * block_y * block_z == 1 && shared == 0 && extra == nullptr);
    require(blocks > 0 && threads > 0 && threads <= kernel.max_threads);
    const KernelLaunch launch{
        kernel.device, kernel.name, blocks,
        threads,       stream,      {static_cast<char*>(parameters[0]), kernel.argument_bytes}};
    if (kernel.name == "jitccl_copy_words") {
      const auto args = *static_cast<const CopyWordsArgs*>(parameters[0]);
      enqueue(stream, [=] {
        for (unsigned i = 0; i < threads; ++i) *args.to[i] = *args.from[i];
      });
      return;
    }
    enqueue(stream, [launch] { state().launches.push_back(launch); });
  });
}

int hipMemcpyAsync(void* to, const void* from, std::size_t bytes, int kind, void* stream) {
  return serve(__func__, [&] {
    require(kind == hip::kCopyByAddress);
    forbid(!can_reach(to, bytes) || !can_reach(from, bytes), "a copy out of the device's reach");
    enqueue(stream, [=] { std::memcpy(to, from, bytes); });
  });
}

int hipMemcpy2DAsync(char* to, std::size_t to_pitch, const char* from, std::size_t from_pitch,
                     std::size_t bytes, std::size_t rows, int kind, void* stream) {
  return serve(__func__, [&] {
    require(kind == hip::kCopyByAddress && bytes <= to_pitch && bytes <= from_pitch);
    enqueue(stream, [=] {
      for (std::size_t row = 0; row < rows; ++row) {
        std::memcpy(to + row * to_pitch, from + row * from_pitch, bytes);
      }
    });
  });
}

int hipMemsetD32Async(void* to, int word, std::size_t words, void* stream) {
  return serve(__func__, [&] {
    forbid(!can_reach(to, words * 4), "a fill out of the device's reach");
    enqueue(stream, [=] { std::fill_n(static_cast<int*>(to), words, word); });
  });
}

int hipStreamCreateWithPriority(void** stream, unsigned /*flags*/, int /*priority*/) {
  return serve(__func__, [&] { *stream = track(new FakeStream{current_device()}, "stream"); });
}

int hipStreamDestroy(void* stream) {
  return serve_release(__func__, [&] { destroy<FakeStream>(stream, "stream"); });
}

int hipStreamSynchronize(void* stream) {
  return serve(__func__,
               [&] { forbid(stream_of(stream).capture != nullptr, "a wait during capture"); });
}

int hipEventCreateWithFlags(void** event, unsigned /*flags*/) {
  return serve(__func__, [&] { *event = track(new Event, "event"); });
}

int hipEventDestroy(void* event) {
  return serve_release(__func__, [&] { destroy<Event>(event, "event"); });
}

int hipEventRecord(void* event, void* stream) {
  return serve(__func__, [&] { find<Event>(event, "event").capture = stream_of(stream).capture; });
}

int hipEventElapsedTime(float* milliseconds, void* from, void* to) {
  return serve(__func__, [&] {
    *milliseconds = &find<Event>(from, "event") == &find<Event>(to, "event") ? 0 : 1;
  });
}

int hipStreamWaitEvent(void* handle, void* event, unsigned flags) {
  return serve(__func__, [&] {
    require(flags == 0);
    // Waiting for a captured event draws the stream into the capture.
    if (Graph* capture = find<Event>(event, "event").capture) {
      capturing.push_back(&stream_of(handle));
      capturing.back()->capture = capture;
    }
  });
}

int hipStreamBeginCapture(void* handle, int /*mode*/) {
  return serve(__func__, [&] {
    require(handle != nullptr && !is_capturing());
    capturing.push_back(&stream_of(handle));
    capturing.back()->capture = track(new Graph, "graph");
  });
}

int hipStreamEndCapture(void* handle, void** graph) {
  Graph* captured = nullptr;
  const int status = serve_release(__func__, [&] {
    captured = stream_of(handle).capture;
    for (FakeStream* stream : std::exchange(capturing, {})) stream->capture = nullptr;
  });
  *graph = status == 0 ? captured : nullptr;
  if (status != 0) serve_release("hipGraphDestroy", [&] { destroy<Graph>(captured, "graph"); });
  return status;
}

int hipStreamGetCaptureInfo(void* stream, int* status, std::uint64_t* id) {
  return serve(__func__, [&] {
    const Graph* capture = stream_of(stream).capture;
    *status = capture == nullptr ? gpu::kCaptureStatusNone : 1;
    if (capture != nullptr) *id = reinterpret_cast<std::uintptr_t>(capture);
  });
}

int hipStreamGetCaptureInfo_v2(void* stream, int* status, std::uint64_t* /*id*/, void** graph,
                               const void*** /*dependencies*/, std::size_t* /*count*/) {
  return serve(__func__, [&] {
    *graph = stream_of(stream).capture;
    *status = *graph == nullptr ? gpu::kCaptureStatusNone : 1;
  });
}

int hipUserObjectCreate(void** object, void* data, void (*destructor)(void*), unsigned references,
                        unsigned flags) {
  return serve(__func__, [&] {
    require(references == 1 && flags == gpu::kUserObjectNoSync);
    *object = track(new UserObject(data, destructor), "user object");
  });
}

int hipUserObjectRelease(void* object, unsigned /*count*/) {
  return serve_release(__func__, [&] { destroy<UserObject>(object, "user object"); });
}

int hipGraphRetainUserObject(void* graph, void* object, unsigned /*count*/, unsigned /*flags*/) {
  return serve(__func__, [&] {
    find<Graph>(graph, "graph").emplace_back([held = find<UserObject>(object, "user object")] {});
  });
}

int hipThreadExchangeStreamCaptureMode(int* mode) {
  thread_local int current = 0;
  return serve(__func__, [&] { std::swap(*mode, current); });
}

int hipGraphDestroy(void* graph) {
  return serve_release(__func__, [&] { destroy<Graph>(graph, "graph"); });
}

int hipGraphInstantiateWithFlags(void** executable, void* graph, std::uint64_t /*flags*/) {
  return serve(__func__,
               [&] { *executable = track(new Graph(find<Graph>(graph, "graph")), "executable"); });
}

int hipGraphLaunch(void* executable, void* stream) {
  return serve(__func__, [&] {
    for (const auto& work : find<Graph>(executable, "executable")) enqueue(stream, work);
  });
}

int hipGraphExecDestroy(void* executable) {
  return serve_release(__func__, [&] { destroy<Graph>(executable, "executable"); });
}
}
// NOLINTEND(readability-identifier-naming)

}  // namespace jitccl::test::fake
