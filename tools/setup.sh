#!/usr/bin/env bash
# Usage: tools/setup.sh [--tests | --libraries]
# Installs whatever is missing to build and run jitccl; with --tests, also the linters, MPI,
# a Python with PyTorch, and the vendors' headers that the tests compare with.
# With --libraries, it installs only what compiling the tests needs, so that a build can start early.
# System packages come through apt, and everything else goes into .toolchain/.
# If the variable CI is set, whatever cannot be installed is an error.

# shellcheck source=tools/common.sh
source "$(dirname -- "${BASH_SOURCE[0]}")/common.sh"

for_tests=false
libraries_only=false
case $* in
  --tests) for_tests=true ;;
  --libraries) libraries_only=true ;;
  *) no_arguments "$@" ;;
esac

# Each row is a package and what it provides, so a copy from anywhere else counts as well.
required=(
  "g++ ${CXX:-c++}" "cmake cmake" "ninja-build ninja"
  "libfmt-dev <fmt/core.h>" "libxxhash-dev <xxhash.h>" "doctest-dev <doctest/doctest.h>"
  "nlohmann-json3-dev <nlohmann/json.hpp>"
  "libboost-context-dev <boost/context/fiber.hpp>"
)
mpi=("libopenmpi-dev mpicxx" "openmpi-bin mpirun")
optional=("clang-22 clang-22" "lld-22 ld.lld-22" "llvm-22 llvm-objdump-22")
if $for_tests; then
  optional+=("clang-format-22 clang-format-22" "clang-tidy-22 clang-tidy-22" "shellcheck shellcheck"
    "${mpi[@]}" "pkgconf pkg-config")
elif $libraries_only; then
  # MPI brings gfortran, for which apt may upgrade g++. That must not happen during a build.
  optional=("${mpi[@]}")
fi

# In CI, the tests that need the missing part would fail much later and less clearly.
go_on_without() {
  [[ -z ${CI-} ]] || fail "could not install $1, which CI must have"
  warn "could not install $1; going on without it"
}

provided() {
  if [[ $1 != '<'* ]]; then
    has_program "$1"
  else
    printf '#if !__has_include(%s)\n#error\n#endif\n' "$1" | "${CXX:-c++}" -E -x c++ - &>/dev/null
  fi
}

# An interrupted apt leaves a package's files in place before the package works.
half_installed() {
  [[ $(dpkg-query -W -f '${db:Status-Status}' "$1" 2>/dev/null) =~ half|unpacked|triggers ]]
}

# find_missing ROW... sets the array `missing`.
find_missing() {
  local row
  missing=()
  for row in "$@"; do
    if half_installed "${row%% *}" || ! provided "${row#* }"; then missing+=("${row%% *}"); fi
  done
}

as_root() {
  if ((EUID == 0)); then "$@"; else sudo "$@"; fi
}

apt_is_ready=false
apt_install() {
  has_program apt-get && { ((EUID == 0)) || has_program sudo; } || return
  say "installing with apt: $*"
  if ! $apt_is_ready; then
    # apt does nothing more until an interrupted run has been completed.
    [[ -z $(dpkg --audit 2>/dev/null) ]] || as_root dpkg --configure -a || return
    as_root apt-get -qq -o Acquire::Retries=1 -o Acquire::http::Timeout=15 update ||
      warn "could not refresh apt's package lists"
    apt_is_ready=true
  fi
  as_root env DEBIAN_FRONTEND=noninteractive \
    apt-get -qq -o DPkg::Lock::Timeout=120 install -y --no-install-recommends "$@"
}

