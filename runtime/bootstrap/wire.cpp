#include "runtime/bootstrap/wire.hpp"

#include <fmt/core.h>

#include <cstddef>

namespace jitccl::bootstrap {
namespace {

constexpr std::uint32_t kMagic = 0x4c43434a;  // "JCCL"

struct Header {
  std::uint32_t magic;
  std::uint32_t version;
  FrameKind kind;
  std::int32_t rank;
  std::int32_t world;
  RankMask ranks;
  ErrorCode code = ErrorCode::peer_failed;
  std::uint32_t step_bytes;
};
static_assert(sizeof(Header) == kHeaderBytes);

bool in_range(const Header& header, std::size_t body_bytes) {
  const int ranks = header.kind == FrameKind::hello ? header.world : kMaxWorld;
  return header.kind <= FrameKind::failure && header.world >= 1 && header.world <= kMaxWorld &&
         header.rank >= 0 && header.rank < ranks && header.ranks < mask_of(kMaxWorld) &&
         header.code >= ErrorCode::invalid_argument && header.step_bytes <= Mesh::kMaxStepBytes &&
         header.step_bytes <= body_bytes &&
         body_bytes - header.step_bytes <= Mesh::kMaxMessageBytes;
}

}  // namespace

std::string encode(const Frame& frame) {
  const Header header{
      kMagic,      frame.version, frame.kind, frame.rank,
      frame.world, frame.ranks,   frame.code, static_cast<std::uint32_t>(frame.step.size())};
  return std::string(reinterpret_cast<const char*>(&header), sizeof header) + frame.step +
         frame.bytes;
}

std::optional<Frame> decode(std::string_view packet) {
  if (packet.size() < offsetof(Header, kind) || packet.size() > kMaxFrameBytes) return {};
  Header header{};
  packet.copy(reinterpret_cast<char*>(&header), sizeof header);
  if (header.magic != kMagic) return {};
  if (header.version != kWireVersion) return Frame{.version = header.version};
  if (packet.size() < sizeof header) return {};

  const std::string_view body = packet.substr(sizeof header);
  if (!in_range(header, body.size())) return {};
  return Frame{.kind = header.kind,
               .rank = header.rank,
               .world = header.world,
               .ranks = header.ranks,
               .code = header.code,
               .step = std::string(body.substr(0, header.step_bytes)),
               .bytes = std::string(body.substr(header.step_bytes))};
}

Frame to_failure(const Error& error, int self) {
  Frame frame{.kind = FrameKind::failure,
              .rank = error.rank(),
              .code = error.code(),
              .bytes = error.what()};
  if (error.rank() < 0) {
    frame.rank = self;
    if (error.code() != ErrorCode::mismatch) frame.code = ErrorCode::peer_failed;
    frame.bytes = fmt::format("rank {} failed: {}", self, error.what());
  }
  return frame;
}

Error to_error(const Frame& failure) { return {failure.code, failure.bytes, failure.rank}; }

}  // namespace jitccl::bootstrap
