import io
import re
import shutil
import signal

import numpy as np
import psutil
import pytest

from support import cli, finish, start

BROWSER = shutil.which("chromium") or shutil.which("chromium-browser")


@pytest.mark.skipif(not BROWSER, reason="needs Chromium")
def test_the_viewer_draws_pauses_resets_and_switches_env_in_a_browser(capsys):
    playwright, image = pytest.importorskip("playwright.sync_api"), pytest.importorskip("PIL.Image")
    cli(capsys, "train", "backend=cpu", "env.num_envs=8", "iterations=0", "run_dir=run")
    server = start("-m", "unilab", "play", "run", "backend=cpu", "port=0", "browser=false")
    try:
        url = next(found[1] for line in server.stdout if (found := re.search(r"viewer is at (\S+)\.", line)))
        sockets = psutil.Process(server.pid).net_connections()
        assert {x.laddr.ip for x in sockets if x.status == psutil.CONN_LISTEN} == {"127.0.0.1"}
        with playwright.sync_playwright() as driver:
            browser = driver.chromium.launch(executable_path=BROWSER, args=["--enable-unsafe-swiftshader"])
            page = browser.new_page(viewport={"width": 900, "height": 500})
            page.route(lambda address: not address.startswith(url), lambda route: route.abort())
            page.set_default_timeout(90_000)
            page.goto(url)
            page.get_by_text(re.compile(r"env 0, step [1-9]")).wait_for()
            page.get_by_role("button", name="Pause").click()
            page.get_by_role("button", name="Play").wait_for()
            page.get_by_role("button", name="Reset", exact=True).click()
            page.get_by_text("env 0, step 0").wait_for()
            page.get_by_label("Env", exact=True).fill("2")
            page.get_by_text("env 2, step 0").wait_for()
            scene = np.asarray(image.open(io.BytesIO(page.screenshot(path="viewer.png"))))[:, :550].astype(int)
            assert (scene[..., 0] > scene[..., 2] + 60).sum() > 30  # the orange pole
    finally:
        server.send_signal(signal.SIGINT)
        result = finish(server, timeout=30)
    assert result.returncode == 0, result.stderr
