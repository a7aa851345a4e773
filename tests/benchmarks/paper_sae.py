"""Real training steps of the paper's SAE, AuxK included, against the memory estimate."""

import psutil
import torch

from scalpel_tools.run.estimate import sae_step_bytes
from scalpel_utils.cache import peak_gb
from scalpel_utils.settings import load_settings

TABLE = "scaling.csv"
D_MODEL = 2304  # Gemma-2-2b's


class LowRankNoise:
    """Tokens from few directions leave most latents dead, which is the costliest case."""

    def __init__(self, batch_size):
        self.a = torch.randn(batch_size, 2) @ torch.randn(2, D_MODEL)

    def __len__(self):
        return 3

    def batches(self, start=0):
        return iter([self.a] * (len(self) - start))


def measure(bench):
    plan = load_settings("paper-gemma").sae
    before = psutil.Process().memory_info().rss / 1e9
    stream = LowRankNoise(plan.batch_size)
    _, log = bench.train_sae(stream, plan, bench.run.dtype == torch.bfloat16)
    assert log[-1]["dead"] > 0.5 and log[-1]["fvu"] < float("inf")
    return [
        bench.growth("paper_sae", peak_gb() - before, sae_step_bytes(plan, D_MODEL) / 1e9, "GB")
    ]
