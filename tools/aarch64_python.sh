#!/usr/bin/env bash
# Makes an emulated aarch64 Python with LiteRT in a folder, from Debian 12's and PyPI's packages.
# It installs nothing on the host, and leaves one executable for each processor:
#
#   tools/aarch64_python.sh /tmp/aarch64
#   qat.verify(model, path, batches, python="/tmp/aarch64/cortex-a53")  # or cortex-a76
set -euo pipefail
mkdir -p "${1:?usage: $0 FOLDER}"
cd "$1"
folder=$PWD

mkdir -p apt/lists/partial apt/archives/partial debs root qemu
touch apt/status
apt=(apt-get -qq -o Dir::State::Lists="$folder/apt/lists" -o Dir::State::status="$folder/apt/status"
    -o Dir::Cache="$folder/apt" -o APT::Architectures::=arm64 -o APT::Sandbox::User="$(id -un)")
"${apt[@]}" update
(cd debs && "${apt[@]}" download qemu-user-static \
    {python3.11-minimal,libpython3.11-minimal,libpython3.11-stdlib}:arm64 \
    {libc6,libgcc-s1,libstdc++6,zlib1g,libexpat1,libffi8}:arm64)
for package in debs/*_arm64.deb; do dpkg --extract "$package" root; done
dpkg --fsys-tarfile debs/qemu-user-static_*.deb |
    tar -x -C qemu --strip-components 3 ./usr/bin/qemu-aarch64-static
rm -rf apt debs
python3 -m pip install --quiet --upgrade --target site --no-deps --only-binary :all: \
    --python-version 3.11 --platform manylinux_2_27_aarch64 --platform manylinux_2_28_aarch64 \
    ai-edge-litert==2.4.1 numpy

# XNNPACK reads /proc and /sys to choose its kernels, and crashes on the host's. qemu looks under
# -L first, so each processor gets a root that describes one such core.
for each in cortex-a53:0xd03 cortex-a76:0xd0b; do
    name=${each%:*}
    root=$folder/cores/$name
    cpu=$root/sys/devices/system/cpu
    mkdir -p "$root/proc" "$cpu"/cpu0/{topology,cache/index{2,3}}
    ln -sfn "$folder/root/lib" "$folder/root/usr" "$root"
    printf '%s\t: %s\n' processor 0 'CPU implementer' 0x41 'CPU architecture' 8 'CPU variant' 0x0 \
        'CPU part' "${each#*:}" 'CPU revision' 0 > "$root/proc/cpuinfo"
    for file in possible present online cpu0/topology/{core_siblings_list,cluster_cpus_list}; do
        echo 0 > "$cpu/$file"
    done
    touch "$cpu"/cpu0/cache/index{2,3}/{level,size,shared_cpu_list}
    cat > "$name" <<END
#!/bin/sh
export PYTHONHOME="$folder/root/usr" PYTHONPATH="$folder/site" OPENBLAS_NUM_THREADS=1
unset OPENBLAS_CORETYPE OPENBLAS_L2_SIZE
ulimit -c 0
exec "\${QEMU_AARCH64:-$folder/qemu/qemu-aarch64-static}" -cpu $name -L "$root" \\
    "$folder/root/usr/bin/python3.11" "\$@"
END
    chmod +x "$name"
done
./cortex-a53 -c 'import ai_edge_litert.interpreter'
