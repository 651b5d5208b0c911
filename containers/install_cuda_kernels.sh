#!/usr/bin/env bash
# Compile the optional mamba-ssm and causal-conv1d into the active Python environment.
#   pip install '.[cuda]' && containers/install_cuda_kernels.sh
# It needs g++ but no GPU. MAX_JOBS limits the number of compiler processes.
set -euo pipefail
constraints=$(dirname "$(realpath "$0")")/constraints.txt

# The nvcc of the `cuda` extra has the CUDA version of the installed PyTorch.
CUDA_HOME=$(python -c 'import sysconfig; print(sysconfig.get_path("platlib"))')/nvidia/cu13
if [ ! -x "$CUDA_HOME/bin/nvcc" ]; then
  echo "$CUDA_HOME/bin/nvcc: not found. Activate the environment, and run pip install '.[cuda]' first." >&2
  exit 64
fi
build_directory=$(mktemp -d)
trap 'rm -rf "$build_directory"' EXIT

# NVIDIA's wheel has only the versioned library, which -lcudart does not find.
ln -s "$CUDA_HOME/lib/libcudart.so.13" "$build_directory/libcudart.so"
export CUDA_HOME LIBRARY_PATH=$build_directory${LIBRARY_PATH:+:$LIBRARY_PATH}
# Without these, each setup.py first requests a prebuilt wheel from GitHub.
export MAMBA_FORCE_BUILD=TRUE CAUSAL_CONV1D_FORCE_BUILD=TRUE

# Both setup.py files import the installed PyTorch, so build isolation is disabled.
python -m pip download --quiet --no-deps --no-build-isolation --dest "$build_directory" \
  --requirement <(grep -E '^(causal-conv1d|mamba-ssm)==' "$constraints")
for archive in "$build_directory"/*.tar.gz; do
  tar --extract --file "$archive" --directory "$build_directory"
done
# mamba-ssm requests C++17, but PyTorch's headers require C++20.
sed --in-place 's/-std=c++17/-std=c++20/' "$build_directory"/mamba_ssm-*/setup.py
python -m pip install --no-build-isolation "$build_directory"/*/
