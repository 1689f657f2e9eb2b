import re
from pathlib import Path

import pytest

from triton_qsa.tuning import table

ROOT = Path(__file__).parent.parent
EXAMPLES = [
    pytest.param(example, id=page.name)
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    for example in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
]


@pytest.mark.parametrize("example", EXAMPLES)
def test_example_runs_and_its_assertions_hold(example):
    assert "assert " in example
    exec(example, {})


def test_the_example_table_opens(tmp_path):
    (example,) = re.findall(r"```json\n(.*?)```", (ROOT / "docs/tuning.md").read_text(), re.DOTALL)
    (tmp_path / "example.json").write_text(example)
    assert table.read(tmp_path / "example.json").entries[0].winner.config.queries == 21
