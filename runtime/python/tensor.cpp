#include "runtime/python/tensor.hpp"

#include <fmt/core.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <jitccl/error.hpp>
#include <numeric>

#include "runtime/base/names.hpp"
#include "runtime/engine/engine.hpp"

namespace jitccl::python {
namespace {

namespace nb = nanobind;

struct Known {
  std::uint8_t code;
  std::uint8_t bits;
  DType dtype;
};

constexpr std::array kKnown{Known{kDLBfloat, 16, DType::bf16},
                            Known{kDLFloat, 16, DType::f16},
                            Known{kDLFloat, 32, DType::f32},
                            Known{kDLInt, 32, DType::i32},
                            Known{kDLFloat8_e4m3fn, 8, DType::f8_e4m3},
                            Known{kDLFloat8_e4m3fnuz, 8, DType::f8_e4m3},
                            Known{kDLFloat8_e5m2, 8, DType::f8_e5m2},
                            Known{kDLFloat8_e5m2fnuz, 8, DType::f8_e5m2},
                            Known{kDLInt, 8, DType::i8},
                            Known{kDLUInt, 8, DType::u8},
                            Known{kDLBool, 8, DType::boolean},
                            Known{kDLUInt, 16, DType::u16},
                            Known{kDLUInt, 32, DType::u32},
                            Known{kDLUInt, 64, DType::u64},
                            Known{kDLInt, 16, DType::i16},
                            Known{kDLInt, 64, DType::i64},
                            Known{kDLFloat, 64, DType::f64}};

template <class Number>
std::string listed(std::span<const Number> numbers) {
  return fmt::format("({}{})", fmt::join(numbers, ", "), numbers.size() == 1 ? "," : "");
}

std::string place(int type, int index) {
  if (type == kDLCPU) return "the CPU";
  const bool is_gpu = type == kDLCUDA || type == kDLROCM;
  return is_gpu ? fmt::format("GPU {}", index) : fmt::format("a device of DLPack's type {}", type);
}

bool is_dense(const DLTensor& view) {
  if (view.strides == nullptr || std::count(view.shape, view.shape + view.ndim, 0) != 0)
    return true;
  std::int64_t step = 1;
  for (int dim = view.ndim; dim-- != 0; step *= view.shape[dim]) {
    if (view.shape[dim] != 1 && view.strides[dim] != step) return false;
  }
  return true;
}

/// A tensor type's table of C functions, which spares a capsule for each tensor. It is null if the
/// type has none.
const DLPackExchangeAPI* exchange_of(nb::handle type) {
  static nb::handle last_type;  // Its reference is kept, so no other type can take its address.
  static const DLPackExchangeAPI* last = nullptr;
  if (type.is(last_type)) return last;
  const nb::object capsule = nb::getattr(type, "__dlpack_c_exchange_api__", nb::none());
  if (PyCapsule_IsValid(capsule.ptr(), "dlpack_exchange_api") == 0) return nullptr;
  const auto* header = static_cast<const DLPackExchangeAPIHeader*>(
      PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
  while (header != nullptr && header->version.major != DLPACK_MAJOR_VERSION)
    header = header->prev_api;
  const auto* table = reinterpret_cast<const DLPackExchangeAPI*>(header);
  std::exchange(last_type, type.inc_ref()).dec_ref();
  return last = table != nullptr && table->dltensor_from_py_object_no_sync != nullptr ? table
                                                                                      : nullptr;
}

}  // namespace

void Input::take(nb::handle object) {
  if (object.is_none()) return;
  if (const DLPackExchangeAPI* exchange = exchange_of(object.type())) {
    if (exchange->dltensor_from_py_object_no_sync(object.ptr(), &view.emplace()) != 0) {
      const nb::python_error error;
      const std::string reason = nb::str(error.value()).c_str();
      problem = fmt::format("cannot be read: {}", reason.substr(0, reason.find('\n')));
    }
    return;
  }
  if (nb::ndarray<> writable; nb::try_cast(object, writable, false)) {
    owner = nb::ndarray<nb::ro>(writable);
  } else if (nb::try_cast(object, owner, false)) {
    is_read_only = true;
  } else {
    problem = fmt::format("must be a tensor, not {}", nb::inst_name(object).c_str());
    return;
  }
  view = DLTensor{const_cast<void*>(owner.data()),
                  {static_cast<DLDeviceType>(owner.device_type()), owner.device_id()},
                  static_cast<std::int32_t>(owner.ndim()),
                  {owner.dtype().code, owner.dtype().bits, owner.dtype().lanes},
                  const_cast<std::int64_t*>(owner.shape_ptr()),
                  const_cast<std::int64_t*>(owner.stride_ptr())};
}

int device_type(const Communicator& comm) {
  const jit::Target& target = EngineAccess::device_of(comm).info().target;
  if (target.is_simulated) return kDLCPU;
  return vendor(target.family) == jit::Vendor::amd ? kDLROCM : kDLCUDA;
}

Bytes bytes_at(const Communicator& comm, const Buffer& buffer, void* data, std::size_t bytes) {
  const nb::capsule owner(new Buffer(buffer),
                          [](void* it) noexcept { delete static_cast<Buffer*>(it); });
  const int type = device_type(comm);
  const int index = type == kDLCPU ? 0 : EngineAccess::of(comm).device->info().index;
  return {data, {bytes}, owner, {}, nb::dtype<std::uint8_t>(), type, index};
}

Tensor::Tensor(const Communicator& comm, std::string_view role, const Input& array) : role_(role) {
  if (!array.problem.empty()) refuse(array.problem);
  if (!array.view) return;
  const DLTensor& view = *array.view;
  const DeviceInfo& device = EngineAccess::of(comm).device->info();
  const int type = device_type(comm);
  // Pinned memory is the CPU's too.
  const bool is_pinned =
      view.device.device_type == kDLCUDAHost || view.device.device_type == kDLROCMHost;
  const int its_type = is_pinned ? kDLCPU : view.device.device_type;
  if (its_type != type || (!device.target.is_simulated && view.device.device_id != device.index)) {
    refuse(fmt::format("is on the wrong device: it is on {}, and the communicator on {}",
                       place(its_type, view.device.device_id), place(type, device.index)));
  }
  const DLDataType given = view.dtype;
  const auto* const known = std::ranges::find_if(kKnown, [&](const Known& one) {
    return one.code == given.code && one.bits == given.bits && given.lanes == 1;
  });
  const bool is_known = known != kKnown.end();
  if (!is_known) unknown_ = given;
  if (given.bits * given.lanes % 8 != 0) refuse_unknown_dtype();
  dims_ = view.ndim;
  if (dims_ > Shape::kMaxDims)
    refuse(
        fmt::format("has a shape of {} dimensions, over the limit of {}", dims_, Shape::kMaxDims));
  std::copy_n(view.shape, dims_, extents_.begin());
  if (!is_dense(view)) {
    refuse(fmt::format("is not contiguous: it has strides {} for shape {}",
                       listed(std::span<const std::int64_t>(view.strides, dims_)),
                       listed(extents())));
  }
  if (view.data != nullptr) {
    data_ = static_cast<std::byte*>(view.data) + view.byte_offset;
  } else if (count() != 0) {
    refuse("has a shape but no memory");
  }
  dtype_ = is_known ? known->dtype : DType::u8;
  is_foreign_fp8_ =
      is_known &&
      known->code == (has_fnuz(device.target.family) ? kDLFloat8_e4m3fn : kDLFloat8_e4m3fnuz);
}

Tensor::Tensor(const Communicator& comm, std::string_view role, const Output& array)
    : Tensor(comm, role, static_cast<const Input&>(array)) {
  if (array.is_read_only) refuse("is read-only");
}

DType Tensor::dtype() const {
  if (unknown_) refuse_unknown_dtype();
  return moved_dtype();
}

DType Tensor::moved_dtype() const {
  if (!dtype_) refuse("is None");
  return *dtype_;
}

Shape Tensor::moved_shape() const {
  if (!unknown_) return shape();
  if (dims_ == Shape::kMaxDims) refuse("has too many dimensions for its dtype");
  std::array<std::size_t, Shape::kMaxDims> all{};
  const Shape own = shape();
  *std::ranges::copy(own.extents(), all.begin()).out = width();
  return Shape(std::span(all).first(own.extents().size() + 1));
}

int Tensor::moved_dim(int dim) const {
  if (!unknown_) return dim;
  const auto dims = static_cast<int>(shape().extents().size());
  if (dim < -dims || dim >= dims) refuse(fmt::format("has no dimension {}", dim));
  return (dim + dims) % dims;
}

const Tensor& Tensor::expect_dtype_of(const Tensor& other) const {
  if (!dtype_) return *this;
  if (!other.unknown_) return expect(other.dtype());
  const auto parts = [](DLDataType type) { return std::tuple(type.code, type.bits, type.lanes); };
  if (unknown_ && parts(*unknown_) == parts(*other.unknown_)) return *this;
  refuse(fmt::format("needs the dtype of {}", other.role_));
}

void Tensor::refuse_unknown_dtype() const {
  const DLDataType given = unknown_.value_or(DLDataType{});
  refuse(fmt::format("has a dtype that jitccl cannot compute with (DLPack's code {}, {} bits)",
                     given.code, given.bits));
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
  if (!dtype_ || this->dtype() == dtype) return *this;
  refuse(fmt::format("has dtype {}, and needs {}", name(*dtype_), name(dtype)));
}

const Tensor& Tensor::expect(Extents extents) const { return expect_any({&extents, 1}); }

const Tensor& Tensor::expect_any(std::span<const Extents> shapes) const {
  const auto is_own = [&](Extents shape) { return std::ranges::equal(extents(), shape); };
  if (!dtype_ || std::ranges::any_of(shapes, is_own)) return *this;
  std::vector<std::string> choices;
  for (const Extents shape : shapes) {
    if (std::ranges::count(choices, listed(shape)) == 0) choices.push_back(listed(shape));
  }
  refuse(fmt::format("has shape {}, and needs {}", listed(extents()), fmt::join(choices, " or ")));
}

const Tensor& Tensor::expect(std::size_t rows, std::size_t columns) const {
  if (!dtype_ || (this->rows() == rows && this->columns() == columns)) return *this;
  refuse(fmt::format("has shape {}, and needs {} row{} of {}", listed(extents()), rows,
                     rows == 1 ? "" : "s", columns));
}

const Tensor& Tensor::expect_native() const {
  if (!is_foreign_fp8_) return *this;
  refuse(
      "has the wrong dtype: gfx942 computes with float8_e4m3fnuz, and other GPUs with "
      "float8_e4m3fn");
}

void Tensor::refuse(std::string_view problem) const {
  throw Error(ErrorCode::invalid_argument, fmt::format("{} {}", role_, problem));
}

}  // namespace jitccl::python
