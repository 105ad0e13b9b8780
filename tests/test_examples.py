import re

import pytest

from support import ROOT, cli, python

EXAMPLES = ROOT / "examples"


def test_the_reacher_example_is_short_and_learns(capsys):
    assert len((EXAMPLES / "reacher.py").read_text().splitlines()) <= 25
    returns = []
    for iterations in (0, 30):
        task = f"task={EXAMPLES / 'reacher.py'}:Reacher"
        run = cli(capsys, "train", task, "backend=cpu", f"iterations={iterations}")["run_dir"]
        returns.append(cli(capsys, "eval", run, "backend=cpu")["mean_return"])
    assert returns[1] > 0.6 * returns[0]  # both are negative: a summed distance


def test_the_torch_loop_example_improves():
    result = python(EXAMPLES / "torch_loop.py")
    assert result.returncode == 0, result.stderr
    returns = [float(number) for number in re.findall(r"return (\S+)", result.stdout)]
    assert returns[-1] > returns[0] + 10


@pytest.mark.parametrize("page", ["README.md", "docs/tasks.md", "docs/sim-to-real.md"])
def test_the_python_in_the_docs_runs(page, capsys):
    for sample in re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), flags=re.S):
        exec(sample, {})
    assert capsys.readouterr().out


def test_the_benchmark_runs():
    result = python(ROOT / "benchmarks/compare.py", "cartpole", "--rehearse", "--rounds=1")
    assert re.search(r"env .* [\d.]+ of bare", result.stdout), result.stderr
