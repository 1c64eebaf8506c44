#!/usr/bin/env bash
# Everything that needs a GPU, the most important first. Each stage writes $OUT/STAGE.txt as it
# goes, so a run that is cut short keeps what it has. With a MODEL, the last stage draws that
# model's output plain and with processors.
# Usage, from the repository's root: [OUT=outputs/gpu] [STAGES="..."] bash benchmarks/gpu.sh [PYTHON [MODEL]]
set -uo pipefail
python="${1:-python}" model="${2:-}" out="${OUT:-outputs/gpu}"
export PYTHONUNBUFFERED=1

stage() {
    case "$1" in
    targets | profile | steps | tiles) "$python" -m benchmarks.kernels "$1" ;;
    processors) "$python" -m pytest -v --tb=short tests/core/test_words_on_triton.py tests/processors/test_on_gpu.py ;;
    kernels) "$python" -m pytest -v --tb=short -k cuda ;;
    model)
        "$python" -m diffattn.cli compare "a (red:1.5) circle and a blue square" --model "$model" --seed 0 \
            --use "regions:red circle=[0,0,0.5,1],blue square=[0.5,0,1,1]" --use maps:circle \
            --sweep piecewise:density=1,0.25,0.125
        ;;
    *) echo "There is no stage $1. Choose from targets, profile, steps, processors, kernels, tiles, model." && false ;;
    esac
}

"$python" -c 'import sys, torch; torch.cuda.is_available() or sys.exit("This needs an NVIDIA GPU.")' || exit
mkdir -p "$out"
status=0
for name in ${STAGES:-targets profile steps processors kernels tiles ${model:+model}}; do
    stage "$name" 2>&1 | tee "$out/$name.txt"
    code=$?
    echo "$name: exit status $code, after $SECONDS s" | tee -a "$out/summary.txt"
    [ "$code" = 0 ] || status=1
done
exit "$status"
