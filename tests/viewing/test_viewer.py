import asyncio
import contextlib
import functools
import io
import re
import shutil
import signal
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import torch

import unilab
from motion_support import save_library
from support import Counter, cli, constant, finish, require_robot_of, start, tiny_run
from unilab.config.presets import Presets
from unilab.learning.play import Player

BROWSER = shutil.which("chromium") or shutil.which("chromium-browser")
LOAD = functools.partial(unilab.load, backend="cpu", num_envs=2)
needs_a_browser = pytest.mark.skipif(not BROWSER, reason="needs Chromium")


@contextlib.contextmanager
def viewing(run, *settings, size=(900, 500)):
    playwright = pytest.importorskip("playwright.sync_api")
    server = start("-m", "unilab", "play", run, "backend=cpu", "port=0", "browser=false", *settings)
    try:
        url = next(found[1] for line in server.stdout if (found := re.search(r"viewer is at (\S+)\.", line)))
        sockets = psutil.Process(server.pid).net_connections()
        assert {x.laddr.ip for x in sockets if x.status == psutil.CONN_LISTEN} == {"127.0.0.1"}
        with playwright.sync_playwright() as driver:
            browser = driver.chromium.launch(executable_path=BROWSER, args=["--enable-unsafe-swiftshader"])
            page = browser.new_page(viewport={"width": size[0], "height": size[1]})
            page.route(lambda address: not address.startswith(url), lambda route: route.abort())
            page.set_default_timeout(90_000)
            # Without a GPU, the page would lower its resolution under load, and lay a warning over the scene.
            page.goto(f"{url}/?fixedDpr=1")
            page.add_style_tag(content=".mantine-Notification-root { display: none !important }")
            page.get_by_text(re.compile(r"env 0, step [1-9]")).wait_for()
            yield page
    finally:
        server.send_signal(signal.SIGINT)
        result = finish(server, timeout=30)
    assert result.returncode == 0, result.stderr


def press(page, label):
    page.get_by_role("button", name=label, exact=True).click()
    page.mouse.move(0, 0)  # left on the panel, the pointer may open a tooltip that covers the next button


def scene_of(page):
    """Red, green and blue, left of the panel."""
    image = pytest.importorskip("PIL.Image").open(io.BytesIO(page.screenshot(path="viewer.png")))
    return np.moveaxis(np.asarray(image)[:, :480, :3].astype(int), 2, 0)


@pytest.mark.slow
@needs_a_browser
def test_the_viewer_draws_pauses_resets_switches_env_and_follows_training_in_a_browser(capsys):
    cli(capsys, "train", "backend=cpu", "env.num_envs=8", "iterations=0", "run_dir=run")
    with viewing("run") as page:
        press(page, "Pause")
        page.get_by_role("button", name="Play").wait_for()
        press(page, "Reset")
        page.get_by_text("env 0, step 0").wait_for()
        page.get_by_label("Env", exact=True).fill("2")
        page.get_by_text("env 2, step 0, policy from iteration 0").wait_for()
        red, _, blue = scene_of(page)
        assert (red > blue + 60).sum() > 30  # the orange pole
        cli(capsys, "train", "resume=run", "iterations=2")
        page.get_by_text("policy from iteration 2").wait_for()


@pytest.mark.slow
@needs_a_browser
def test_a_robot_is_steered_in_a_browser_with_markers_and_plots():
    def arrow_pixels():
        red, green, blue = scene_of(page)
        return ((green > red + 50) & (green > blue + 50)).sum()

    # In one long episode, the robot's heading does not depend on how soon the page is paused.
    with viewing(str(tiny_run("velocity", iterations=0).dir), "env.max_episode_seconds=3600") as page:
        for name in ("track_velocity", "tracking_error"):
            page.locator(".unilab-plots").get_by_text(name).wait_for(state="attached")
        press(page, "Pause")
        press(page, "Stop")
        assert any(arrow_pixels() == 0 for _ in range(30)) and page.get_by_label("Steer").is_checked()
        page.get_by_role("slider").nth(1).press("End")  # full speed ahead; the first is the push's
        assert any(arrow_pixels() > 30 for _ in range(30))


