#include "runtime/python/ordinary.hpp"

#include <numeric>

#include "runtime/python/operations.hpp"

namespace jitccl::python {
namespace {

namespace nb = nanobind;

nb::object interned(const char* name) { return nb::steal(PyUnicode_InternFromString(name)); }

/// The parts of PyTorch that are asked, so that no call has to look them up.
struct Torch {
  static const Torch& of(nb::handle module) {
    // It is never freed, as Python may be gone by then. The GIL guards it, where the lock of a
    // static's initialiser could deadlock with the GIL.
    static const Torch* known = nullptr;
    if (known == nullptr) known = new Torch{module};
    return *known;
  }

  /// Whether torch.jit.trace or a forward-mode derivative is under way.
  [[nodiscard]] bool is_transforming() const {
    return is_tracing().is(Py_True) || nb::cast<int>(forward_ad.attr(dual_level)) >= 0;
  }
  [[nodiscard]] bool has_mode() const {
    return nb::cast<int>(dispatch_modes()) != 0 || has_function_mode().is(Py_True);
  }
  [[nodiscard]] bool needs_gradient(nb::handle value) const {
    return value.attr(requires_grad).is(Py_True) && is_grad_enabled().is(Py_True);
  }

  nb::handle module;
  nb::object internals = module.attr("_C");
  nb::object tensor = module.attr("Tensor");
  nb::object parameter = module.attr("nn").attr("Parameter");
  nb::object empty_like = module.attr("empty_like");
  nb::object is_grad_enabled = module.attr("is_grad_enabled");
  nb::object is_tracing = internals.attr("_is_tracing");
  nb::object dispatch_modes = internals.attr("_len_torch_dispatch_stack");
  nb::object has_function_mode = internals.attr("_is_torch_function_mode_enabled");
  nb::object increment_versions = internals.attr("_increment_version");
  nb::object forward_ad = module.attr("autograd").attr("forward_ad");
  nb::object dispatch = tensor.attr("__torch_dispatch__");
  nb::object is_neg = tensor.attr("is_neg");
  nb::object storage = tensor.attr("untyped_storage");
  nb::object storage_start = module.attr("UntypedStorage").attr("data_ptr");
  nb::object storage_bytes = module.attr("UntypedStorage").attr("nbytes");
  nb::object current_stream = interned("_cuda_getCurrentRawStream");  // A CPU build lacks it.
  nb::object dual_level = interned("_current_level");
  nb::object requires_grad = interned("requires_grad");
  nb::object out = interned("out");
  nb::object op = interned("op");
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

/// If it is, `input` has its view.
bool is_plain_tensor(const Torch& torch, nb::handle value, Input& input) try {
  if (!is_plain_type(torch, value.type())) return false;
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
} catch (const nb::python_error& error) {
  if (!error.matches(PyExc_RuntimeError)) throw;
  return false;  // PyTorch refuses to give the storage of a tensor that has none.
}

Handle stream_of(const Torch& torch, const Input& input) {
  if (!input.view) return 0;
  const DLDevice device = input.view->device;
  if (device.device_type != kDLCUDA && device.device_type != kDLROCM) return 0;
  return nb::cast<Handle>(torch.internals.attr(torch.current_stream)(device.device_id));
}

}  // namespace

bool are_ordinary(nb::handle torch, const nb::tuple& args, const nb::dict& kwargs) {
  if (torch.is_none() || Torch::of(torch).is_transforming()) return false;
  const auto is_ordinary = [&](nb::handle it) {
    Input input;
    return is_no_array(it) || is_plain_tensor(Torch::of(torch), it, input);
  };
  for (const nb::handle value : args) {
    if (!is_ordinary(value)) return false;
  }
  for (const auto [name, value] : kwargs) {  // NOLINT(readability-use-anyofallof): it is no range.
    if (!is_ordinary(value)) return false;
  }
  return true;
}

nb::object all_reduce_if_plain(const Core& core, nb::handle torch, const nb::tuple& args,
                               const nb::dict& kwargs) {
  if (torch.is_none() || args.empty() || args.size() > 2) return nb::none();
  const Torch& known = Torch::of(torch);
  const nb::handle given = args[0];
  nb::object result = args.size() == 2 ? nb::object(args[1]) : nb::none();
  Word op{"sum"};
  // Python interns the keywords that a program spells out.
  for (const auto [name, value] : kwargs) {
    if (name.is(known.op)) {
      op.take(value);
    } else if (name.is(known.out) && args.size() == 1) {
      result = nb::borrow(value);
    } else {
      return nb::none();
    }
  }
  const auto is_plain = [&](nb::handle value, Input& view) {
    return is_plain_tensor(known, value, view) && !known.needs_gradient(value);
  };
  Input input;
  Output out;
  if (known.is_transforming() || known.has_mode() || !is_plain(given, input)) return nb::none();
  if (result.is_none()) {
    result = known.empty_like(given);
    out.take(result);
  } else {
    if (result.is(given)) {
      out.take(result);
    } else if (!is_plain(result, out)) {
      return nb::none();
    }
    // So autograd notices if it has saved the old values.
    known.increment_versions(nb::make_tuple(result));
  }
  all_reduce(core, stream_of(known, input), input, out, op, nullptr);
  return result;
}

}  // namespace jitccl::python
