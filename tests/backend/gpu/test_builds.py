from datetime import UTC, datetime, timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvchat.backend.gpu.builds import (
    CUDA_MAY_LAG,
    Wanted,
    describe_build,
    plain_version,
    rank_builds,
)

EITHER = ["cuda", "vulkan"]


def build(version, name, day, depends=("libvulkan-loader >=1.4",)):
    built = datetime(2026, 1, 1, tzinfo=UTC) + timedelta(days=day)
    return describe_build(str(version), f"{name}_h0_0", built, depends)


OFFER = [
    build(6000, "cpu_mkl", 0, depends=()),
    build(7000, "cuda126", 50),
    build(9000, "cuda129", 190),
    build(9000, "cuda130", 190),
    build(9100, "cpu_mkl", 200),
    build(9200, "hip64", 210),
]


@pytest.mark.parametrize(
    ("wanted", "best"),
    [
        (Wanted(EITHER, driver=(13, 1), capabilities=[8.9]), "cuda130"),
        (Wanted(EITHER, driver=(12, 9), capabilities=[8.9]), "cuda129"),
        (Wanted(EITHER, driver=(13, 0), capabilities=[8.9, 6.1]), "cuda129"),
        (Wanted(EITHER, driver=(12, 4), capabilities=[8.9]), "cuda129"),
        (Wanted(EITHER, driver=(11, 8)), "cpu_mkl"),
        (Wanted(EITHER), "cpu_mkl"),
        (Wanted(["vulkan"], driver=(13, 0)), "cpu_mkl"),
        (Wanted(["cuda"], driver=(12, 0)), "cuda129"),
        (Wanted(EITHER, "7000", driver=(13, 0)), "cuda126"),
        (Wanted(["cuda"], "7000", driver=(13, 0), capabilities=[12.0]), None),
        (Wanted(["cuda"]), None),
        (Wanted(["vulkan"], "6000"), None),
    ],
)
def test_the_choice_of_build(wanted, best):
    names = [each.name.removesuffix("_h0_0") for each in rank_builds(OFFER, wanted)]
    assert next(iter(names), None) == best


def test_a_toolkit_that_is_no_newer_than_the_driver_is_preferred():
    offer = [build(9000, "cuda130", 0), build(9000, "cuda132", 0)]
    assert rank_builds(offer, Wanted(EITHER, driver=(13, 1)))[0].cuda == (13, 0)


@pytest.mark.parametrize("asked", [None, "1.0.0", "v1.0.0", "1!1.0.0"])
def test_releases_with_an_epoch_and_a_library_package_of_their_own(asked):
    offer = [*OFFER, build("1!1.0.0", "cpu_mkl", 300, depends=["libllama ==1!1.0.0 cpu_mkl_h0_0"])]
    best = rank_builds(offer, Wanted(["vulkan"], asked and plain_version(asked)))[0]
    assert (best.version, best.release, best.backend) == ("1!1.0.0", "1.0.0", "vulkan")


def test_a_rebuild_does_not_make_an_old_version_new():
    offer = [build(7000, "cuda126", 0), build(7000, "cuda129", 300), build(9000, "vulkan", 200)]
    assert rank_builds(offer, Wanted(EITHER, driver=(13, 0)))[0].backend == "vulkan"


@given(st.dictionaries(st.integers(0, 200), st.sampled_from(["cuda129", "vulkan"]), min_size=1))
def test_the_best_is_the_newest_of_its_kind_and_never_far_behind(kinds):
    offer = [build(day, name, day) for day, name in kinds.items()]
    best = rank_builds(offer, Wanted(EITHER, driver=(13, 0)))[0]
    assert best.built == max(each.built for each in offer if each.backend == best.backend)
    lag = max(each.built for each in offer) - best.built
    assert lag <= (CUDA_MAY_LAG if best.cuda else timedelta())
