#include "runtime/python/users_code.hpp"

#include <fmt/core.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "runtime/base/names.hpp"

namespace jitccl::python {
namespace {

namespace nb = nanobind;
using custom::CodeRef;
using custom::Parameter;

custom::Role role_of(bool is_kernel) {
  return is_kernel ? custom::Role::kernel : custom::Role::epilogue;
}

bool is_written(const Parameter& parameter) {
  return parameter.kind == Parameter::output || parameter.kind == Parameter::peers;
}

std::variant<Argument, Output> taken(nb::handle value) {
  if (PyFloat_Check(value.ptr())) return Argument(nb::cast<double>(value));
  if (std::int64_t number = 0; PyLong_Check(value.ptr()) && nb::try_cast(value, number))
    return Argument(number);
  if (std::uint64_t number = 0; PyLong_Check(value.ptr()) && nb::try_cast(value, number))
    return Argument(number);
  Output tensor;
  tensor.take(value);
  if (PyLong_Check(value.ptr())) tensor.problem = "does not fit in 64 bits";
  return tensor;
}

void make_extras(Extras* self, double factor, const CodeRef* code, const nb::tuple& arguments) {
  Extras extras{factor, code != nullptr ? *code : CodeRef{}, {}, arguments};
  for (const nb::handle value : arguments) extras.arguments.push_back(taken(value));
  new (self) Extras(std::move(extras));
}

}  // namespace

std::vector<Argument> Extras::checked(const Communicator& comm, DType dtype) const {
  std::vector<Argument> all(arguments.size());
  // The library refuses a wrong number of them.
  for (std::size_t index = 0; index < std::min(all.size(), code->parameters.size()); ++index) {
    const Output* const given = std::get_if<Output>(&arguments[index]);
    if (given == nullptr) {
      all[index] = std::get<Argument>(arguments[index]);
      continue;
    }
    const Parameter& parameter = code->parameters[index];
    const std::string role = fmt::format("argument {} ({})", index + 1, parameter.declaration);
    const Tensor tensor = is_written(parameter)
                              ? Tensor(comm, role, *given)
                              : Tensor(comm, role, static_cast<const Input&>(*given));
    static_cast<void>(tensor.dtype());
    if (parameter.kind == Parameter::scalar) tensor.refuse("is a tensor, but must be a number");
    tensor.expect(parameter.type->bytes == 0 ? dtype : parse_dtype(parameter.type->name));
    all[index] = TensorRef{tensor.data(), tensor.count()};
  }
  return all;
}

ReduceOptions reducing(const Communicator& comm, DType dtype, const Word& op,
                       const Extras* extras) {
  const ReduceOp reduce = op.text == "sum" ? ReduceOp::sum : parse_reduce(op.text);
  if (extras == nullptr) return {.reduce = reduce};
  return {
      .reduce = reduce, .epilogue = extras->bind<Epilogue>(comm, dtype), .factor = extras->factor};
}

void define_users_code(nb::module_& module) {
  nb::class_<CodeRef>(module, "Code")
      .def_static(
          "from_text",
          [](bool is_kernel, std::string_view text, const std::filesystem::path& file, int line) {
            return custom::make_code(role_of(is_kernel), text, {file, line});
          })
      .def_static("from_file",
                  [](bool is_kernel, const std::filesystem::path& file) {
                    return custom::read_code(role_of(is_kernel), file);
                  })
      .def("with_constant", [](const CodeRef& code, std::string_view constant,
                               int value) { return custom::with_constant(*code, constant, value); })
      .def("written", [](const CodeRef& code) {
        std::vector<bool> flags;
        std::ranges::transform(code->parameters, std::back_inserter(flags), is_written);
        return flags;
      });
  nb::class_<Extras>(module, "Extras")
      .def("__init__", make_extras, nb::arg(), nb::arg().none(), nb::arg());
}

}  // namespace jitccl::python
