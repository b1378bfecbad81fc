#include "jit/shared_library.hpp"
#include "runtime/device/nvml_api.hpp"
#include "tests/drivers/abi.hpp"
#include "tests/drivers/fixture.hpp"
#include "tests/support/skip.hpp"
#include "tests/tools/program.hpp"

#ifdef HAS_NVML_HEADER
#include <nvml.h>

COUNTERPART(jitccl::nvml::PciInfo, nvmlPciInfo_t);
#endif

namespace jitccl::test {

TEST_SUITE_BEGIN("links");

TEST_CASE("the NVML declarations agree with its header") {
#ifndef HAS_NVML_HEADER
  skip("nvml.h was not found; tools/setup.sh --tests fetches it");
#else
#define OWN(member, symbol, ...) \
  CHECK_MESSAGE((abi::kSameCall<gpu::Call<__VA_ARGS__>, decltype(symbol)>), #symbol);
  using nvml::PciInfo;
  JITCCL_NVML_FUNCTIONS(OWN)
  abi::Compared compared;
  SAME_VALUE(nvml::kMaxLinks, NVML_NVLINK_MAX_LINKS);
  SAME_VALUE(nvml::kEnabled, NVML_FEATURE_ENABLED);
  SAME_VALUE(nvml::kRemoteIsSwitch, NVML_NVLINK_DEVICE_TYPE_SWITCH);
  SAME_SIZE(nvml::PciInfo);
  SAME_FIELD(nvml::PciInfo, domain, domain);
  SAME_FIELD(nvml::PciInfo, bus, bus);
  SAME_FIELD(nvml::PciInfo, device, device);
  compared.expect_all_of("nvml_api.hpp", {});
#endif
}

TEST_CASE("NVML tells a switch from a bridge, and a link that it cannot tell of is unknown") {
  using enum LinkKind;
  Settings settings;
  settings.nvml = FAKE_NVML;
  const auto links_of = [&](std::string_view own) {
    return nvml::links_of(settings, pci_address(own),
                          std::array{pci_address("0000:2B:00.0"), pci_address("0000:ff:1f.0")});
  };
  CHECK(links_of("0000:1A:00.0") == std::vector{nvswitch, nvswitch});
  CHECK(links_of("0000:2A:00.0") == std::vector{nvlink, host_bridge});
  CHECK(links_of("0000:3A:00.0")[1] == host_bridge);
  CHECK(links_of("0000:3A:00.0")[0] >= pcie_switch);
  CHECK(links_of("0000:4A:00.0") == std::vector{unknown, unknown});
  CHECK(links_of("0000:5A:00.0") == std::vector{unknown, unknown});
  int (*users)() = nullptr;
  jit::SharedLibrary({.chosen = FAKE_NVML}).bind(users, "fake_nvml_users");
  CHECK(users() == 0);
  settings.nvml = "/no/such/nvml.so";
  CHECK(links_of("0000:1A:00.0") == std::vector{unknown, unknown});
}

TEST_CASE("two GPUs are on a PCIe switch if they are below one bridge") {
  namespace fs = std::filesystem;
  const TempDir sys;
  const auto install = [&](const fs::path& path) {
    fs::create_directories(sys / "tree" / path);
    fs::create_directory_symlink(sys / "tree" / path, sys.path() / path.filename());
    return pci_address(path.filename().string());
  };
  const auto first = install("pci0000:16/0000:16:02.0/0000:17:00.0/0000:18:00.0/0000:19:00.0");
  const auto beside = install("pci0000:16/0000:16:02.0/0000:17:00.0/0000:18:01.0/0000:1a:00.0");
  const auto other_port = install("pci0000:16/0000:16:04.0/0000:2b:00.0");
  const auto other_socket = install("pci0000:97/0000:97:02.0/0000:98:00.0");
  CHECK(pcie_link(first, beside, sys.path()) == LinkKind::pcie_switch);
  for (const PciAddress& far : {other_port, other_socket, pci_address("0000:00:01.0")}) {
    CHECK(pcie_link(first, far, sys.path()) == LinkKind::host_bridge);
  }
}

TEST_CASE("doctor shows each GPU's links") {
  Sandbox host;
  host.environment["JITCCL_HIP_RUNTIME"] = FAKE_HIP;
  const Json report = host.json({"doctor"});
  CHECK(report["backends"][1]["devices"][2]["links"] == Json{{"xgmi", {0, 1, 3, 4, 5, 6, 7}}});
  CHECK(report["libraries"].contains("RCCL"));
}

TEST_SUITE_END();

}  // namespace jitccl::test
