#pragma once

// What ranks send to each other. A frame is one packet, in the host's byte order:
//
//   magic, version, kind, rank, world, ranks, code, size of step   (32 bits each)
//   step, bytes
//
// Magic and version keep their place in every version, so that a difference can be reported.

#include <cstdint>
#include <jitccl/error.hpp>
#include <optional>
#include <string>
#include <string_view>

#include "runtime/bootstrap/mesh.hpp"

namespace jitccl::bootstrap {

inline constexpr std::uint32_t kWireVersion = 2;
inline constexpr std::size_t kHeaderBytes = 32;
inline constexpr std::size_t kMaxFrameBytes =
    kHeaderBytes + Mesh::kMaxStepBytes + Mesh::kMaxMessageBytes;

enum class FrameKind : std::uint32_t {
  hello,    ///< `rank` of `world` asks to join.
  roster,   ///< `rank` hosts the rendezvous, and `ranks` have come so far; `bytes` is any obstacle.
  link,     ///< The attached socket leads to `rank`; `bytes` is unique to this rendezvous.
  message,  ///< One rank's part in the exchange `step` among `ranks`.
  failure,  ///< The sender gave up: `code`, the culprit `rank`, and the text in `bytes`.
};

struct Frame {
  std::uint32_t version = kWireVersion;
  FrameKind kind = FrameKind::hello;
  int rank = 0;
  int world = 1;
  RankMask ranks = 0;
  ErrorCode code = ErrorCode::peer_failed;
  std::string step;
  std::string bytes;
};

std::string encode(const Frame& frame);
/// Nothing, unless `packet` is a frame of at most kMaxFrameBytes whose fields are all in range.
/// Of a frame from another version, only `version` is read.
std::optional<Frame> decode(std::string_view packet);

/// How rank `self` tells the others that it gives up. An error about no rank is blamed on `self`.
Frame to_failure(const Error& error, int self);
Error to_error(const Frame& failure);

}  // namespace jitccl::bootstrap
