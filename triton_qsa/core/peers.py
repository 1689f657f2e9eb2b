"""The names of other projects' kernels that SGLang runs without our plugin. Tuning tables store their times."""

SGL_KERNEL_NPU = "sgl_kernel_npu attention"
SGLANG_PREFILL = "SGLang prefill"
SGLANG_INDEXER = "SGLang indexer"
