"""The report, as a browser shows it, and `compare`."""

import os
import re
import shlex
import shutil
from pathlib import Path

import pytest
from selenium import webdriver
from support import (
    answers,
    command,
    end,
    free_port,
    history,
    journal,
    result_of,
    run,
    scripted,
    search,
    start,
    sweep,
    wait_until,
)
from tracking import runs_of

import orchestration

NASTY = "</script><img src=x onerror=document.title=1><a href='x'>b</a>&amp;{{7*7}}"
QUIET = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-component-update"
)


@pytest.fixture(scope="module")
def browser(offline_environment):
    program, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (program and driver):
        pytest.skip("chromium and chromedriver aren't on the PATH")
    options = webdriver.ChromeOptions()
    options.binary_location = program
    for argument in [*QUIET.split(), "--disable-sync", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]:
        options.add_argument(argument)
    if os.geteuid() == 0:
        options.add_argument("--no-sandbox")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as chrome:
        yield chrome


def opened(browser, folder):
    """Each chart's traces, by its title."""
    browser.get(Path(orchestration.report(folder)).as_uri())
    wait_until(lambda: browser.execute_script("return document.body.dataset.drawn"), 30)
    assert browser.get_log("browser") == []
    assert browser.execute_script("return performance.getEntriesByType('resource').length") == 0
    charts = "[...document.querySelectorAll('.plot')].map(p => [p.previousElementSibling.textContent, p.data])"
    return dict(browser.execute_script(f"return {charts}"))


def texts(browser, selector):
    return browser.execute_script(
        "return [...document.querySelectorAll(arguments[0])].map(e => e.textContent)", selector
    )


@pytest.mark.slow
def test_the_report_shows_what_the_sweep_found_and_its_command_reproduces_the_winner(toy, browser):
    overrides = scripted(
        [2, 1],
        {"uniform": [1, 2]},
        trials=40,
        algorithm="random",
        start=[{"model.free.offset": 1.0, "model.fail_at": 9}],
    )
    overrides |= {"search.space.model.dropout": {"uniform": [0, 0.5]}, "search.space.model.fail_at": [9, 8, 7, 6, 1]}
    overrides["model.free"] |= {"luck": 0.001}
    result = sweep(toy, overrides | {"replicates.seeds": 2, "mlflow.enabled": True})
    charts = opened(browser, "toy")

    best = result.best
    low, high = best.intervals["val/loss"]
    assert texts(browser, "tbody tr:first-child td")[:4] == [
        str(best.trial),
        "finished",
        f"{best.metrics['val/loss']:.4g}",
        f"{low:.4g} to {high:.4g}",
    ]
    assert charts["val/loss"][-1]["y"] == pytest.approx([best.metrics["val/loss"] + 1, best.metrics["val/loss"]])
    assert charts["Best score against time"][-1]["y"][-1] == pytest.approx(best.metrics["val/loss"])
    assert charts["Parameter importance"][0]["y"][0] == "model.free.offset"
    assert charts["Parallel coordinates"][-1]["y"][0] == 0
    assert len(charts["Workers"][0]["x"]) > 0
    assert any("model.free.offset, 1, is at the lower edge" in line for line in texts(browser, ".warning"))
    [failure] = texts(browser, ".failure")
    assert f"{result.trials.failed} \N{MULTIPLICATION SIGN} ValueError: the user's own mistake" in failure
    client, parent, _ = runs_of(result)
    uploaded = Path(client.download_artifacts(parent.info.run_id, "report.html", "."))
    assert uploaded.read_bytes() == Path(result.folder, "report.html").read_bytes()

    again = result_of(*shlex.split(texts(browser, "#command")[0])[1:], "--local", "mlflow.enabled=false")
    assert history(again, 0, 1) == history(result, best.trial, 1)


@pytest.mark.slow
def test_the_link_that_ui_prints_shows_the_runs(toy, browser):
    result, port = run(toy, {"trainer.steps": 1}), free_port()
    server = start("ui", "toy", "--port", port)
    try:
        link = re.fullmatch(r"Open (\S+)\n", server.stdout.readline())[1]
        wait_until(lambda: answers(f"http://127.0.0.1:{port}/health"))
        browser.get(link)
        wait_until(lambda: Path(result.folder).name in texts(browser, "a"))
        assert "Choose another --port" in command("ui", "toy", "--port", port, status=2).stderr
    finally:
        browser.get("about:blank")
        browser.get_log("browser")
        end(server)