install_packages() {
  local package
  find_missing "${required[@]}"
  if ((${#missing[@]})) && ! apt_install "${missing[@]}"; then
    fail "jitccl cannot be built without these, and apt could not install them. Install them," \
      "or your distribution's equivalents, and run this again: ${missing[*]}"
  fi
  find_missing "${optional[@]}"
  # One at a time, as apt installs none of a list that names a package it does not know.
  for package in "${missing[@]}"; do
    apt_install "$package" || go_on_without "$package"
  done
}

# install_part FOLDER WHAT FUNCTION: FUNCTION fills $stage/part, which becomes .toolchain/FOLDER by
# one rename. So an interrupted install leaves nothing that could be taken for a finished one.
install_part() {
  local target=$toolchain/$1
  stage=$toolchain/.stage
  say "installing $2 into .toolchain/$1"
  rm -rf "$stage"
  mkdir -p "$stage" "${target%/*}"
  if "$3"; then
    rm -rf "$target"
    mv "$stage/part" "$target"
  else
    rm -rf "$stage"
    go_on_without "$2"
  fi
  rm -rf "$stage"
}

# conda_create FOLDER PACKAGE...
conda_create() {
  local conda
  for conda in micromamba mamba conda; do
    has_program "$conda" || continue
    "$conda" create --quiet --yes --override-channels --channel conda-forge --prefix "$@" >/dev/null
    return
  done
  warn "${*:2}: from conda-forge, which needs micromamba, mamba or conda; none is installed"
  return 1
}

create_venv() {
  python3 -c 'import ensurepip' 2>/dev/null || apt_install python3-venv || return
  python3 -m venv "$1"
}

# pip_install VENV ARGUMENT...
pip_install() {
  "$1/bin/python" -m pip install --quiet --disable-pip-version-check --retries 1 "${@:2}"
}

fetch_hiprtc() { conda_create "$stage/part" hip-runtime-amd=6.3.3; }

# conda-forge's ROCm has no headers, and Debian's stable releases have only those of ROCm 5. So apt
# reads the unstable suite of the host's own mirror, with lists of its own, and installs nothing.
fetch_hip_headers() {
  local codename mirror
  # shellcheck source=/dev/null
  codename=$(source /etc/os-release && [[ ${ID-} == debian ]] && echo "${VERSION_CODENAME-}") || {
    warn "HIP's headers are fetched on Debian only; elsewhere, install ROCm or set ROCM_PATH"
    return 1
  }
  # shellcheck disable=SC2016 # These are apt's variables.
  mirror=$(apt-get indextargets --no-release-info --format '$(RELEASE) $(COMPONENT) $(REPO_URI)' |
    awk -v release="$codename" '$1 == release && $2 == "main" && !found++ { print $3 }')
  [[ -n $mirror ]] && mkdir -p "$stage/lists/partial" || return
  echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror unstable main" \
    >"$stage/sources.list"
  local apt=(apt-get -qq -o Acquire::Retries=1 -o Acquire::http::Timeout=15
    -o Acquire::Languages=none -o "APT::Sandbox::User=$(id -un)" -o "Dir::Cache=$stage"
    -o "Dir::Etc::SourceList=$stage/sources.list" -o Dir::Etc::SourceParts=-
    -o "Dir::State::Lists=$stage/lists" -o Dir::State::Status=/dev/null)
  # The host's hooks would act on its own lists and caches.
  printf '#clear APT::Update::%s;\n' Pre-Invoke Post-Invoke Post-Invoke-Success >"$stage/apt.conf"
  apt+=(-c "$stage/apt.conf")
  "${apt[@]}" update && (cd "$stage" && "${apt[@]}" download libamdhip64-dev) &&
    dpkg-deb -x "$stage"/libamdhip64-dev_*.deb "$stage/deb" && mkdir "$stage/part" &&
    mv "$stage/deb/usr/include" "$stage/part"
}

needs_hip_headers() {
  local root
  for root in "${ROCM_PATH:-/opt/rocm}" /opt/rocm "$toolchain/hip"; do
    [[ ! -e $root/include/hip/hip_runtime_api.h ]] || return
  done
  $for_tests
}

# The tests read the headers, and the driver's stub for its symbols.
fetch_cuda_headers() {
  local platform=linux-64
  [[ $(uname -m) != aarch64 ]] || platform=linux-aarch64
  # Their dependencies are libraries of a gigabyte.
  conda_create "$stage/env" --no-deps cuda-version=13.0 libcublas-dev nccl \
    cuda-{cudart-dev,driver-dev,crt-dev,cccl}_"$platform" || return
  local target=("$stage"/env/targets/*)
  mkdir -p "$stage/part/lib64/stubs" && cp -RL "${target[0]}/include" "$stage/part" &&
    cp -L "$stage/env/include/nccl.h" "$stage/part/include" &&
    cp -L "${target[0]}/lib/stubs/libcuda.so" "$stage/part/lib64/stubs"
}

# It looks where tests/drivers/CMakeLists.txt does.
needs_cuda_headers() {
  local root
  for root in "${CUDA_HOME-}" "${CUDA_PATH-}" /usr/local/cuda "$toolchain/cuda-headers"; do
    grep -qs 'CU_DEV_SM_RESOURCE_SPLIT_IGNORE_SM_COSCHEDULING *=' "$root/include/cuda.h" || continue
    [[ ! -e $root/lib64/stubs/libcuda.so || ! -e $root/include/cublasLt.h ||
      ! -e $root/include/nccl.h ]] || return
  done
  $for_tests
}

# conda's HIP runtime needs conda's libstdc++, and a process can hold only one. The project's
# programs look in .toolchain/cxx first, so conda's goes there while it is newer than the compiler's.
link_cxx_runtime() {
  local ours theirs
  ours=$(realpath -m "$("${CXX:-c++}" -print-file-name=libstdc++.so.6)")
  theirs=$(realpath -m "$toolchain/rocm/lib/libstdc++.so.6")
  if [[ -e $theirs ]] && ! printf '%s\n' "${theirs##*/}" "${ours##*/}" | sort -C -V; then
    mkdir -p "$toolchain/cxx"
    ln -sf ../rocm/lib/{libstdc++.so.6,libgcc_s.so.1} "$toolchain/cxx"
  else
    rm -rf "$toolchain/cxx"
  fi
}

fetch_disassemblers() {
  conda_create "$stage/env" cuda-nvdisasm cuda-cuobjdump && mkdir "$stage/part" &&
    cp "$stage"/env/bin/{nvdisasm,cuobjdump} "$stage/part"
}

fetch_nvrtc() {
  local package=cuda-nvrtc=13.0 wheel='nvidia-cuda-nvrtc==13.0.*'
  if [[ $(nvrtc_major) == 12 ]]; then package=cuda-nvrtc=12.9 wheel='nvidia-cuda-nvrtc-cu12==12.9.*'; fi
  conda_create "$stage/env" "$package" || {
    say "trying NVIDIA's wheel from PyPI"
    rm -rf "$stage/env"
    create_venv "$stage/env" && pip_install "$stage/env" "$wheel"
  } || return
  mkdir "$stage/part" || return
  # The folder that holds the files themselves; conda also links to them from lib/.
  local library
  library=$(find "$stage/env" -type f -name 'libnvrtc.so.*' -print -quit)
  [[ -n $library ]] && cp -a "${library%/*}"/libnvrtc{,-builtins}.so.* "$stage/part"
}

# PyPI's PyTorch brings gigabytes of CUDA, so without conda the tests that need it are skipped.
fetch_python() {
  local packages=(numpy pytest 'nanobind>=2.9,<4')
  if conda_create "$stage/part" python=3.12 pip pytorch-cpu 'libblas=*=*openblas'; then
    # Transformers shards a model with accelerate, and PyTorch's own tests import expecttest.
    packages+=('transformers>=5.27,<6' accelerate expecttest)
    # Inductor seeks PyTorch's headers under the prefix that conda wrote down, which is about to move.
    local record
    for record in "$stage"/part/lib/python3.12/_sysconfigdata*.py; do
      printf '%s\n' "" "import sys" "build_time_vars['prefix'] = sys.base_prefix" >>"$record" || return
    done
  else
    rm -rf "$stage/part"
    create_venv "$stage/part" || return
  fi
  pip_install "$stage/part" --no-compile --root-user-action=ignore "${packages[@]}"
}

# fetch_wheel REQUIREMENT FOLDER: that folder of a wheel.
fetch_wheel() {
  pip_install "$toolchain/python" --root-user-action=ignore --no-deps --no-compile \
    --target "$stage/wheel" "$1" && mv "$stage/wheel/$2" "$stage/part"
}
# Debian's DLPack is too old. Its makers ship the header in this wheel.
fetch_dlpack() { fetch_wheel apache-tvm-ffi==0.1.16 tvm_ffi/include/dlpack; }
fetch_nvml_header() { fetch_wheel 'nvidia-nvml-dev-cu12==12.9.*' nvidia/nvml_dev/include; }
# PyTorch's wheels for CUDA 12 bring these.
fetch_older_nvrtc() { fetch_wheel "nvidia-cuda-nvrtc-cu12==$release.*" nvidia/cuda_nvrtc/lib; }

fetch_python_linters() {
  create_venv "$stage/part" && pip_install "$stage/part" 'ruff==0.14.*' 'mypy==1.18.*'
}

has_disassemblers() {
  PATH=$toolchain/cuda/bin:$PATH has_program nvdisasm &&
    PATH=$toolchain/cuda/bin:$PATH has_program cuobjdump
}

# lacks_python FOLDER
lacks_python() { $for_tests && [[ ! -x $toolchain/$1/bin/python ]]; }

lacks_pytorch() {
  ! "$toolchain/python/bin/python" -m pip show --quiet torch 2>/dev/null ||
    ! "$toolchain/python/bin/python" -m pip show --quiet transformers 2>/dev/null
}

mkdir -p "$toolchain"
# Two runs at once would share the staging folder.
exec 9>"$toolchain/.lock"
flock 9 || warn "could not lock $toolchain"

install_packages
if $libraries_only; then exit; fi
has_nvrtc || install_part cuda/lib "NVRTC (compiles for NVIDIA GPUs)" fetch_nvrtc
has_hiprtc || install_part rocm "hipRTC (compiles for gfx942, as clang 22 also does)" fetch_hiprtc
link_cxx_runtime
if needs_hip_headers; then install_part hip "ROCm's HIP headers" fetch_hip_headers; fi
if needs_cuda_headers; then
  install_part cuda-headers "the headers of CUDA, cuBLAS and NCCL" fetch_cuda_headers
fi
has_disassemblers || install_part cuda/bin "nvdisasm and cuobjdump (show SASS)" fetch_disassemblers
if lacks_python python; then install_part python "Python with pytest and PyTorch" fetch_python; fi
if $for_tests && lacks_pytorch; then go_on_without "PyTorch and Transformers"; fi
if $for_tests && [[ ! -e $toolchain/dlpack/dlpack.h ]]; then
  install_part dlpack "DLPack's header" fetch_dlpack
fi
if $for_tests && [[ ! -e $toolchain/nvml/nvml.h ]]; then
  install_part nvml "NVML's header" fetch_nvml_header
fi
for release in 12.4 12.6 12.8; do
  if $for_tests && [[ ! -e $toolchain/nvrtc/$release ]]; then
    install_part "nvrtc/$release" "NVRTC $release" fetch_older_nvrtc
  fi
done
if lacks_python lint; then install_part lint "ruff and mypy" fetch_python_linters; fi
say "set-up is done"
