// The C interface, apart from the operations.

#include <fmt/core.h>

#include "runtime/api/c_support.hpp"
#include "runtime/api/connect.hpp"
#include "runtime/base/names.hpp"

namespace {

using jitccl::Communicator;
using jitccl::Error;
using jitccl::ErrorCode;
using jitccl::c::given;
using jitccl::c::guarded;
using jitccl::c::last_error;
using jitccl::c::last_rank;
using jitccl::c::read;
using jitccl::c::with;

template <class Make>
jitccl_status create(const jitccl_options* given_options, jitccl_comm** comm, Make make) {
  return guarded([&] {
    jitccl::Wishes wishes;
    jitccl::Options& options = wishes.options;
    try {
      given(comm, "place for the communicator") = nullptr;
      const jitccl_options theirs = read(given_options);
      if (theirs.device != nullptr) options.device = theirs.device;
      if (theirs.device_index != nullptr) options.device_index = *theirs.device_index;
      if (theirs.transport != nullptr)
        options.transport = jitccl::parse_transport(theirs.transport);
      if (theirs.workspace_bytes != 0) options.workspace_bytes = theirs.workspace_bytes;
      if (theirs.timeout_ms != 0) options.timeout = std::chrono::milliseconds(theirs.timeout_ms);
    } catch (const Error& error) {
      wishes.refusal = error;
    }
    Communicator made = make(wishes);
    given(comm, "place for the communicator") = new jitccl_comm{std::move(made)};
  });
}

template <class Make>
jitccl_status keep(jitccl_comm* comm, jitccl_buffer** buffer, Make make) {
  return with(comm, [&](Communicator& own) {
    given(buffer, "place for the buffer") = nullptr;
    *buffer = new jitccl_buffer{make(own)};
  });
}

}  // namespace

const char* jitccl_version() { return JITCCL_VERSION; }
const char* jitccl_last_error() { return last_error.c_str(); }
int jitccl_last_error_rank() { return last_rank; }

jitccl_status jitccl_from_env(const jitccl_options* options, jitccl_comm** comm) {
  return create(options, comm, jitccl::connect_from_env);
}

jitccl_status jitccl_from_all_gather(int rank, int world_size,
                                     jitccl_all_gather_callback all_gather, void* context,
                                     const jitccl_options* options, jitccl_comm** comm) {
  const auto gather = [&](const void* mine, void* all, std::size_t bytes) {
    const int status = given(all_gather, "all-gather callback")(context, mine, all, bytes);
    if (status == 0) return;
    throw Error(ErrorCode::system, fmt::format("the all-gather callback returned {}", status));
  };
  return create(options, comm, [&](const jitccl::Wishes& own) {
    return jitccl::connect_from_all_gather(rank, world_size, gather, own);
  });
}

jitccl_status jitccl_join(const char* group, int rank, int world_size,
                          const jitccl_options* options, jitccl_comm** comm) {
  return create(options, comm, [&](const jitccl::Wishes& own) {
    return jitccl::connect_to_group(&given(group, "group"), rank, world_size, own);
  });
}

jitccl_status jitccl_split(jitccl_comm* comm, int color, int key, jitccl_comm** part) {
  return with(comm, [&](Communicator& own) {
    if (part != nullptr) *part = nullptr;
    auto made = own.split(color, key);
    given(part, "place for the communicator") = made ? new jitccl_comm{std::move(*made)} : nullptr;
  });
}

void jitccl_destroy(jitccl_comm* comm) { delete comm; }
int jitccl_rank(const jitccl_comm* comm) { return comm != nullptr ? comm->rank() : -1; }
int jitccl_world_size(const jitccl_comm* comm) { return comm != nullptr ? comm->world_size() : -1; }

jitccl_status jitccl_allocate(jitccl_comm* comm, size_t bytes, jitccl_buffer** buffer) {
  return keep(comm, buffer, [&](Communicator& own) { return own.allocate(bytes); });
}

jitccl_status jitccl_register_buffer(jitccl_comm* comm, void* data, size_t bytes,
                                     jitccl_buffer** buffer) {
  return keep(comm, buffer, [&](Communicator& own) { return own.register_buffer(data, bytes); });
}

void* jitccl_buffer_data(const jitccl_buffer* buffer) {
  return buffer != nullptr ? buffer->data() : nullptr;
}
void jitccl_buffer_drop(jitccl_buffer* buffer) { delete buffer; }
jitccl_status jitccl_suspend(jitccl_comm* comm) {
  return with(comm, std::mem_fn(&Communicator::suspend));
}

jitccl_status jitccl_resume(jitccl_comm* comm) {
  return with(comm, std::mem_fn(&Communicator::resume));
}

jitccl_status jitccl_reclaim(jitccl_comm* comm) {
  return with(comm, std::mem_fn(&Communicator::reclaim));
}

jitccl_status jitccl_copy(jitccl_comm* comm, void* to, const void* from, size_t bytes,
                          jitccl_stream stream) {
  return with(comm, [&](Communicator& own) { own.copy(to, from, bytes, stream); });
}

jitccl_status jitccl_synchronize(jitccl_comm* comm, jitccl_stream stream) {
  return with(comm, [&](Communicator& own) { own.synchronize(stream); });
}

jitccl_status jitccl_abort(jitccl_comm* comm) {
  return with(comm, std::mem_fn(&Communicator::abort));
}

jitccl_status jitccl_check(jitccl_comm* comm) {
  return with(comm, std::mem_fn(&Communicator::check));
}
