"""SIGKILL at random moments. The long form is: pytest tests/cli/test_kills.py --kills 10"""

import json
import random
import signal
import time
from pathlib import Path

import pytest

from tests.deploy.sites import SITES, Deployed, weights
from tests.processes import Command

pytestmark = pytest.mark.slow


@pytest.fixture
def kills(request):
    return request.config.getoption("--kills")


def outcome(folder):
    summary = json.loads(Path(folder, "summary.json").read_text())
    return {name: t.tolist() for name, t in weights(folder).items()}, summary["metrics"], summary["bytes_by_kind"]


def rounds_done(folder):
    return max((int(path.name[6:]) for path in Path(folder).glob("checkpoints/round-*[0-9]")), default=0)


@pytest.mark.long
@pytest.mark.parametrize("case", ["action", "clustering"])
def test_a_simulation_resumes_to_the_unbroken_result(case, kills):
    rounds, rng = 5 * kills + 2, random.Random(case)
    deployed = Deployed(case, f"--trainer.rounds={rounds}", "--trainer.checkpoint_every=1")
    deployed.simulate()
    pace = json.loads(Path("simulated/summary.json").read_text())["seconds"] / rounds
    run = Command(".", "fit", *deployed.options, "--data.path=whole", "--trainer.run_dir=run", "--ckpt_path=last")
    for _ in range(kills):
        target = rounds_done("run") + rng.randint(0, 1)  # with 0, it may be killed while it starts
        run.until(lambda target=target: Path("run").exists() and rounds_done("run") >= target)
        time.sleep(rng.uniform(0, 1.5 * pace))
        run.kill()
        assert run.status() == -signal.SIGKILL
        run.start()
    assert run.status() == 0 and outcome("run") == outcome("simulated")


@pytest.mark.parametrize("case", ["action", "clustering"])
def test_real_sites_that_need_everyone_resume_to_the_unbroken_result(case, kills):
    if kills <= 2:
        pytest.skip("only in the long form, with --kills")
    rounds, rng = 3 * kills + 2, random.Random(case)
    deployed = Deployed(case, f"--trainer.rounds={rounds}")
    deployed.simulate()
    server, sites = deployed.serve("--quorum", 1), [deployed.join(site) for site in SITES]
    for _ in range(kills):
        target = rounds_done("server/run") + rng.randint(0, 1)
        server.until(lambda target=target: rounds_done("server/run") >= target)
        time.sleep(rng.uniform(0, 1))
        victim = rng.choice([server, server, *sites])
        victim.kill()
        assert victim.status() == -signal.SIGKILL
        victim.start()
    assert [command.status() for command in (server, *sites)] == [0] * 4
    assert outcome("server/run") == outcome("simulated")
