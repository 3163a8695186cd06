import json
import subprocess
import sys

import pytest

from tests.support.service import user_environment


@pytest.mark.faults
def test_the_short_form(pytestconfig):
    command = [sys.executable, "benchmarks/chaos.py", "--requests", "200", "--faults", "5"]
    done = subprocess.run(
        command, cwd=pytestconfig.rootpath, env=user_environment(), capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    report = json.loads(done.stdout.removesuffix("passed\n"))
    assert (report["faults"], report["controller_kills"]) == ({"kill": 3, "freeze": 2}, 1)
    assert report["requests"] == {"completed": 180, "cancelled": 20}
