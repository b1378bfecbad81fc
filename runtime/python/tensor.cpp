#include "runtime/python/tensor.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <jitccl/error.hpp>
#include <numeric>

#include "runtime/engine.hpp"
#include "runtime/ops/names.hpp"

namespace jitccl::python {
namespace {

namespace nb = nanobind;

// DLPack's codes.
enum Code {
  integer = 0,
  natural = 1,
  real = 2,
  brain = 4,
  boolean = 6,
  e4m3 = 10,
  e4m3_fnuz = 11,
  e5m2 = 12,
  e5m2_fnuz = 13
};

struct Known {
  Code code;
  int bits;
  DType dtype;
};

constexpr std::array kKnown{Known{brain, 16, DType::bf16},  Known{real, 16, DType::f16},
                            Known{real, 32, DType::f32},    Known{integer, 32, DType::i32},
                            Known{e4m3, 8, DType::f8_e4m3}, Known{e4m3_fnuz, 8, DType::f8_e4m3},
                            Known{e5m2, 8, DType::f8_e5m2}, Known{e5m2_fnuz, 8, DType::f8_e5m2},
                            Known{integer, 8, DType::i8},   Known{natural, 8, DType::u8},
                            Known{boolean, 8, DType::u8},   Known{integer, 16, DType::i16},
                            Known{integer, 64, DType::i64}, Known{real, 64, DType::f64}};

template <class Number>
std::string listed(std::span<const Number> numbers) {
  std::string text;
  for (const Number number : numbers) text += fmt::format("{}{}", text.empty() ? "" : ", ", number);
  return fmt::format("({}{})", text, numbers.size() == 1 ? "," : "");
}

std::string place(int type, int index) {
  if (type == nb::device::cpu::value) return "the CPU";
  const bool is_gpu = type == nb::device::cuda::value || type == nb::device::rocm::value;
  return is_gpu ? fmt::format("GPU {}", index) : fmt::format("a device of DLPack's type {}", type);
}

bool is_dense(const Input& array) {
  std::int64_t step = 1;
  for (std::size_t dim = array.ndim(); dim-- != 0;
       step *= static_cast<std::int64_t>(array.shape(dim))) {
    if (array.shape(dim) != 1 && array.stride(dim) != step) return array.size() == 0;
  }
  return true;
}

}  // namespace

int device_type(const Communicator& comm) {
  const jit::Target& target = EngineAccess::of(comm).device->info().target;
  if (target.is_simulated) return nb::device::cpu::value;
  return vendor(target.family) == jit::Vendor::amd ? nb::device::rocm::value
                                                   : nb::device::cuda::value;
}

Bytes bytes_at(const Communicator& comm, void* data, std::size_t bytes, nb::handle owner) {
  const int type = device_type(comm);
  const int index =
      type == nb::device::cpu::value ? 0 : EngineAccess::of(comm).device->info().index;
  return {data, {bytes}, owner, {}, nb::dtype<std::uint8_t>(), type, index};
}

Tensor::Tensor(const Communicator& comm, std::string_view role, const Input& array) : role_(role) {
  if (!array.is_valid()) return;
  const DeviceInfo& device = EngineAccess::of(comm).device->info();
  const int type = device_type(comm);
  // Pinned memory is the CPU's too.
  const bool is_pinned = array.device_type() == nb::device::cuda_host::value ||
                         array.device_type() == nb::device::rocm_host::value;
  const int its_type = is_pinned ? nb::device::cpu::value : array.device_type();
  if (its_type != type || (!device.target.is_simulated && array.device_id() != device.index)) {
    refuse(fmt::format("is on the wrong device: it is on {}, and the communicator on {}",
                       place(its_type, array.device_id()), place(type, device.index)));
  }
  const nb::dlpack::dtype given = array.dtype();
  const auto* const known = std::ranges::find_if(kKnown, [&](const Known& one) {
    return one.code == given.code && one.bits == given.bits && given.lanes == 1;
  });
  if (known == kKnown.end()) {
    refuse(fmt::format(
        "has a dtype that jitccl does not know (DLPack's code {}, {} bits); view it as uint8",
        given.code, given.bits));
  }
  dims_ = array.ndim();
  if (dims_ > Shape::kMaxDims)
    refuse(
        fmt::format("has a shape of {} dimensions, over the limit of {}", dims_, Shape::kMaxDims));
  std::copy_n(array.shape_ptr(), dims_, extents_.begin());
  if (!is_dense(array)) {
    refuse(fmt::format("is not contiguous: it has strides {} for shape {}",
                       listed(std::span(array.stride_ptr(), dims_)), listed(extents())));
  }
  data_ = const_cast<void*>(array.data());
  dtype_ = known->dtype;
}

DType Tensor::dtype() const {
  if (!dtype_) refuse("is None");
  return *dtype_;
}

std::size_t Tensor::count() const {
  return std::accumulate(extents().begin(), extents().end(), std::size_t{1}, std::multiplies());
}

std::size_t Tensor::columns() const {
  if (dims_ == 0) refuse(*this ? "has the shape of a scalar, and needs a dimension" : "is None");
  return extents().back();
}

std::size_t Tensor::rows() const {
  static_cast<void>(columns());
  return std::accumulate(extents().begin(), extents().end() - 1, std::size_t{1}, std::multiplies());
}

const Tensor& Tensor::expect(DType dtype) const {
  if (!dtype_ || *dtype_ == dtype) return *this;
  refuse(fmt::format("has dtype {}, and needs {}", name(*dtype_), name(dtype)));
}

const Tensor& Tensor::expect(Extents extents) const {
  if (!dtype_ || std::ranges::equal(this->extents(), extents)) return *this;
  refuse(fmt::format("has shape {}, and needs {}", listed(this->extents()), listed(extents)));
}

const Tensor& Tensor::expect(std::size_t rows, std::size_t columns) const {
  if (!dtype_ || (this->rows() == rows && this->columns() == columns)) return *this;
  refuse(fmt::format("has shape {}, and needs {} row{} of {}", listed(extents()), rows,
                     rows == 1 ? "" : "s", columns));
}

void Tensor::refuse(std::string_view problem) const {
  throw Error(ErrorCode::invalid_argument, fmt::format("{} {}", role_, problem));
}

}  // namespace jitccl::python