@pytest.mark.release
@needs_a_browser
def test_a_motion_is_shown_as_a_ghost_in_a_browser():
    def ghost_pixels():
        red, green, blue = scene_of(page)
        return ((green > red + 20) & (green > blue + 5)).sum()

    with viewing(str(tiny_run("tracking", iterations=0).dir)) as page:
        press(page, "Pause")
        assert any(ghost_pixels() > 300 for _ in range(30))
        page.get_by_role("checkbox", name="Markers").uncheck()
        assert any(ghost_pixels() < 30 for _ in range(30))


@pytest.mark.slow
@needs_a_browser
def test_a_clip_and_a_time_are_chosen_in_a_browser():
    with viewing(str(tiny_run("tracking", save_library(), iterations=0).dir)) as page:
        press(page, "Pause")
        page.get_by_label("Clip", exact=True).first.click()
        page.get_by_role("option", name="other").click()
        page.get_by_text("env 0, step 0").wait_for()
        slider = page.locator('[role=slider][aria-valuemax="1.5"]')
        slider.press("End")
        page.locator('[role=slider][aria-valuenow="1.5"]').wait_for()
        press(page, "Reset")
        page.locator('[role=slider][aria-valuemax="1.5"][aria-valuenow="0"]').wait_for()


@pytest.mark.parametrize(
    ("order", "place"), [("clip time", "at 1.0"), ("clip time reset", "at 0.0"), ("time clip", "at 0.0")]
)
def test_controls_that_are_used_between_two_frames_take_effect_in_their_order(order, place):
    env = unilab.make("tracking", num_envs=2, backend="cpu", task_options=save_library())
    module, resets = pytest.importorskip("unilab.viewing.viewer"), []
    with contextlib.closing(module.Viewer(env, list, lambda: resets.append(env.reset()), "127.0.0.1", 0)) as viewer:
        reset = next(x for x in viewer.server.gui._gui_input_handle_from_uuid.values() if x.label == "Reset")
        controls = {"clip": (viewer.clips.clip, "other"), "time": (viewer.clips.time, 1.0), "reset": (reset, True)}
        for control, value in map(controls.get, order.split()):
            event = SimpleNamespace(client=True, target=SimpleNamespace(value=value))
            asyncio.run(control._impl.update_cb[0](event))
        viewer.update()
        assert viewer.clips.place().startswith(f"other {place}") and len(resets) == len(order.split())


@pytest.mark.parametrize("backend", ["cpu", "mjwarp"])
def test_the_plots_have_the_shown_envs_own_terms_and_a_push_moves_only_that_env(backend):
    module = pytest.importorskip("unilab.viewing.viewer")
    env, results = (
        unilab.make(
            "cartpole", num_envs=3, backend=backend, device="cpu", graphs="on" if backend == "mjwarp" else "auto"
        ),
        [],
    )
    viewer = module.Viewer(env, lambda: results.append(env.step(constant(env))), lambda: None, "127.0.0.1", 0)
    viewer.choice.value = 2
    with contextlib.closing(viewer):
        while len(results) < 3:
            viewer.update()
    rewards = np.sum(viewer.plots["reward/"].steps, axis=1)[:, 2]
    np.testing.assert_allclose(rewards, [step.reward[2] for step in results], rtol=1e-6)
    before = env.sim.qvel.clone()
    module.push(env, 2, 0.5)
    torch.testing.assert_close((env.sim.qvel - before).abs(), torch.tensor([[0, 0], [0, 0], [0.5, 0]]))


def test_a_free_robot_is_pushed_along_the_ground_at_the_chosen_speed():
    env = unilab.make("velocity", num_envs=2, backend="cpu")
    pytest.importorskip("unilab.viewing.panels").push(env, 0, 1.5)
    assert env.sim.qvel[0, :2].norm() == pytest.approx(1.5) and env.sim.qvel.count_nonzero() == 2


