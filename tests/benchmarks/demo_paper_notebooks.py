"""demo's notebooks 00 to 06 from nothing, against release 049ca32's, and against their floor."""

import torch
from bench import ROOT, timed
from cold_run import RELEASE, cold_run, release_figures

from scalpel_tools.run.check import check
from scalpel_utils.products import linear

TABLE = "benchmarks.csv"
# IPython runs this at the start of each kernel. It counts the operations of all linear layers.
COUNTER = """
def count_operations():
    from scalpel_utils import products

    class Counts:
        cache_key, total = None, 0  # or each count would change the key of every cached step

    plain, counts = products.linear, Counts()

    def counted(x, weight, *rest):
        operations = 2 * x.numel() * len(weight)
        counts.total += operations
        return plain(x, weight, *rest)

    def save(_):
        with open({path!r}, "a") as file:
            print(counts.total, file=file)
        counts.total = 0

    products.linear = counted
    get_ipython().events.register("post_run_cell", save)


count_operations()
"""


def best_operations_a_second():
    """The most that this machine does in any large product, with nothing around it."""
    speeds = []
    for rows, inputs, outputs in [(1024, 576, 1536), (4096, 1536, 576), (2048, 2048, 2048)]:
        x, weight = torch.randn(rows, inputs), torch.randn(outputs, inputs)
        seconds = min(timed(linear, x, weight)[1] for _ in range(20))
        speeds.append(2 * rows * inputs * outputs / seconds)
    return max(speeds)


def measure(bench):
    theirs, folder = release_figures(bench), bench.folder / "now"
    counts, startup = folder / "operations", folder / "profile_default" / "startup"
    startup.mkdir(parents=True)
    (startup / "count.py").write_text(COUNTER.format(path=str(counts)), encoding="utf-8")
    ours = cold_run(ROOT, folder, IPYTHONDIR=str(folder))
    check(folder / "out")

    operations, speed = sum(map(int, counts.read_text().split())), best_operations_a_second()
    print(f"{operations / 1e12:.0f} TFLOP, and at best {speed / 1e9:.0f} GFLOP/s")
    task, peer = "demo_paper_notebooks", f"release {RELEASE}"
    floor = operations / speed / 60
    return [
        bench.speeds(task, peer, ours["minutes"], theirs["minutes"], "minutes", True),
        bench.speeds(task, "its matrix products alone", ours["minutes"], floor, "minutes", True),
        bench.speeds(f"{task}_memory", peer, ours["peak_gb"], theirs["peak_gb"], "peak GB", True),
    ]
