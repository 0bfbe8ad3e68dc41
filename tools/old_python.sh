#!/usr/bin/env bash
# Makes a Python in a folder that has one older runtime from PyPI:
#
#   tools/old_python.sh /tmp/old tflite-runtime==2.14.0
#   qat.verify(model, path, batches, python="/tmp/old/bin/python")
set -euo pipefail
folder=${1:?usage: $0 FOLDER PACKAGE==RELEASE}
release=${2:?usage: $0 FOLDER PACKAGE==RELEASE}

python3 -m venv --without-pip "$folder"
site=$("$folder/bin/python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
python3 -m pip install --quiet --upgrade --target "$site" --no-deps --no-compile \
    "$release" 'numpy<2' flatbuffers 'setuptools<80'
if [[ $release == tflite-micro* ]]; then
    # Releases of 2024 import all of TensorFlow for two helpers, which no kernel uses.
    mkdir -p "$site"/tensorflow/python/{platform,util}
    touch "$site/tensorflow/python/platform/gfile.py"
    echo 'def remove_undocumented(*_): pass' > "$site/tensorflow/python/util/all_util.py"
fi
