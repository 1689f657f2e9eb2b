"""The names of other projects' kernels that a server runs without our plugin. Tuning tables store their times."""

SGL_KERNEL_NPU = "sgl_kernel_npu attention"
SGL_FLASH_NEXT = "sgl_kernel_npu qwen3_8_flash_next"  # In place of that, on the revision that SGLang's tutorial pins.
SGLANG_PREFILL = "SGLang prefill"
SGLANG_INDEXER = "SGLang indexer"
OF_SGLANG = frozenset({SGL_KERNEL_NPU, SGL_FLASH_NEXT, SGLANG_PREFILL, SGLANG_INDEXER})

UNION_GBSA = "CANN union GBSA"
LIGHTNING_INDEXER = "CANN LightningIndexerV2"
OF_VLLM = frozenset({UNION_GBSA, LIGHTNING_INDEXER})
