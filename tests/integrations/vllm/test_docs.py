"""The docs' vLLM commands need a real model and an NPU, so they run only until their options are parsed."""

import shlex

import pytest
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.utils.argparse_utils import FlexibleArgumentParser

from tests.support import doc_commands


@pytest.mark.parametrize("command", doc_commands("TRITON_QSA_VLLM="))
def test_vllm_takes_the_options(command, monkeypatch):
    monkeypatch.setattr("vllm.platforms.current_platform.device_type", "cpu")
    model, *options = shlex.split(command.partition("vllm serve ")[2])
    parsed = AsyncEngineArgs.add_cli_args(FlexibleArgumentParser()).parse_args(["--model", model, *options])
    assert str(parsed.tensor_parallel_size) in options
