"""The manual's code runs."""

import re

import pytest
from support.problems import ROOT


@pytest.mark.parametrize("page", ["README.md", "docs/reference.md"])
def test_the_code_on_a_page_runs(page):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)
    assert blocks
    for block in blocks:
        exec(block, {})
