import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = [
    pytest.param(path, marks=[pytest.mark.hub] * ("huggingface_hub" in path.read_text()))
    for path in sorted((Path(__file__).parent.parent / "examples").glob("*.py"))
]


@pytest.mark.parametrize("script", EXAMPLES, ids=lambda path: path.stem)
def test_an_example_passes_its_own_check(script):
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
