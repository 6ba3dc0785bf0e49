#!/usr/bin/env bash
# Builds for the cards present, then runs the GPU tests, compute-sanitizer and the benchmarks, without a network.
# Every stage runs even if one before it failed, and the time limits add up to under ten minutes.
set -uo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}
out=${OUT:-build/gpu-check}
mkdir -p "$out"
export PYTHONPATH=$PWD PYTHONUNBUFFERED=1 HF_HUB_OFFLINE=1 SAFEOPS_REQUIRE_CUDA=1

SAFEOPS_BUILD_ARCHITECTURES=$("$python" -c '
import sys, torch
cards = {torch.cuda.get_device_capability(index) for index in range(torch.cuda.device_count())}
print(",".join(f"{major}{minor}" for major, minor in sorted(cards))) if cards else sys.exit("gpu-check: torch sees no GPU")
') || exit 2
export SAFEOPS_BUILD_ARCHITECTURES

failed=()
stage() {
  local name=$1 seconds=$2
  shift 2
  echo "== $name"
  timeout --kill-after=5 "$seconds" "$@" 2>&1 | tee "$out/$name.log" | tail -n 25 || failed+=("$name")
}

stage build 90 "$python" setup.py -q build_ext --inplace
[ ${#failed[@]} = 0 ] || exit 1
stage doctor 30 "$python" -m safeops doctor

pytest=("$python" -m pytest -q --tb=short -p no:cacheprovider -k cuda)
workers=()
"$python" -c 'import xdist' 2>/dev/null && workers=(-n "${WORKERS:-8}" --dist loadgroup)
OMP_NUM_THREADS=2 stage tests 200 "${pytest[@]}" "${workers[@]}" tests/{ops,faults,gates,patch,mistakes,compiling}

# Without torch's caching allocator each tensor is an allocation of its own, so the sanitizer sees its ends.
sanitize() {
  PYTORCH_NO_CUDA_MEMORY_CACHING=1 stage "$1" 140 compute-sanitizer --tool "$1" --error-exitcode 1 \
    --kernel-name kns=safeops "${pytest[@]}" -m 'not heavy and not compiles' tests/ops
  [[ " ${failed[*]} " != *" $1 "* ]]
}
declare -A sanitizers
for tool in memcheck racecheck synccheck; do
  sanitize "$tool" > "$out/$tool.tail" &
  sanitizers[$tool]=$!
done
for tool in "${!sanitizers[@]}"; do
  wait "${sanitizers[$tool]}" || failed+=("$tool")
  cat "$out/$tool.tail" && rm "$out/$tool.tail"
done

stage benchmarks 110 "$python" -m benchmarks --quick --device cuda --out "$out"

echo "Logs and results are in $out."
[ ${#failed[@]} = 0 ] || { echo "gpu-check FAILED: ${failed[*]}"; exit 1; }
echo "gpu-check passed."
