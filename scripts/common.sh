# Sourced by the other scripts: goes to the repository's root, and provides their tools.

cd "$(dirname "${BASH_SOURCE[0]}")/.."
target=$(cargo metadata --no-deps --format-version 1 |
    python3 -c 'import json, sys; print(json.load(sys.stdin)["target_directory"])')

step() {
    printf '\n== %s (at %d s)\n' "$1" "$SECONDS"
}

# Installs Python packages into an environment in the target directory.
install() {
    [ -x "$target/tools/bin/pip" ] || python3 -m venv "$target/tools"
    "$target/tools/bin/pip" install --quiet --disable-pip-version-check "$@"
}

# Output of NVRTC 12.8 loads on the most drivers, and it knows every supported GPU.
ensure_nvrtc() {
    local find=(cargo run --quiet --package tensorweld-nvrtc --example find)
    "${find[@]}" 2>/dev/null && return
    [ -d "$target/nvrtc/nvidia" ] || install --target "$target/nvrtc" 'nvidia-cuda-nvrtc-cu12==12.8.*'
    export CUDA_PATH="$target/nvrtc"
    "${find[@]}"
}

# Installs the system's packages, but only as root or in CI.
install_system() {
    local apt=(env DEBIAN_FRONTEND=noninteractive apt-get --quiet=2)
    if [ "$(id -u)" != 0 ]; then
        [ -n "${CI:-}" ] || return 1
        apt=(sudo --non-interactive "${apt[@]}")
    fi
    "${apt[@]}" update && "${apt[@]}" install --no-install-recommends "$@" >/dev/null
}

# The `mpi` crate generates its bindings with libclang.
ensure_mpi() {
    command -v mpicc >/dev/null && command -v mpirun >/dev/null &&
        [[ $(PATH="$PATH:/sbin" ldconfig --print-cache) =~ libclang(-[0-9]+)?\.so ]] && return
    install_system libopenmpi-dev openmpi-bin libclang-dev
}

# Mesa's Vulkan driver for the CPU. This names its manifest.
ensure_lavapipe() {
    local manifests='/usr/share/vulkan/icd.d/lvp_icd*.json'
    compgen -G "$manifests" || { install_system mesa-vulkan-drivers libvulkan1 && compgen -G "$manifests"; }
}

ensure_chromium() {
    command -v chromium >/dev/null || install_system chromium
}
