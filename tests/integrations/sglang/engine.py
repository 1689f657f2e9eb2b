"""Runs a whole `sglang.Engine` on a CPU, and saves its log-probabilities. Each of its processes imports this file."""

import json
import sys
from pathlib import Path

import torch

import tests.standins.sglang_server  # noqa: F401

# isort: split
import sglang
from sglang.srt.layers.attention.qsa.qsa_indexer import QSAIndexer
from sglang.srt.layers.rotary_embedding import base

from triton_qsa.backends import BACKENDS
from triton_qsa.core.attention.reference import relative_l2


def checked(op, agree):
    """Each call of our Triton kernels is also held to the torch backend. That shows a fault better than logits do."""
    triton, plain = BACKENDS["triton"].ops[op], BACKENDS["torch"]

    def run(call, config):
        result = triton(call, config)
        print(f"Triton's {op} is", "right" if agree(result, plain.ops[op](call, plain.config)) else "wrong", flush=True)
        return result

    BACKENDS["triton"].ops[op] = run


checked("attention", lambda ours, plain: relative_l2(ours[0], plain[0].double()) < 0.004)
checked("indexer", lambda ours, plain: (ours == plain).all(1).float().mean() > 0.99)  # Sums may round otherwise.

# SGLang has no CPU path of its own for these two.
QSAIndexer.forward_native = QSAIndexer._forward_impl
base._is_cpu = True

if __name__ == "__main__":
    engine = sglang.Engine(
        model_path=sys.argv[1],
        device="cpu",
        attention_backend="torch_native",
        sampling_backend="pytorch",
        grammar_backend="none",
        skip_tokenizer_init=True,
        disable_multimodal=True,
        disable_cuda_graph=True,
        disable_overlap_schedule=True,
        disable_radix_cache=True,
        json_model_override_args='{"language_model_only": true}',
        chunked_prefill_size=1024,
        max_total_tokens=8192,
        max_running_requests=4,
        context_length=4096,
        watchdog_timeout=3600,  # Triton's interpreter may take longer for one chunk than the usual 300 seconds.
        log_level="info",
    )
    seeded = torch.Generator().manual_seed(0)
    prompts = [torch.randint(256, (length,), generator=seeded).tolist() for length in (2501, 150)]
    prompts[0] = prompts[0][: int(sys.argv[3])]
    sampling = {"temperature": 0, "max_new_tokens": 6, "ignore_eos": True}
    answers = engine.generate(input_ids=prompts, sampling_params=sampling, return_logprob=True, logprob_start_len=0)
    Path(sys.argv[2]).write_text(json.dumps([answer["meta_info"] for answer in answers]))
    engine.shutdown()
