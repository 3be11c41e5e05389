"""Fitting the workers to a Ray cluster's CPUs."""

import pytest

from gradcast.errors import InputError
from gradcast.training.executor import RayPlan, plan_ray_actors


@pytest.mark.parametrize(
    ("node_cpus", "job_count", "thread_count", "expected"),
    [
        ([8, 8], 3, 4, RayPlan(3, 4, 4)),
        ([4], 8, 2, RayPlan(2, 2, 2)),
        ([6, 6, 0], 3, 4, RayPlan(2, 4, 4)),  # an actor cannot span nodes
        ([2, 2], 2, 16, RayPlan(2, 2, 2)),
        ([4], 1, 4, RayPlan(1, 4, 2)),  # the pool has two actors
        ([3, 1], 2, 3, RayPlan(1, 3, 1)),
    ],
)
def test_actors_fit_the_cluster(node_cpus, job_count, thread_count, expected):
    assert plan_ray_actors(node_cpus, job_count, thread_count) == expected


@pytest.mark.parametrize("node_cpus", [[0], [1]])
def test_cluster_without_cpus_for_two_actors_is_rejected(node_cpus):
    with pytest.raises(InputError, match="at least 2 CPUs"):
        plan_ray_actors(node_cpus, 1, 1)
