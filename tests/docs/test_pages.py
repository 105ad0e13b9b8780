"""What the pages say of the code is true."""

import inspect
import re
from importlib import import_module

import pytest
import torch
import yaml
from test_public_surface import MODULES, RETURNED

import unilab
from support import PAGES, ROOT, presets, require_robot_of

TABLES = (ROOT / "docs/observations-and-actions.md").read_text()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists()
        if anchor:
            titles = re.findall(r"^#+ (.*)", path.read_text(), flags=re.M)
            assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]


def test_each_how_to_page_opens_with_something_to_run():
    (pages,) = (x["How to"] for x in yaml.safe_load((ROOT / "mkdocs.yml").read_text())["nav"] if "How to" in x)
    late = [x for x in pages if not re.match(r"(.*\n){,6}```(sh|python)", (ROOT / "docs" / x).read_text())]
    assert pages and not late


def test_the_readme_links_to_every_page_and_its_animation_is_small():
    readme = (ROOT / "README.md").read_text()
    assert not [page.name for page in ROOT.glob("docs/*.md") if f"(docs/{page.name})" not in readme]
    assert (ROOT / re.search(r"\((\S+\.gif)\)", readme)[1]).stat().st_size < 3e6


def test_the_api_reference_has_every_public_name():
    listed = set(re.findall(r"`(\w+)`", (ROOT / "docs/api.md").read_text()))
    public = {
        x for module in map(import_module, MODULES) for x in module.__all__ if not inspect.ismodule(getattr(module, x))
    }
    assert not (public | {cls.__name__ for cls in RETURNED}) - listed


def tables_of(task):
    """Those in the task's section, each as a list of rows."""
    (section,) = (x for x in TABLES.split("\n## ") if re.search(rf"^Tasks: .*`{task}`", x, flags=re.M))
    for table in re.findall(r"(?:^\|.*\n)+", section, flags=re.M):
        header, _, *rows = ([cell.strip(" `") for cell in line.split("|")[1:-1]] for line in table.splitlines())
        yield [dict(zip(header, row, strict=True)) for row in rows]


@pytest.mark.parametrize(
    "task", [pytest.param(x, marks=[pytest.mark.slow] if re.match("g1|cassie|go1$", x) else []) for x in presets()]
)
def test_the_tables_of_observations_and_actions_are_the_tasks_own(task):
    require_robot_of(task)
    env = unilab.make(task, num_envs=1, backend="cpu")
    layout, (terms, *actions) = env.layout, tables_of(task)
    symbols = {"n": env.num_actions, "f": len(getattr(env.task, "feet", ()))}

    documented, needs = {}, {"height_scan": "height_scan", "foot_heights_ahead": "swing_lookahead"}
    for row in terms:
        groups = (
            row["groups"].replace("both", "policy, critic").split(", ")
            if "groups" in row
            else list(layout.agents) or ["policy"]
        )
        if (size := row.get("size") or row.get(task)) and (
            row["term"] not in needs or getattr(env.task, needs[row["term"]])
        ):
            size = "11 * 5" if (row["term"], task) == ("height_scan", "go2_stairs") else size
            sizes = torch.tensor(eval(size, symbols)).expand(len(groups)).tolist()
            for group, width in zip(groups, sizes, strict=True):
                documented.setdefault(group, []).append((row["term"], width))
    actual = {g: [(name, x.stop - x.start) for name, x in own.items()] for g, own in layout.observations.items()}
    assert documented == {g: x for g, x in actual.items() if not (layout.agents and g == "critic")}

    if "noise" in terms[0]:
        noise = {row["term"]: float(row["noise"][1:]) for row in terms if row["noise"]}
        assert noise == import_module(type(env.task).__module__).NOISE
    for row in (x for table in actions for x in table if "range" in x and x.get("task", task) == task):
        assert float(row["range"][1:]) == pytest.approx(env.action_limit)
        if "task" in row:
            assert (int(row["actions"]), float(row["control period, s"])) == (env.num_actions, pytest.approx(env.dt))
