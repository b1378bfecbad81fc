#pragma once

// Epilogues and kernel templates from Python, and the other arguments that few calls have.

#include <variant>
#include <vector>

#include "runtime/dispatch/custom/binding.hpp"
#include "runtime/python/operations.hpp"

namespace jitccl::python {

/// What a call takes beyond the parameters of its operator. It is made anew for each call.
struct Extras {
  /// Checks the tensors against the code's declaration. Without code, the result is empty.
  template <class Code>
  [[nodiscard]] Code bind(const Communicator& comm, DType dtype) const {
    return code ? custom::Access::handle<Code>(code).bind(checked(comm, dtype)) : Code();
  }
  [[nodiscard]] std::vector<Argument> checked(const Communicator& comm, DType dtype) const;

  double factor = 1;
  custom::CodeRef code{};
  std::vector<std::variant<Argument, Output>> arguments{};
  nanobind::tuple owners{};  ///< The views are borrowed from these.
};

/// `extras` may be null.
ReduceOptions reducing(const Communicator& comm, DType dtype, const Word& op, const Extras* extras);

template <auto Function, class... Parameters, std::size_t... Index>
void define_without_last(nanobind::class_<Core>& core, const char* name,
                         void (* /*function*/)(const Core&, Parameters...),
                         std::index_sequence<Index...> /*all_but_last*/) {
  using All = std::tuple<Parameters...>;
  define(
      core, name, +[](const Core& self, std::tuple_element_t<Index, All>... arguments) {
        Function(self, arguments..., nullptr);
      });
}

template <class... Parameters>
constexpr auto all_but_last(void (* /*function*/)(const Core&, Parameters...)) {
  return std::make_index_sequence<sizeof...(Parameters) - 1>();
}

/// Defines `name`, which leaves out the function's last parameter, and `name_with`, which has it.
template <auto Function>
void define_with_extras(nanobind::class_<Core>& core, const std::string& name) {
  define_without_last<Function>(core, name.c_str(), Function, all_but_last(Function));
  define(core, (name + "_with").c_str(), Function);
}

void define_users_code(nanobind::module_& module);

}  // namespace jitccl::python
