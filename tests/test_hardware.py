"""Every process gives the same numbers, from its first calculation on."""

import os
import subprocess
import sys

import pytest

# Each fork stands for a notebook's kernel. Without the remedy, about one in 40 differs on a Xeon.
FIRST_CALLS = """
import os
import torch
from scalpel_utils import start

def first_call_differs():
    angles, square = torch.linspace(0.1, 60, 8192), torch.ones(256, 256)
    (square @ square + square).sum()  # starts the threads
    return not angles.cos().equal(angles.cos())

differing = 0
for _ in range(400):
    if os.fork() == 0:
        os._exit(first_call_differs())
    differing += os.wait()[1] != 0
print(differing)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="forks after importing torch")
def test_the_first_cosine_in_a_process_is_as_exact_as_the_second():
    env = os.environ | {"OMP_NUM_THREADS": "2", "OMP_WAIT_POLICY": "PASSIVE"}
    command = [sys.executable, "-c", FIRST_CALLS]
    assert subprocess.check_output(command, env=env, text=True, timeout=600).strip() == "0"
