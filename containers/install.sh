#!/usr/bin/env bash
# Install gambas-bids and its pinned dependencies, for the Dockerfile and the Apptainer definition.
#   install.sh PREFIX [TORCH_BACKEND]
# TORCH_BACKEND is uv's name for a build of PyTorch, such as cpu. The default is PyPI's, for CUDA.
set -euo pipefail
source=$(dirname "$(dirname "$(realpath "$0")")")
prefix=$1
backend=${2:-}

python3 -m venv "$prefix"
"$prefix/bin/pip" install --quiet --no-cache-dir uv==0.14.1
"$prefix/bin/uv" pip install --quiet --no-cache --compile-bytecode --python "$prefix/bin/python" \
  --constraints "$source/containers/constraints.txt" ${backend:+--torch-backend "$backend"} "$source"
"$prefix/bin/pip" uninstall --quiet --yes uv
