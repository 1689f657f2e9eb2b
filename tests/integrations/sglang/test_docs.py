"""The docs' SGLang commands need a real model and a server, so they run only until their options are parsed."""

import argparse
import runpy
import shlex
import sys
from unittest.mock import Mock

import pytest

from tests.support import doc_commands


class Parsed(BaseException):
    pass


@pytest.mark.parametrize("command", [command for command in doc_commands("") if "python -m sglang." in command])
def test_sglang_takes_the_options(command, monkeypatch):
    module, *options = shlex.split(command.partition("python -m ")[2])
    parse = argparse.ArgumentParser.parse_args

    def parse_and_stop(*args, **kwargs):
        raise Parsed(parse(*args, **kwargs))

    monkeypatch.setattr(argparse.ArgumentParser, "parse_args", parse_and_stop)
    monkeypatch.setitem(sys.modules, "datasets", Mock(__spec__=sys.__spec__))  # Imported, but not used until later.
    monkeypatch.setattr(sys, "argv", [module, *options])
    with pytest.raises(Parsed) as parsed:
        runpy.run_module(module, run_name="__main__")
    assert options[1] in map(str, vars(parsed.value.args[0]).values())
