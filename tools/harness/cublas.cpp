#include "tools/harness/cublas.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <bit>

#include "runtime/device/gpu_device.hpp"
#include "tools/harness/timing.hpp"

namespace jitccl::harness {
namespace {

using cublas::Handle;

constexpr std::size_t kWorkspaceBytes = 32 * kMiB;
constexpr int kSuggestions = 8;

const jit::SharedLibrary& library() {
  static const jit::SharedLibrary kLibrary(
      {.what = "cuBLASLt",
       .sonames = {"libcublasLt.so.13", "libcublasLt.so.12"},
       .folders = read_settings().jit.toolchain.library_folders});
  return kLibrary;
}

template <class... Parameters>
int attempt(const char* symbol, Parameters... parameters) {
  int (*function)(Parameters...) = nullptr;
  library().bind(function, symbol);
  return function(parameters...);
}

template <class... Parameters>
void call(const char* symbol, Parameters... parameters) {
  if (const int status = attempt(symbol, parameters...); status != 0) {
    throw Error(ErrorCode::device, fmt::format("{} failed with status {}", symbol, status));
  }
}

/// Calls PREFIXCreate, and in the end PREFIXDestroy.
template <class... Parameters>
std::shared_ptr<void> create(const std::string& prefix, Parameters... parameters) {
  Handle handle = nullptr;
  call((prefix + "Create").c_str(), &handle, parameters...);
  return {handle, [prefix](Handle owned) { attempt((prefix + "Destroy").c_str(), owned); }};
}

gpu::GpuDevice& gpu_of(const Rank& rank) {
  return dynamic_cast<gpu::GpuDevice&>(*rank.engine.device);
}

}  // namespace

bool CublasGemm::is_available(const Rank& rank) {
  if (rank.engine.device->info().backend != "cuda") return false;
  try {
    library();
    return true;
  } catch (const Error&) {
    return false;
  }
}

CublasGemm::CublasGemm(Rank& rank, GemmShape shape, DType dtype, WeightLayout layout,
                       std::optional<int> multiprocessors, bool has_blocks)
    : rank_(rank),
      workspace_(rank.engine.device->allocate(kWorkspaceBytes, Transport::ipc, MemoryUse::data)) {
  const gpu::GpuDevice::Current current(gpu_of(rank));
  handle_ = create("cublasLt");
  product_ = create("cublasLtMatmulDesc", cublas::kComputeF32, cublas::kF32);
  const auto set = [&](int attribute, int value) {
    call("cublasLtMatmulDescSetAttribute", product_.get(), attribute, &value, sizeof value);
  };
  set(cublas::kMultiprocessorTarget,
      multiprocessors.value_or(rank.engine.device->info().usable_multiprocessors));

  if (has_blocks) {
    // This is enough for either operand, with the padding that cuBLASLt wants.
    const std::size_t count = (std::max(shape.m, shape.n) + 4) * (shape.k / kScaleBlock + 4);
    Device& device = *rank.engine.device;
    scales_ = device.allocate(count * sizeof(float), Transport::ipc, MemoryUse::data);
    device.fill(scales_.get(), std::bit_cast<u32>(1.0F), count, rank.stream);
    const void* const scales = scales_.get();
    for (const int attribute : {cublas::kScaleOfA, cublas::kScaleOfB}) {
      call("cublasLtMatmulDescSetAttribute", product_.get(), attribute, &scales, sizeof scales);
    }
    set(cublas::kScaleModeOfA, cublas::kScales128x128);
    set(cublas::kScaleModeOfB, cublas::kScales1x128);
  }

  // Its matrices are column-major, so it computes the transpose: weight times input.
  const int output_type = dtype == DType::f16 ? cublas::kF16 : cublas::kBf16;
  const int input_type = dtype == DType::f8_e4m3 ? cublas::kE4m3 : output_type;
  const auto add = [&](int type, std::uint64_t height, std::uint64_t width) {
    layouts_.push_back(
        create("cublasLtMatrixLayout", type, height, width, static_cast<std::int64_t>(height)));
  };
  if (layout == WeightLayout::nk) set(cublas::kTransposeOfA, cublas::kTransposed);
  layout == WeightLayout::nk ? add(input_type, shape.k, shape.n)
                             : add(input_type, shape.n, shape.k);
  add(input_type, shape.k, shape.m);
  add(output_type, shape.n, shape.m);

  const Owner wishes = create("cublasLtMatmulPreference");
  call("cublasLtMatmulPreferenceSetAttribute", wishes.get(), cublas::kMostWorkspace,
       &kWorkspaceBytes, sizeof kWorkspaceBytes);
  int found = 0;
  suggestions_.resize(kSuggestions);
  call("cublasLtMatmulAlgoGetHeuristic", handle_.get(), product_.get(), layouts_[0].get(),
       layouts_[1].get(), layouts_[2].get(), layouts_[2].get(), wishes.get(), kSuggestions,
       suggestions_.data(), &found);
  suggestions_.resize(found);
  if (found == 0) throw Error(ErrorCode::unsupported, "cuBLASLt has no kernel for this product");
}

void CublasGemm::warm_up(const void* input, const void* weight, void* output) {
  rank_.barrier();
  for (chosen_ = suggestions_.size(); chosen_ != 0;) {
    --chosen_;
    enqueue(input, weight, output);
  }
  rank_.comm.synchronize(rank_.stream);
  rank_.barrier();
}

void CublasGemm::choose_fastest(const void* input, const void* weight, void* output) {
  std::vector<std::function<void()>> rivals;
  rivals.reserve(suggestions_.size());
  for (std::size_t index = 0; index < suggestions_.size(); ++index) {
    rivals.emplace_back([=, this] {
      chosen_ = index;
      enqueue(input, weight, output);
    });
  }
  warm_up(input, weight, output);
  const std::vector<double> times = time_in_turns(rank_, 2, rivals, /*turns=*/4);
  chosen_ = std::ranges::min_element(times) - times.begin();
}

void CublasGemm::enqueue(const void* input, const void* weight, void* output) const {
  const gpu::GpuDevice::Current current(gpu_of(rank_));
  const float one = 1;
  const float zero = 0;
  call("cublasLtMatmul", handle_.get(), product_.get(), &one, weight, layouts_[0].get(), input,
       layouts_[1].get(), &zero, output, layouts_[2].get(), output, layouts_[2].get(),
       &suggestions_[chosen_].algorithm, workspace_.get(), kWorkspaceBytes, rank_.stream);
}

}  // namespace jitccl::harness
