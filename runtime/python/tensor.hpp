#pragma once

// A caller's tensor, taken through DLPack and checked. That needs no GIL.

#include <dlpack/dlpack.h>
#include <nanobind/ndarray.h>

#include <jitccl/communicator.hpp>
#include <optional>
#include <string>
#include <string_view>

namespace jitccl::python {

/// What Python passes for a tensor. It is valid for the length of the call.
struct Input {
  /// Takes anything, so that `Tensor` can say what is wrong. This needs the GIL.
  void take(nanobind::handle object);

  std::optional<DLTensor> view;
  nanobind::ndarray<nanobind::ro> owner;  ///< Unless the view is borrowed.
  std::string problem;                    ///< Why what is not None has no view.
  bool is_read_only = false;
};

/// What Python passes for a tensor that the call writes into.
struct Output : Input {};

/// What Python passes for a name such as "sum". Other objects become their text, for a parser to
/// refuse.
struct Word {
  void take(nanobind::handle object) { text = nanobind::str(object).c_str(); }

  std::string text;
};

/// DLPack's number for the kind of memory that a communicator works on.
int device_type(const Communicator& comm);

using Bytes = nanobind::ndarray<nanobind::array_api, std::uint8_t>;
/// A part of `buffer`, for Python to take through DLPack. The result keeps the whole buffer alive.
/// This needs the GIL.
Bytes bytes_at(const Communicator& comm, const Buffer& buffer, void* data, std::size_t bytes);

class Tensor {
 public:
  using Extents = std::span<const std::size_t>;

  /// Throws unless the tensor is dense, and has memory on the communicator's device.
  Tensor(const Communicator& comm, std::string_view role, const Input& array);
  /// This one must also be writable.
  Tensor(const Communicator& comm, std::string_view role, const Output& array);

  explicit operator bool() const { return dtype_.has_value(); }
  /// Null for None, and perhaps for a tensor with no elements.
  template <class T = void>
  [[nodiscard]] T* data() const {
    return static_cast<T*>(data_);
  }
  /// For an argument whose null pointer means "not given". This is null for None alone.
  template <class T = void>
  [[nodiscard]] T* optional_data() const {
    alignas(std::max_align_t) static std::byte no_elements;
    return static_cast<T*>(dtype_ && data_ == nullptr ? &no_elements : data_);
  }
  /// Throws for None, and for a dtype that the library does not know.
  [[nodiscard]] DType dtype() const;
  // The next three are for a call that only moves data. It takes an unknown dtype as bytes, which
  // are one more dimension.
  [[nodiscard]] DType moved_dtype() const;
  [[nodiscard]] Shape moved_shape() const;
  [[nodiscard]] std::size_t moved_count() const { return count() * width(); }
  /// How many elements of the moved dtype one of its own is.
  [[nodiscard]] std::size_t width() const {
    return unknown_ ? unknown_->bits * unknown_->lanes / 8 : 1;
  }
  /// `dim` of the tensor, in the moved shape.
  [[nodiscard]] int moved_dim(int dim) const;
  [[nodiscard]] Extents extents() const { return {extents_.data(), dims_}; }
  /// A scalar has one dimension here.
  [[nodiscard]] Shape shape() const { return dims_ == 0 ? Shape(1) : Shape(extents()); }
  [[nodiscard]] std::size_t count() const;
  /// The last extent, and the product of the others. Both throw for a scalar.
  [[nodiscard]] std::size_t columns() const;
  [[nodiscard]] std::size_t rows() const;

  // None passes all of these.
  const Tensor& expect(DType dtype) const;                   // NOLINT(modernize-use-nodiscard)
  const Tensor& expect(Extents extents) const;               // NOLINT(modernize-use-nodiscard)
  const Tensor& expect_dtype_of(const Tensor& other) const;  // NOLINT(*-use-nodiscard)
  /// Any shape with these rows and columns.
  const Tensor& expect(std::size_t rows,
                       std::size_t columns) const;  // NOLINT(modernize-use-nodiscard)
  /// One of these shapes.
  const Tensor& expect_any(std::span<const Extents> shapes) const;  // NOLINT(*-use-nodiscard)
  /// For a tensor whose values are computed with: its fp8 must be the GPU's kind.
  const Tensor& expect_native() const;  // NOLINT(modernize-use-nodiscard)
  [[noreturn]] void refuse(std::string_view problem) const;

 private:
  [[noreturn]] void refuse_unknown_dtype() const;

  std::string_view role_;
  void* data_ = nullptr;
  std::optional<DType> dtype_;
  std::optional<DLDataType> unknown_;
  std::array<std::size_t, Shape::kMaxDims> extents_{};
  std::size_t dims_ = 0;
  bool is_foreign_fp8_ = false;
};

}  // namespace jitccl::python

template <class Taken>
struct nanobind::detail::type_caster<
    Taken, std::enable_if_t<std::is_base_of_v<jitccl::python::Input, Taken> ||
                                std::is_same_v<Taken, jitccl::python::Word>,
                            int>> {
  NB_TYPE_CASTER(Taken, const_name("object"))  // NOLINT
  bool from_python(handle object, auto /*flags*/, cleanup_list* /*cleanup*/) noexcept try {
    value.take(object);
    return true;
  } catch (const std::exception&) {
    return false;
  }
};
