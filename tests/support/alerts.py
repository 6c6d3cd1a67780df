"""The shipped alert rules, evaluated by promtool on what a real broker has reported."""

import json
import subprocess
import tempfile
from pathlib import Path

PACKAGING = Path(__file__).parents[2] / "packaging"
RULES = PACKAGING / "prometheus-rules.yaml"
_MINUTES = 15


def promtool(*arguments):
    result = subprocess.run(["promtool", *map(str, arguments)], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def _series(sample):
    labels = sample.labels | {"job": "leveret", "instance": "broker"}
    return sample.name + "{" + ",".join(f"{k}={json.dumps(v)}" for k, v in labels.items()) + "}"


def assert_fires(samples, name):
    """Whatever else does."""
    assert_alerts(samples, name, among=name)


def assert_alerts(samples, *names, among=".+"):
    """Exactly these fire if the broker stays for a quarter of an hour as it was scraped.

    Its counters rise evenly from zero meanwhile, and its messages grow older.
    """
    inputs = [{"series": 'up{job="leveret",instance="broker"}', "values": f"1+0x{_MINUTES}"}]
    for sample in samples:
        first, step = sample.value, 0
        if sample.name.endswith("_total"):
            first, step = 0, sample.value / _MINUTES
        elif sample.name.endswith("_age_seconds") and sample.value:
            step = 60
        inputs.append({"series": _series(sample), "values": f"{first:f}+{step:f}x{_MINUTES}"})
    firing = {
        "expr": f'group by (alertname) (ALERTS{{alertstate="firing", alertname=~"{among}"}})',
        "eval_time": f"{_MINUTES}m",
        "exp_samples": [{"labels": f'{{alertname="{name}"}}', "value": 1} for name in names],
    }
    test = {"interval": "1m", "input_series": inputs, "promql_expr_test": [firing]}
    with tempfile.NamedTemporaryFile("w", suffix=".yaml") as file:
        json.dump({"rule_files": [str(RULES)], "tests": [test]}, file)
        file.flush()
        promtool("test", "rules", file.name)
