"""The models of the benchmark suites, compiled ahead of time and called from C."""

import pytest

from support import corpus, jit
from support.c_programs import ARM_CORES, RESET, Driver, jit_calls

pytestmark = jit.needs_jit


@corpus.each_model(corpus.names("quantized", "float", "small"))
def test_a_c_program_gives_the_bits_of_jit(name, tmp_path):
    driver, calls = Driver(corpus.path(name), tmp_path), jit_calls(corpus.path(name))
    driver.assert_same_bits([*calls, RESET, *calls])
    driver.assert_same_bits(calls, threads=3)


@pytest.mark.parametrize("core", ARM_CORES)
@corpus.each_model(
    ["mlperf_vww_int8", "mlperf_kws_hybrid", "dtln_stage1_f32", "microwakeword_vad_streaming_int8"]
)
def test_so_does_one_on_arm(name, core, tmp_path):
    driver = Driver(corpus.path(name), tmp_path, cpu=core, core=core)
    with jit.on_target(driver.made.cpu):
        calls = jit_calls(corpus.path(name))
    driver.assert_same_bits(calls, threads=2)
