#include "runtime/python/ordinary.hpp"

#include <numeric>

#include "runtime/python/tensor.hpp"

namespace jitccl::python {
namespace {

namespace nb = nanobind;

/// The parts of PyTorch that are asked, so that no call has to look them up.
struct Torch {
  explicit Torch(nb::handle torch)
      : tensor(torch.attr("Tensor")),
        parameter(torch.attr("nn").attr("Parameter")),
        is_tracing(torch.attr("_C").attr("_is_tracing")),
        forward_ad(torch.attr("autograd").attr("forward_ad")),
        dispatch(tensor.attr("__torch_dispatch__")),
        is_neg(tensor.attr("is_neg")),
        storage(tensor.attr("untyped_storage")),
        storage_start(torch.attr("UntypedStorage").attr("data_ptr")),
        storage_bytes(torch.attr("UntypedStorage").attr("nbytes")) {}

  nb::object tensor;
  nb::object parameter;
  nb::object is_tracing;
  nb::object forward_ad;
  nb::object dispatch;
  nb::object is_neg;
  nb::object storage;
  nb::object storage_start;
  nb::object storage_bytes;
  nb::object dual_level = nb::steal(PyUnicode_InternFromString("_current_level"));
};

/// Whether it is a scalar or a callback.
bool is_no_array(nb::handle value) {
  return value.is_none() || PyLong_Check(value.ptr()) || PyUnicode_Check(value.ptr()) ||
         PyFloat_Check(value.ptr()) || PyFunction_Check(value.ptr());
}

/// A subclass is plain too, unless it gives the operators a meaning of its own.
bool is_plain_type(const Torch& torch, nb::handle type) {
  if (type.is(torch.tensor) || type.is(torch.parameter)) return true;
  return nb::issubclass(type, torch.tensor) && torch.dispatch.is(type.attr("__torch_dispatch__"));
}

bool is_plain_tensor(const Torch& torch, nb::handle value) {
  if (!is_plain_type(torch, value.type())) return false;
  Input input;
  input.take(value);
  if (!input.problem.empty() || !input.view || torch.is_neg(value).is(Py_True)) return false;
  const DLTensor& view = *input.view;
  if (view.dtype.code == kDLComplex || view.dtype.lanes != 1) return false;
  const nb::object storage = torch.storage(value);
  const auto start = nb::cast<std::uintptr_t>(torch.storage_start(storage));
  const std::uintptr_t end = reinterpret_cast<std::uintptr_t>(view.data) + view.byte_offset +
                             std::accumulate(view.shape, view.shape + view.ndim,
                                             std::size_t{view.dtype.bits} / 8, std::multiplies());
  return start != 0 && end <= start + nb::cast<std::size_t>(torch.storage_bytes(storage));
}

}  // namespace

bool are_ordinary(nb::handle torch, const nb::tuple& args, const nb::dict& kwargs) try {
  if (torch.is_none()) return false;
  // It is never freed, as Python may be gone by then. The GIL guards it, where the lock of a
  // static's initialiser could deadlock with the GIL.
  static const Torch* known = nullptr;
  if (known == nullptr) known = new Torch(torch);
  if (known->is_tracing().is(Py_True) ||
      nb::cast<int>(known->forward_ad.attr(known->dual_level)) >= 0) {
    return false;
  }
  const auto is_ordinary = [](nb::handle it) {
    return is_no_array(it) || is_plain_tensor(*known, it);
  };
  for (const nb::handle value : args) {
    if (!is_ordinary(value)) return false;
  }
  for (const auto [name, value] : kwargs) {  // NOLINT(readability-use-anyofallof): it is no range.
    if (!is_ordinary(value)) return false;
  }
  return true;
} catch (const nb::python_error& error) {
  if (!error.matches(PyExc_RuntimeError)) throw;
  return false;  // PyTorch refuses to give the storage of a tensor that has none.
}

}  // namespace jitccl::python
