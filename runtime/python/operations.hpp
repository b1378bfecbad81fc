#pragma once

// How the operations on tensors are called. Each takes its stream first, as a number.

#include <nanobind/nanobind.h>

#include <jitccl/error.hpp>

#include "runtime/device/backend.hpp"
#include "runtime/dispatch/arguments.hpp"
#include "runtime/dispatch/registry.hpp"
#include "runtime/engine/engine.hpp"
#include "runtime/python/core.hpp"
#include "runtime/python/tensor.hpp"

namespace jitccl::python {

/// How many of this thread's calls the library has counted. A call adds itself once its arguments
/// have passed the checks here. Python has any other call that fails counted afterwards.
inline thread_local std::size_t counted_calls = 0;

using Handle = std::uintptr_t;

inline bool is_simulated(Communicator& comm) {
  return device_type(comm) == nanobind::device::cpu::value;
}

/// CPU tensors come with no stream. On the simulator threads take the place of streams, so that a
/// call which waits for a peer holds up no other.
inline Stream stream_for(Communicator& comm, Handle handle) {
  return is_simulated(comm) ? simulated_thread_stream() : reinterpret_cast<Stream>(handle);
}

/// Runs `check(comm)`, which returns what then enqueues the call on a stream.
template <class Check>
void call(const Core& core, OpName op, Handle handle, Check check) {
  core.use([&](Communicator& comm) {
    // A communicator that cannot be set up has no calls to count.
    ++counted_calls;
    EngineAccess::of(comm, reinterpret_cast<Stream>(handle));
    --counted_calls;
    Stream stream = stream_for(comm, handle);
    const auto enqueue = [&] {
      try {
        return check(comm);
      } catch (const Error& error) {
        if (std::string_view(error.what()).starts_with(std::string(op.name) + ':')) throw;
        refuse(op, error.what());
      }
    }();
    ++counted_calls;
    enqueue(stream);
    // Whoever has a CPU tensor reads it at once.
    if (is_simulated(comm)) comm.synchronize(stream);
  });
}

/// Lets every argument be None, so that the call's own checks speak.
template <class... Parameters>
void define(nanobind::class_<Core>& core, const char* name,
            void (*function)(const Core&, Parameters...)) {
  core.def(name, function, (static_cast<void>(sizeof(Parameters)), nanobind::arg().none())...);
}

struct Extras;
void all_reduce(const Core& core, Handle handle, const Input& input, const Output& out,
                const Word& op, const Extras* extras);

void define_operations(nanobind::class_<Core>& core);
void define_moe(nanobind::class_<Core>& core);
void define_products(nanobind::class_<Core>& core);
void define_uneven_operations(nanobind::class_<Core>& core);

}  // namespace jitccl::python
