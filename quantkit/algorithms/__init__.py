"""Ways to choose a layer's codes and parameters, each written once for every format."""

from quantkit.algorithms.rtn import DataFree
from quantkit.method import Job, Method


def choose(job: Job) -> Method:
    """The method that the job's recipe names."""
    if job.recipe.method == "rtn":
        return DataFree(job)
    from quantkit.algorithms.calibrated import Calibrated  # quantising while loading has no use for it

    return Calibrated(job)