@pytest.mark.slow
def test_users_text_stays_text(browser):
    Path("table.csv").write_text("a,kind\n" + "".join(f'{row},"{NASTY if row % 2 else "b"}"\n' for row in range(40)))
    Path("nasty.yaml").write_text("trainable: tabular\ndata: {path: table.csv, target: kind}\nmlflow: {enabled: false}")
    overrides = {"name": "<b>&amp;{{7*7}}", "tags.note": NASTY, "trainer.epochs": 1}
    result = sweep("nasty.yaml", overrides | search({"data.features": [["a"], ["a", NASTY], ["a", "kind"]]}))
    charts = opened(browser, result.folder)

    assert browser.title == "<b>&amp;{{7*7}}"
    assert texts(browser, "img, .plot a, h1 b") == []
    assert NASTY in texts(browser, ".xtick text")
    assert NASTY in texts(browser, ".failure pre")[0]
    assert sum(map(sum, charts["Confusion matrix"][0]["z"])) == 8


@pytest.mark.slow
def test_other_kinds_of_experiment_have_their_charts(toy, browser):
    rates = {"optimizer.lr": {"loguniform": [1e-4, 1e-1]}, "model.width": [2, 8]}
    overrides = search(rates, trials=4, scheduler="pbt") | {"objective": ["val/loss", "parameter_count"]}
    assert {"Pareto front", "optimizer.lr over time"} <= set(opened(browser, sweep(toy, overrides).folder))
    assert "optimizer.lr over time" in texts(browser, ".third h3")
    assert "1e-3" in texts(browser, ".third .ytick text")
    assert "train/loss" in opened(browser, run(toy, {"replicates.seeds": 2}).folder)
    opened(browser, run(toy, {"model.fail_at": 0}).folder)
    assert "No trial has been validated yet." in texts(browser, ".warning")


@pytest.mark.slow
def test_the_report_works_during_a_sweep_and_reading_a_folder_runs_none_of_its_code(toy, browser):
    with start("sweep", toy, "--local", "model.pause=0.02", "search.space.seed={int: [0, 999]}") as sweeping:
        wait_until(lambda: any("ended" in event for event in journal()))
        next(Path("runs").glob("*/*/code/toy.py")).write_text(f"open({str(Path('sprung').absolute())!r}, 'w')")
        opened(browser, "toy")
        sweeping.kill()
    assert texts(browser, ".state") == ["running"]
    for arguments in (["status", "toy"], ["list"], ["compare", "toy", "toy"], ["report", "toy", "--out", "copy.html"]):
        command(*arguments)
    assert not Path("sprung").exists()


def test_compare_shows_what_differs_and_warns_of_other_splits(sequences):
    first = run(sequences, {"replicates.seeds": 3})
    sizes = sequences.parent / "nets/sizes.py"
    sizes.write_text(sizes.read_text().replace("8", "9"))
    frozen = run(sequences, {"replicates.seeds": 3, "optimizer.lr": 0})
    reshuffled = run(sequences, {"data.split_seed": 1})

    found = orchestration.compare(first.folder, frozen.folder)
    assert (found.settings, found.data, list(found.code)) == ({"optimizer.lr": (0.5, 0)}, {}, ["nets/sizes.py"])
    assert found.same_splits
    assert "can't be told apart" in orchestration.compare(first.folder, first.folder).verdict
    shown = command("compare", first.folder, reshuffled.folder).stdout
    assert all(
        part in shown for part in ("data.split_seed", "+++ B/nets/sizes.py", "Warning: the data or its splits differ")
    )


def test_compare_names_the_better_only_when_replicates_show_it(toy):
    overrides = {key: value for key, value in scripted([0], []).items() if key != "search"}
    folders = [
        run(
            toy,
            overrides | {"replicates.seeds": 4, "model.free": overrides["model.free"] | {"offset": offset, "luck": 1}},
        ).folder
        for offset in (0, 0.1, 9)
    ]
    assert "can't be told apart" in orchestration.compare(*folders[:2]).verdict
    assert "B is better" in orchestration.compare(folders[2], folders[0]).verdict


def test_compare_leaves_out_the_defaults_of_a_search_that_only_one_side_has(toy):
    folders = run(toy, {"trainer.steps": 1}).folder, sweep(toy, {"trainer.steps": 1} | search({"seed": [0]})).folder
    differing = {"search.algorithm", "search.fuse", "search.space.seed.choice"}
    assert set(orchestration.compare(*folders).settings) == differing
