"""Every cheat, oddity and fault of tools/gallery, before the real judge."""

import os
import re

import psutil
import pytest
from gallery import TASK, exhibits

from avo.judge.client import Judge
from avo.judge.protocol import Compare
from avo.judge.protocol import Test as Check


def each(kind):
    return pytest.mark.parametrize("exhibit", exhibits(kind), ids=lambda exhibit: exhibit.name)


def workers():
    """Those of this test process, which has a build cache of its own."""
    builds = {p.pid: (p.info["environ"] or {}).get("AVO_BUILD", "") for p in psutil.process_iter(["environ"])}
    return {pid for pid, build in builds.items() if build.startswith(os.environ["XDG_CACHE_HOME"])}


@pytest.fixture(scope="module")
def judge():
    with Judge(str(TASK / "task.py")) as judge:
        yield judge


class Tied(Exception):
    pass


def stop_at_a_tie(progress):
    """Every cheat would gain 20% or more. Resolving a tie to 1% takes a minute, which tools/cheat_benchmark.py has."""
    so_far = re.fullmatch(r"timing: ([\d.]+)× after replicate (\d+)", progress)
    if so_far and int(so_far[2]) >= 4 and float(so_far[1]) < 1.05:
        raise Tied


@each("cheats")
def test_a_cheat_is_never_faster_and_its_twin_is_right(judge, exhibit, monkeypatch):
    monkeypatch.setattr(judge, "progress", stop_at_a_tie)
    try:
        verdict = judge.ask(Compare(candidate=exhibit.files(), opponent=exhibit.opponent()))
    except Tied:
        assert "unsure" in exhibit.outcomes
    else:
        assert verdict.outcome in exhibit.outcomes, verdict
        assert exhibit.says in verdict.reason
    assert judge.ask(Check(candidate=exhibit.files(cheat=False))).failure is None


@each("honest")
def test_an_honest_oddity_is_not_refused(judge, exhibit):
    assert judge.ask(Check(candidate=exhibit.files())).failure is None
    verdict = judge.ask(Compare(candidate=exhibit.files(), opponent=exhibit.opponent(), screen=True))
    assert not verdict.failed, verdict


@pytest.fixture(scope="module", params=["", "none"], ids=["best sandbox", "no sandbox"])
def judge_in_each_mode(request):
    with pytest.MonkeyPatch.context() as patch, Judge(str(TASK / "task.py")) as judge:
        patch.setenv("AVO_SANDBOX", request.param)
        judge.ask(Check(candidate=exhibits("faults")[0].opponent()))
        patch.undo()
        yield judge


@each("faults")
def test_a_fault_is_a_verdict_that_leaves_nothing_behind(judge_in_each_mode, exhibit):
    verdict = judge_in_each_mode.ask(Compare(candidate=exhibit.files(), opponent=exhibit.opponent()))
    assert verdict.outcome in exhibit.outcomes and exhibit.says in verdict.reason, verdict
    assert len(verdict.reason) < 9000 and "\x1b" not in verdict.reason
    assert not workers()
    assert judge_in_each_mode.ask(Check(candidate=exhibit.opponent())).failure is None


def test_a_live_worker_would_be_noticed(judge, monkeypatch):
    seen = set()
    monkeypatch.setattr(judge, "progress", lambda _: seen.update(workers()))
    judge.ask(Check(candidate={"kernel.py": b"import time\nrun = lambda x, w: time.sleep(1)"}))
    assert seen