def test_a_damaged_checkpoint_leaves_the_policy_in_place(caplog):
    run = tiny_run(iterations=1)
    player = Player(run.dir, LOAD)
    (run.dir / "checkpoint_000009.pt").write_bytes(b"half a file")
    player.load_latest()
    player.step()
    assert player.iteration == 1 and "keeps the policy from iteration 1" in caplog.text


def test_a_followed_run_that_is_trained_again_or_resumed_with_other_weights_is_shown_as_it_now_is(monkeypatch):
    def reward():
        player.load_latest()
        return player.env.step(constant(player.env)).reward[0]

    monkeypatch.setattr("unilab.learning.play._SECONDS_BETWEEN_LOOKS", 0)
    tiny_run("support:Counter", iterations=3, run_dir="run")
    player = Player(Path("run"), LOAD)
    shutil.rmtree("run")
    assert reward() == 1 and player.iteration == 3
    tiny_run("support:Counter", iterations=1, run_dir="run")
    assert reward() == 1 and player.iteration == 1
    unilab.train(resume="run", task_options={"reward_weights": {"one": 7}}, iterations=2)
    assert reward() == 7 and player.iteration == 2


def test_clearing_steer_draws_a_new_command_at_once():
    env = unilab.make("velocity", num_envs=4, backend="cpu")
    env.task.steer([0.3, 0, 0])
    env.task.steer(None)
    assert len(set(env.task.command[:, 0].tolist())) == 4


def test_a_paused_viewer_plots_the_env_that_is_chosen_and_names_stay_text():
    class Marked(Counter):
        def rewards(self, sim):
            return {"<i>own</i>": -1000.0 * torch.arange(sim.num_envs)}

    env, module = unilab.make(Marked, num_envs=3, backend="cpu"), pytest.importorskip("unilab.viewing.viewer")
    with contextlib.closing(module.Viewer(env, lambda: env.step(constant(env)), env.reset, "127.0.0.1", 0)) as viewer:
        viewer.update()
        viewer._toggle_pause()
        viewer.choice.value = 2
        viewer.update()
        assert "&lt;i&gt;own&lt;/i&gt;<br><b>-2,000</b>" in viewer.plots["reward/"]._table.content


def test_nothing_is_stepped_while_no_page_is_open():
    player, end = Player(tiny_run(iterations=0).dir, LOAD), []
    before = int(player.env.sim.total_steps)
    player.serve("127.0.0.1", 0, lambda _: end.append(time.monotonic() + 0.3), lambda: time.monotonic() > end[0])
    assert player.env.sim.total_steps == before


@pytest.mark.slow
@needs_a_browser
def test_on_a_phone_the_robot_shows_and_a_typed_negative_command_keeps_its_sign():
    with viewing(str(tiny_run("velocity", iterations=0, run_dir="a <b>").dir), size=(390, 800)) as page:
        page.get_by_text("a <b>: velocity").wait_for()
        assert page.evaluate("document.elementFromPoint(195, 480).tagName") == "CANVAS"
        press(page, "Pause")
        page.get_by_role("slider").nth(1).press("End")
        box = page.locator(".mantine-Slider-root + * input").nth(1)
        box.press("Control+a")
        box.press_sequentially("-0.5", delay=100)
        page.locator('[role=slider][aria-valuenow="-0.5"][aria-valuemax="1"]').first.wait_for()


@pytest.mark.parametrize("task", Presets().names("task"))
def test_the_viewer_opens_every_shipped_task_and_plots_its_reward(task):
    require_robot_of(task)
    module, results = pytest.importorskip("unilab.viewing.viewer"), []
    with unilab.make(task, num_envs=2, backend="cpu") as env:
        viewer = module.Viewer(env, lambda: results.append(env.step(constant(env))), env.reset, "127.0.0.1", 0)
        with contextlib.closing(viewer):
            while len(results) < 2:
                viewer.update()
            module.push(env, 0, 0.5)
            viewer.update()
    plot = viewer.plots["reward/"]
    terms = [
        x for name, x in zip(plot.names, plot.steps[-1][:, 0], strict=True) if "/" not in name
    ]  # and not each agent's
    assert sum(terms) == pytest.approx(results[-1].reward[0].mean().item(), rel=1e-4, abs=1e-5)
