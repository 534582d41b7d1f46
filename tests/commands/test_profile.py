import json
import re

from sdm_jax.main import main
from sdm_jax.performance import profiling
from tests.helpers import HALF_MODEL, flags

MODEL = {"fusion", "head"} | {
    f"{role} {part}" for role in ("primary", "residual") for part in ("keys", "scan", "predictor")
}
HALF = {"fusion", "joint keys", "joint scan", "primary predictor", "residual predictor", "head"}


def test_a_runs_trace_is_summed_by_stage(tmp_path, capsys, refusal):
    common = ["--config=smoke", f"--workdir={tmp_path}/my run"]
    overrides = {"data.root": tmp_path / "data", "profile_steps": "5,7", "data.feed": "frames"}
    overrides |= {"data.synthetic.clips": 8, "data.synthetic.validation_clips": 0}
    assert main([*common, *flags(HALF_MODEL | overrides)]) == 0
    capsys.readouterr()
    assert main(["profile", *common, "--json"]) == 0
    figures = json.loads(capsys.readouterr().out)
    stages = figures["stages"]
    assert figures["steps"] == 3 and figures["data_wait"] > 0
    assert {name for name, x in stages.items() if x["flops_per_clip"]} == HALF | {"backbone"}
    assert all(stages[name]["seconds"] > 0 for name in HALF | {"backbone", "loss", "optimiser"})

    assert figures["idle"] > 0
    assert 0 <= figures["unattributed"] < sum(x["seconds"] for x in stages.values())

    (path,) = (tmp_path / "my run").rglob("*.xplane.pb")
    path.write_bytes(path.read_bytes()[:1000])
    assert "Trace again" in refusal("profile", *common)


def test_without_a_trace_random_clips_are_used(tmp_path, capsys):
    assert main(["profile", "--config=smoke", f"--workdir={tmp_path}/my run"]) == 0
    said = capsys.readouterr().out
    counted = re.findall(r"^([a-z ]+?)  +[\d.,]+ +\S+% +\S+ \w?FLOP", said, re.MULTILINE)
    assert set(counted) == MODEL | {"total"} and "no data read" in said
    seconds, _ = profiling.read_times(profiling.newest_trace(tmp_path / "my run/profile_random"))
    assert all(seconds[name] > 0 for name in MODEL)
    assert f"xprof --logdir '{tmp_path}/my run/profile_random'" in said
