#!/bin/bash
# A chat server on four cards. The folder holds only the model's config, which is all tilefwk reads.
export ASCEND_RT_VISIBLE_DEVICES=0,1,2,3
export HCCL_OP_EXPANSION_MODE=AIV

vllm serve ./Qwen3-32B \
    --served-model-name chat \
    --tensor-parallel-size 4 \
    --max-num-seqs 12
