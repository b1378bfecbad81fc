// jitccl._core: communicators and their memory. The package's Python files are its only callers.

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <cmath>
#include <cstring>
#include <jitccl/error.hpp>

#include "runtime/api/connect.hpp"
#include "runtime/base/log.hpp"
#include "runtime/base/names.hpp"
#include "runtime/multinode/multinode.hpp"
#include "runtime/python/operations.hpp"
#include "runtime/python/ordinary.hpp"
#include "runtime/python/tensor.hpp"
#include "runtime/python/users_code.hpp"

namespace jitccl::python {
namespace {

namespace nb = nanobind;
using Text = std::string_view;
using std::optional;

/// Raises one of jitccl.errors. A message may quote a path that is not UTF-8.
void translate(const std::exception_ptr& thrown, void* /*payload*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Error& error) {
    // If Ctrl-C has ended the wait, this raises KeyboardInterrupt.
    if (PyErr_CheckSignals() != 0) return;
    const nb::object raised = nb::module_::import_("jitccl.errors")
                                  .attr("from_core")(nb::bytes(error.what()),
                                                     static_cast<int>(error.code()), error.rank());
    PyErr_SetObject(raised.type().ptr(), raised.ptr());
  }
}

void make_options(Wishes* self, optional<std::string> device, optional<int> device_index,
                  optional<Text> transport, optional<std::size_t> workspace_bytes,
                  optional<double> timeout, optional<int> max_blocks,
                  optional<std::filesystem::path> tuning_file, optional<std::string> node,
                  bool trace, optional<int> current_device, optional<std::string> refusal) {
  Options options{.device = std::move(device),
                  .device_index = device_index,
                  .workspace_bytes = workspace_bytes,
                  .max_blocks = max_blocks,
                  .tuning_file = std::move(tuning_file),
                  .node = std::move(node),
                  .trace = trace};
  if (transport) options.transport = parse_transport(*transport);
  // What is out of range stays so, for the library to refuse.
  constexpr double kTooLong = 1e12;
  if (timeout)
    options.timeout = std::chrono::milliseconds(
        *timeout > 0 ? std::llround(std::min(*timeout, kTooLong) * 1000) : 0);
  new (self) Wishes{
      .options = std::move(options), .current_device = current_device, .is_from_python = true};
  if (refusal) self->refusal.emplace(ErrorCode::invalid_argument, *refusal);
}

template <class Make>
Core made(Make make) {
  end_waits_on_ctrl_c();
  return Core([&] {
    const WithoutGil released;
    return make();
  }());
}

/// `all_gather` takes this rank's bytes, and returns those of all ranks joined.
Core from_all_gather(int rank, int world, const nb::callable& all_gather, const Wishes& wishes) {
  const auto gather = [&](const void* mine, void* all, std::size_t bytes) {
    const WithGil held;
    const auto joined = nb::cast<nb::bytes>(all_gather(nb::bytes(mine, bytes)));
    if (joined.size() != bytes * world) {
      throw Error(ErrorCode::invalid_argument,
                  "the all-gather callback must return every rank's bytes");
    }
    std::memcpy(all, joined.data(), joined.size());
  };
  return made([&] { return connect_from_all_gather(rank, world, gather, wishes); });
}

/// The result holds the buffer.
Bytes held_bytes(const Core& core, const std::function<Buffer(Communicator&)>& make) {
  return core.use([&](Communicator& comm) {
    const Buffer buffer = make(comm);
    const WithGil again;
    return bytes_at(comm, buffer, buffer.data(), buffer.size());
  });
}

/// Takes a step on the host as a rank that has failed in it. So the peers' calls raise too, and all
/// ranks stay in step.
void refuse_step(const Core& core, Text step, const std::string& problem) {
  ++counted_calls;
  core.use([&](Communicator& comm) {
    Engine& engine = EngineAccess::of(comm);
    if (engine.has_failed()) return;  // That is left for the caller to collect.
    const auto call = engine.begin();
    // The peers start these two by reclaiming.
    if (step == "allocate" || step == "register_buffer") engine.buffers.reclaim();
    engine.group.together(step, [&] { throw Error(ErrorCode::invalid_argument, problem); });
  });
}

void prepare(const Core& core, Text op, Text dtype, Text reduce,
             optional<std::tuple<std::size_t, std::size_t, std::size_t>> shape,
             const custom::CodeRef* given) {
  core.use([&](Communicator& comm) {
    const custom::CodeRef code = given != nullptr ? *given : custom::CodeRef{};
    const bool is_kernel = code && code->role == custom::Role::kernel;
    const Op id = is_kernel ? Op::custom : parse_operation(op).id;
    const DType type = parse_dtype(dtype);
    const ReduceOptions options{.reduce = parse_reduce(reduce),
                                .epilogue = custom::Access::handle<Epilogue>(code)};
    Engine& engine = EngineAccess::of(comm);
    const auto call = engine.begin();
    ++counted_calls;
    // Which steps follow depends on the arguments, so a rank that has refused them joins this one.
    engine.group.together("prepare", [] {});
    if (is_kernel) {
      comm.prepare(custom::Access::handle<CustomKernel>(code), type);
    } else if (shape) {
      comm.prepare(id, std::make_from_tuple<GemmShape>(*shape), type,
                   {.epilogue = options.epilogue});
    } else {
      comm.prepare(id, type, options);
    }
  });
}

void define_core(nb::class_<Core>& core) {
  core.def_static("from_env", [](const Wishes& wishes) {
    return made([&] { return connect_from_env(wishes); });
  });
  core.def_static("from_all_gather", from_all_gather);
  core.def_static("join", [](Text group, int rank, int world, const Wishes& wishes) {
    return made([&] { return connect_to_group(group, rank, world, wishes); });
  });
  core.def("split", [](const Core& self, int color, int key) {
    ++counted_calls;
    auto part = self.use([&](Communicator& comm) { return comm.split(color, key); });
    return part ? optional(Core(std::move(*part))) : std::nullopt;
  });
  core.def("close", &Core::close);
  core.def("abort", &Core::abort);
  core.def("describe", [](const Core& self) {
    return self.use([](Communicator& comm) {
      return std::tuple(comm.rank(), comm.world_size(), comm.node_size(), comm.device_name(),
                        name(comm.transport()),
                        is_simulated(comm) ? -1 : EngineAccess::device_of(comm).info().index);
    });
  });
  core.def("counters", [](const Core& self) {
    const auto [compiles, hits, damaged, failed] = self.use(std::mem_fn(&Communicator::counters));
    return std::tuple(compiles, hits, damaged, failed);
  });
  core.def("allocate", [](const Core& self, std::size_t bytes) {
    ++counted_calls;
    return held_bytes(self, [&](Communicator& comm) { return comm.allocate(bytes); });
  });
  core.def("register", [](const Core& self, const Input& array) {
    return held_bytes(self, [&](Communicator& comm) {
      const Tensor tensor(comm, "register: tensor", array);
      Engine& engine = EngineAccess::of(comm);
      const auto call = engine.begin();
      const Memory lent(std::make_shared<Input>(array), tensor.data<std::byte>());
      ++counted_calls;
      return engine.buffers.add(lent, tensor.moved_count() * size_of(tensor.moved_dtype()));
    });
  });
  core.def("reclaim", [](const Core& self) {
    ++counted_calls;
    self.use(std::mem_fn(&Communicator::reclaim));
  });
  core.def("suspend", [](const Core& self) { self.use(std::mem_fn(&Communicator::suspend)); });
  core.def("resume", [](const Core& self) { self.use(std::mem_fn(&Communicator::resume)); });
  core.def("prepare", prepare, nb::arg(), nb::arg(), nb::arg(), nb::arg().none(), nb::arg().none());
  core.def("defer_loads", [](const Core& self, bool defers) {
    self.use([&](Communicator& comm) {
      Engine& engine = EngineAccess::of(comm);
      // Only what all nodes load together is sure to be deferred on all.
      engine.multinode ? engine.multinode->defer_loads(defers) : engine.kernels.defer_loads(defers);
    });
  });
  core.def("refuse_step", refuse_step);
  core.def("synchronize", [](const Core& self, std::uintptr_t stream) {
    self.use([&](Communicator& comm) { comm.synchronize(stream_for(comm, stream)); });
  });
  core.def("check", [](const Core& self) { self.use(std::mem_fn(&Communicator::check)); });
  core.def("write_trace", [](const Core& self, const std::filesystem::path& path) {
    ++counted_calls;
    return self.use([&](Communicator& comm) { return comm.write_trace(path); }).text;
  });
}

void define_module(nb::module_& module) {
  nb::set_leak_warnings(false);  // A communicator may last as long as the process.
  nb::register_exception_translator(translate);
  const nb::exception<LoadDeferred> deferred(module, "LoadDeferred");
  module.attr("version") = JITCCL_VERSION;
  module.def("announce_exit", Watchdog::announce_exit);
  module.def("unique_group", Communicator::unique_group);
  module.def("counted_calls", [] { return counted_calls; });
  module.def("are_ordinary", are_ordinary, nb::arg().none(), nb::arg(), nb::arg());
  module.def("all_reduce_if_plain", all_reduce_if_plain, nb::arg(), nb::arg().none(), nb::arg(),
             nb::arg());
  module.def("reduction", [](const Word& word) { return name(parse_reduce(word.text)); });
  module.def("activation", [](const Word& word) { return name(parse_activation(word.text)); });
  module.def("warn", [](Text text) { log(LogLevel::warning, text); });
  module.def("add_library_folders", add_library_folders);
  const auto unset = [](const char* name) { return nb::arg(name) = nb::none(); };
  nb::class_<Wishes>(module, "Options")
      .def("__init__", make_options, unset("device"), unset("device_index"), unset("transport"),
           unset("workspace_bytes"), unset("timeout"), unset("max_blocks"), unset("tuning_file"),
           unset("node"), nb::arg("trace") = false, unset("current_device"), unset("refusal"));
  nb::class_<Core> core(module, "Core");
  define_core(core);
  define_users_code(module);
  define_operations(core);
  define_moe(core);
  define_products(core);
  define_uneven_operations(core);
}

}  // namespace
}  // namespace jitccl::python

NB_MODULE(_core, module) { jitccl::python::define_module(module); }  // NOLINT: the macro's names
