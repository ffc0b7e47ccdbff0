"""Detection on this processor. `.ci/arm` checks it on the emulated boards."""

import sys
from pathlib import Path

import pytest

from litelower_lowering.backends.jit import processor, targets

KERNEL_NAMES = {
    "avx512vnni": "avx512_vnni",
    "avx512bf16": "avx512_bf16",
    "avxvnni": "avx_vnni",
    "neon": "asimd",
    "dotprod": "asimddp",
}


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc/cpuinfo")
def test_the_features_are_those_that_the_kernel_lists():
    listed = set(Path("/proc/cpuinfo").read_text().split())
    needed = {feature for target in targets.TARGETS for feature in target.features}
    assert processor.features() & needed == {f for f in needed if KERNEL_NAMES.get(f, f) in listed}


def test_every_feature_of_an_arm_row_can_be_detected():
    rows = [target for target in targets.TARGETS if target.architecture == "aarch64"]
    assert {feature for row in rows for feature in row.features} <= processor.ARM_FEATURES.keys()


def test_a_core_names_one_row():
    names = [name for target in targets.TARGETS for name in (target.name, *target.cores)]
    assert len(names) == len(set(names))
