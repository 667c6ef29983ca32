#!/bin/sh
# Times one tiling with CANN's profiler.
#
# NOT YET RUN ON AN NPU. It follows the manual of `msprof op`; try it on one request by hand first.
#
#   tilefwk tune workload.yaml --toolchain cann-8.3 \
#       --measure 'examples/measure/msprof.sh my_kernel ./build/launch_my_kernel'
#
# Arguments: the prefix of the kernel's name, then your launcher and its own arguments. tilefwk
# appends the request's path, so that becomes the launcher's last argument. The launcher reads
# `tiling` or `launch.tiling_data` from that JSON file, and launches the kernel at least 20 times.
set -eu

kernel_prefix=$1
shift

# tilefwk holds this device's lock for the length of the run. Its number counts among the devices
# that are visible already, and the launcher sees it as device 0.
device=$TILEFWK_DEVICE
if [ -n "${ASCEND_RT_VISIBLE_DEVICES:-}" ]; then
    device=$(echo "$ASCEND_RT_VISIBLE_DEVICES" | awk -F '[, ]+' -v n="$device" '{ print $(n + 1) }')
fi
export ASCEND_RT_VISIBLE_DEVICES="${device:?no such device is visible}"

# The profiler's usual replay of a kernel empties L2, and that of the whole application keeps it.
for request; do :; done
if grep -q '"l2": "warm"' "$request"; then
    set -- --replay-mode=application "$@"
fi

# tilefwk reads every OpBasicInfo*.csv below the output folder, so nothing needs printing. It takes
# the median of Task Duration(us), and warns if Current Freq is below Rated Freq.
exec msprof op \
    --kernel-name="$kernel_prefix" \
    --warm-up=10 \
    --launch-count=20 \
    --output="$TILEFWK_OUTPUT" \
    "$@"
