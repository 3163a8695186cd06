"""A rank's process-wide set-up."""

import subprocess
import sys

FEW_DESCRIPTORS = """
import resource
from disagg.cluster.process import prepare_process
resource.setrlimit(resource.RLIMIT_NOFILE, (64, 512))
prepare_process({})
print(resource.getrlimit(resource.RLIMIT_NOFILE))
"""


def test_a_rank_raises_the_limit_on_descriptors_that_its_ray_gave_it():
    limits = subprocess.check_output([sys.executable, "-c", FEW_DESCRIPTORS], text=True)
    assert limits == "(512, 512)\n"
