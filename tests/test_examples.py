import json
import re
import shlex
import shutil
from pathlib import Path

import pytest

from support import ROOT, cli, menagerie, python, training_config
from unilab.cli.arguments import sweep

EXAMPLES = ROOT / "examples"
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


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


@pytest.mark.slow
def test_the_optuna_example_prunes_a_trial():
    assert len((EXAMPLES / "optuna_search.py").read_text().splitlines()) <= 25
    result = python(EXAMPLES / "optuna_search.py", "6")
    assert "gamma" in result.stdout and "pruned" in result.stderr, result.stderr


@pytest.mark.slow
def test_stable_baselines_learns_the_cartpole():
    result = python(EXAMPLES / "stable_baselines.py")
    before, after = map(float, re.findall(r"return \w+: (\S+)", result.stdout))
    assert after > before + 100


@pytest.mark.slow
def test_an_exported_go1_walks_in_plain_mujoco_as_it_does_here(capsys):
    menagerie("unitree_go1")
    cli(capsys, "train", "task=go1", "backend=cpu", "iterations=100", "run_dir=run")
    ours = cli(capsys, "eval", "run")["metrics"]["tracking_error"]
    for name in ("unilab", "torch"):
        Path(f"{name}.py").write_text("raise ImportError")
    script = shutil.copy(EXAMPLES / "go1_onnx.py", ".")  # so that those come first on its path
    result = python(script, cli(capsys, "export", "run")["path"])
    assert float(result.stdout.split()[2]) == pytest.approx(ours, abs=0.05) and ours < 0.2


def samples(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), flags=re.S)


@pytest.mark.parametrize("page", [page for page in PAGES if samples(page, "python")], ids=lambda page: page.name)
def test_the_python_in_the_docs_runs(page, capsys):
    shutil.copytree(ROOT / "tests/fixtures/run_v1", "runs/cartpole-20260101-120000")
    for sample in samples(page, "python"):
        exec(sample, {"__name__": __name__})
    assert capsys.readouterr().out


def test_the_docs_training_commands_and_preset_are_accepted(monkeypatch, tmp_path):
    text = "".join(sample for page in PAGES for sample in samples(page, "sh"))
    commands = [shlex.split(line, comments=True) for line in re.findall(r"unilab train([^$\n]*)$", text, flags=re.M)]
    (tmp_path / "task").mkdir()
    (tmp_path / "task/dog.yaml").write_text(*samples(ROOT / "docs/configuration.md", "yaml"))
    assert training_config(["task=dog", "backend=cpu"], tmp_path).env.num_envs == 512
    monkeypatch.chdir(ROOT)
    assert len(commands) > 10
    for words in commands:
        words = [word for word in words if not word.startswith(("-", "hydra")) and word != "backend=mjwarp"]
        words = [re.sub(r"(resume|init_from|teacher)=.*", r"\1=tests/fixtures/run_v1", word) for word in words]
        assert all(training_config(job, None).iterations != 0 for job in sweep(words))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_docs_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists()
        if anchor:
            titles = re.findall(r"^#+ (.*)", path.read_text(), flags=re.M)
            assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]


@pytest.mark.slow
def test_the_zoo_benchmark_trains_and_scores_a_robot():
    result = python(ROOT / "benchmarks/zoo.py", "unilab:quadruped", "--json", "zoo.json")
    assert result.returncode == 0, result.stderr
    (row,) = json.loads(Path("zoo.json").read_text())
    assert row["share"] < 0.2 and row["falls"] <= 0.01 and row["env_steps_millions"] <= 2.5
    assert row["feet_down"] > 0.99 and row["still"] == row["recover"] == 1


def test_the_benchmark_runs():
    result = python(ROOT / "benchmarks/compare.py", "cartpole", "--rehearse", "--rounds=1")
    assert re.search(r"env .* [\d.]+ of bare", result.stdout), result.stderr
