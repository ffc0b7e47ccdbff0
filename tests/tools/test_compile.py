"""`compile`, as C programs use what it writes."""

import platform
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter, OpResolverType

import litelower
from litelower_lowering.backends.jit import processor, targets
from litelower_lowering.backends.jit.ahead.layout import THREAD_COUNTS
from support import c_programs, cli, jit, networks, oracle, small_models, whole_graphs
from support.c_programs import RESET, Driver, jit_calls
from support.transformers import Decoder

pytestmark = jit.needs_jit
on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="it emulates older x86 cores")

# All of these are in glibc, in musl and in Android 5.
C_LIBRARY = {
    *("calloc", "free", "getauxval", "getpid", "madvise", "memcpy", "memmove", "memset"),
    *("pthread_attr_destroy", "pthread_attr_init", "pthread_attr_setstacksize", "pthread_create"),
    *("pthread_join", "sched_getaffinity", "sched_yield", "snprintf"),
    *("sem_destroy", "sem_init", "sem_post", "sem_wait"),
}


def layers(kind="float32", size=48):
    net = networks.Network(0, kind, (1, size, size, 16))
    inner = net.conv(net.conv(net.input, 64), size=3, depthwise=True)
    return net.finish(net.conv(inner, 16, 3))


def lookup(name="rows"):
    b = litelower.Builder()
    table, rows = b.constant(np.arange(12.0).reshape(4, 3), "float32"), b.input([2], "int32")
    b.node("GATHER", [table, rows], [b.output([2, 3], name=name)], "GatherOptions")
    return b.build()


def symbols(made, *options):
    listing = subprocess.check_output([c_programs.tool("nm"), *options, made.path], text=True)
    return {line.split()[-1] for line in listing.splitlines()}


def run_c(made, source, *others, core=None, flags=()):
    prelude = "".join(f"#include <{name}.h>\n" for name in ("assert", "stdio", "stdlib", "string"))
    prelude += "".join(f'#include "{each.header}"\n' for each in (made, *others))
    executable = c_programs.program(made, prelude + source, *others, flags=flags)
    done = c_programs.execute(made, executable, core=core)
    assert done.returncode == 0, done.stderr
    return done.stdout.decode()


@pytest.mark.parametrize("kind", ["float32", "int8", "uint8"])
def test_every_number_of_threads_gives_the_bits_of_jit(kind, tmp_path):
    model = layers(kind)
    driver, calls = Driver(model, tmp_path, shared=kind == "int8"), jit_calls(model)
    for threads in (-1, 0, 5, 1000, *THREAD_COUNTS):
        driver.assert_same_bits(calls, threads)


@pytest.mark.parametrize("seed", range(24))
def test_generated_graphs_give_the_bits_of_jit(seed, tmp_path):
    graph = whole_graphs.random_graph(seed)
    try:
        run = litelower.load(graph.model, ["jit"], fallback=False)
    except litelower.ModelError:
        with pytest.raises(litelower.ModelError):
            litelower.compile(graph.model, tmp_path / "net.o")
        return
    calls = [(None, inputs, run(*inputs)) for inputs in graph.calls]
    Driver(graph.model, tmp_path).assert_same_bits([*calls, RESET, *calls], threads=1 + seed % 2)


@pytest.mark.parametrize("model", [small_models.recurrent, small_models.accumulator])
def test_state_starts_right_lasts_and_is_reset(model, tmp_path):
    calls = jit_calls(model(), range(3))
    Driver(model(), tmp_path).assert_same_bits([*calls, RESET, *calls])


def test_a_long_loop_goes_on_after_its_pauses(tmp_path):
    b = litelower.Builder()
    cond, body = b.subgraph(), b.subgraph()
    count, limit = cond.input([], "int32"), cond.input([], "int32")
    cond.node("LESS", [count, limit], [cond.output([], "bool")])
    count, limit = body.input([], "int32"), body.input([], "int32")
    body.node("ADD", [count, body.constant(1)], [body.output([], "int32")])
    body.graph.outputs += (limit,)
    inputs, outputs = ([make([], "int32") for _ in "ab"] for make in (b.input, b.output))
    indices = {"cond_subgraph_index": cond.index, "body_subgraph_index": body.index}
    b.node("WHILE", inputs, outputs, "WhileOptions", **indices)
    start, end = np.int32(0), np.int32(3_000_000)
    Driver(b.build(), tmp_path).assert_same_bits([(None, [start, end], [end, end])])


@pytest.mark.parametrize("weights", ["float32", "dynamic-int8", "blockwise-int4"])
def test_signatures_share_weights_and_a_cache_may_be_passed_back_in_place(weights, tmp_path):
    decoder = Decoder(weights=weights, slots=64)
    model = decoder.build()
    run, driver = litelower.load(model, ["jit"], fallback=False), Driver(model, tmp_path)
    assert list(driver.made.functions.values()) == [None, *run.signatures]
    cache, start = decoder.empty_cache(), 0
    for key, length in decoder.lengths.items():
        function = run.signature(key)
        named = decoder.inputs(key, range(1, length + 1), start) | cache
        calls = [(key, [named[name] for name in function.inputs], results := function(**named))]
        places = {
            function.output_names.index(name): function.input_names.index(name) for name in cache
        }
        swapped = dict(zip(places, reversed(places.values()), strict=True))
        for sharing in (None, places, swapped):
            driver.assert_same_bits(calls * 2, 2, sharing)
        cache, start = {name: results[function.output_names.index(name)] for name in cache}, length


def test_a_cache_that_is_passed_back_is_not_copied(tmp_path):
    b, shape = litelower.Builder(), [8, 2**14]
    inputs = [b.input(shape), b.input([1, shape[1]]), b.input([2], "int32")]
    b.node("DYNAMIC_UPDATE_SLICE", inputs, [b.output(shape)])
    source = """#include <sys/mman.h>
    int main(void) {
      static float row[NET_INPUT1_LENGTH] = {7};
      float *cache = mmap(0, NET_INPUT0_BYTES, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
      mprotect(cache + 3 * NET_INPUT1_LENGTH, sizeof row, PROT_READ | PROT_WRITE);
      net_run(net_create(1), (const void *[]){cache, row, (int[]){3, 0}}, (void *[]){cache});
      printf("%g", cache[3 * NET_INPUT1_LENGTH]);
    }"""
    assert run_c(litelower.compile(b.build(), tmp_path / "net.o"), source) == "7"


def test_weights_are_stored_once_for_all_signatures(tmp_path):
    first = litelower.Builder()
    weights = small_models.noise(256, 256)
    for key, b in (("a", first), ("b", first.subgraph()), ("c", first.subgraph())):
        inputs = [b.input([1, 256]), b.constant(weights), None]
        b.node("FULLY_CONNECTED", inputs, [b.output([1, 256])], "FullyConnectedOptions")
        b.signature(key)
    assert litelower.compile(first.build(), tmp_path / "net.o").nbytes < 1.2 * weights.nbytes


def test_an_output_may_be_in_its_inputs_memory(tmp_path):
    Driver(model := layers(), tmp_path).assert_same_bits(jit_calls(model), sharing={0: 0})


@pytest.mark.parametrize("has_node", [True, False])
def test_odd_inputs_and_outputs(has_node, tmp_path):
    b = litelower.Builder()
    x, _, empty = b.input([2000]), b.input([3], "int64"), b.input([0, 2])
    b.graph.outputs += (x, b.constant([1, 2, 3]), empty)
    if has_node:
        b.node("NEG", [x], [y := b.output([2000])])
        b.graph.outputs += (y,)
    Driver(b.build(), tmp_path).assert_same_bits(jit_calls(b.build()))


def test_an_input_is_resized(tmp_path):
    model, shapes = small_models.dense(open_batch=True), [(7, 4)]
    calls = jit_calls(model, input_shapes=shapes)
    Driver(model, tmp_path, input_shapes=shapes).assert_same_bits(calls)
    oracle.assert_matches(
        calls[0][2][0][:1], oracle.run_litert(model, [[calls[0][1][0][:1]]])[0][0]
    )


def two_signatures(op="NEG"):
    """`first` is the main graph. `second` applies `op` to rows of an open length."""
    b = litelower.Builder()
    b.node("ABS", [b.input([3], name="x")], [b.output([3], name="y")])
    b.signature("first")
    other = b.subgraph()
    other.node(op, [other.input([2, -1], name="x")], [other.output([2, -1], name="y")])
    other.signature("second")
    return b


@pytest.mark.parametrize(
    ("options", "key"),
    [
        ({"input_shapes": {"second/x": (2, 5)}}, "second"),
        ({"input_shapes": [(2, 5)], "signature": "second"}, None),
    ],
)
def test_any_signature_can_be_resized(options, key, tmp_path, caplog):
    model, x = two_signatures().build(), np.arange(10, dtype=np.float32).reshape(2, 5)
    stock = Interpreter(
        model_content=model, experimental_op_resolver_type=OpResolverType.BUILTIN_REF
    )
    expected = stock.get_signature_runner("second")(x=x)["y"]
    Driver(model, tmp_path, **options).assert_same_bits([(key, [x], [expected])])
    assert "open sizes" not in caplog.text
    litelower.compile(model, tmp_path / "net.o")
    assert '"second/x" has open sizes, and is compiled as [2,1]' in caplog.text


def test_a_signature_that_cannot_be_compiled_can_be_left_out(tmp_path):
    (path := tmp_path / "model.tflite").write_bytes(two_signatures("RANDOM_UNIFORM").build())
    result = cli.litelower("compile", path, "-o", tmp_path / "net.o")
    assert result.exit_code == 1
    assert "--signature compiles one" in " ".join(result.stderr.split())
    result = cli.litelower("compile", path, "-o", tmp_path / "net.o", "--signature", "first")
    assert "net_run or net_run_first;" in result.stdout


def test_a_signature_with_a_stray_name_gets_no_function(tmp_path, caplog):
    b, x = two_signatures(), np.float32([-1, 2, -3])
    b.model.signatures[0].outputs["inner"] = b.constant([1.0], "float32")
    driver = Driver(b.build(), tmp_path)
    assert list(driver.made.functions) == ["net_run", "net_run_second"]
    assert "so it gets no function" in caplog.text
    driver.assert_same_bits([(None, [x], oracle.run_litert(b.build(), [[x]])[0])])


def test_a_fault_is_a_code_with_jits_message_and_the_handle_runs_on(tmp_path):
    model = lookup("100%s %n")
    run, good, bad = litelower.load(model, ["jit"]), np.int32([3, 0]), np.int32([1, -77])
    with pytest.raises(litelower.ModelError, match="-77") as fault:
        run(bad)
    calls = [(None, [rows], run(good)) for rows in (bad, good)]
    message, (rows,) = Driver(model, tmp_path).run(calls)
    assert message == f"1 {fault.value}"
    assert rows.tolist() == [[9, 10, 11], [0, 1, 2]]


def test_null_pointers_are_refused(tmp_path):
    source = """int main(void) {
      int rows[2] = {0}; void *model = net_create(1);
      assert(net_run(0, 0, 0) == NET_BAD_ARGUMENT && net_run(model, 0, 0) == NET_BAD_ARGUMENT);
      assert(net_run(model, (const void *[]){rows}, (void *[]){0}) == NET_BAD_ARGUMENT);
      puts(net_error(model));
      net_reset(0), net_destroy(0), net_destroy(model);
    }"""
    assert run_c(litelower.compile(lookup(), tmp_path / "net.o"), source) == "outputs[0] is NULL\n"


def test_two_models_link_and_each_thread_has_its_own_state(tmp_path):
    sums = litelower.compile(small_models.accumulator(), tmp_path / "sums.o")
    source = """#include <pthread.h>
    static void *work(void *step) {
      void *model = sums_create(2), *other = rows_create(1);
      float total, found[6];
      for (int i = 0; i < 20000; i++) {
        assert(!sums_run_add(model, (const void *[]){step}, (void *[]){&total}));
        assert(!rows_run(other, (const void *[]){(int[]){i % 4, 0}}, (void *[]){found}));
        assert(found[0] == i % 4 * 3);
      }
      sums_run_read(model, 0, (void *[]){step});
      return sums_destroy(model), rows_destroy(other), step;
    }
    int main(void) {
      pthread_t threads[3]; float steps[] = {1, 2, 3};
      for (int i = 0; i < 3; i++) pthread_create(threads + i, 0, work, steps + i);
      for (int i = 0; i < 3; i++) pthread_join(threads[i], 0), printf("%g ", steps[i]);
    }"""
    assert (
        run_c(sums, source, litelower.compile(lookup(), tmp_path / "rows.o"))
        == "20010 40010 60010 "
    )


@pytest.mark.skipif(c_programs.CORES < 2, reason="it needs a second core")
def test_workers_sleep_end_and_are_not_missed_after_a_fork(tmp_path):
    source = r"""#include <dirent.h>
    #include <sys/wait.h>
    #include <unistd.h>
    static float x[NET_INPUT0_LENGTH], y[NET_OUTPUT0_LENGTH];
    static int allocations;
    void *__real_calloc(size_t, size_t);
    void *__wrap_calloc(size_t a, size_t b) { return allocations++, __real_calloc(a, b); }
    static int threads_in(const char *states) {
      int count = 0; char path[300], state;
      DIR *tasks = opendir("/proc/self/task");
      for (struct dirent *task; (task = readdir(tasks));) {
        snprintf(path, sizeof path, "/proc/self/task/%s/stat", task->d_name);
        FILE *file = task->d_name[0] == '.' ? 0 : fopen(path, "r");
        if (!file) continue;
        count += fscanf(file, "%*d %*s %c", &state) == 1 && strchr(states, state);
        fclose(file);
      }
      return closedir(tasks), count;
    }
    int main(void) {
      void *model = net_create(2); int status;
      alarm(60);
      for (int i = 0; i < 3; i++) {
        assert(!net_run(model, (const void *[]){x}, (void *[]){y}));
        while (threads_in("S") != 1) usleep(1000);
      }
      assert(allocations == 1);
      if (!fork()) {
        status = net_run(model, (const void *[]){x}, (void *[]){y});
        net_destroy(model), _exit(status);
      }
      assert(wait(&status) > 0 && !status);
      net_destroy(model);
      while (threads_in("RSD") != 1) usleep(1000);
    }"""
    run_c(litelower.compile(layers(), tmp_path / "net.o"), source, flags=["-Wl,--wrap=calloc"])


def test_the_largest_frame_fits_the_stack_that_the_manual_gives(tmp_path):
    b = litelower.Builder()
    inputs = [b.input([1, 4096]), b.constant([1, 4096])]
    b.node("RFFT2D", inputs, [b.output([1, 2049], "complex64")])
    source = """#include <pthread.h>
    static float x[NET_INPUT0_LENGTH] = {2}, y[NET_OUTPUT0_LENGTH];
    static void *work(void *net) { return net_run(net, (const void *[]){x}, (void *[]){y}), net; }
    int main(void) {
      pthread_t thread; pthread_attr_t attributes;
      pthread_attr_init(&attributes), pthread_attr_setguardsize(&attributes, 1 << 20);
      assert(!pthread_attr_setstacksize(&attributes, 256 << 10));
      pthread_create(&thread, &attributes, work, net_create(1)), pthread_join(thread, 0);
      printf("%g", y[4096]);
    }"""
    assert run_c(litelower.compile(b.build(), tmp_path / "net.o"), source) == "2"


@pytest.mark.parametrize("system", ["linux", "android"])
@pytest.mark.parametrize("target", jit.NAMES)
def test_an_object_shows_only_its_functions_and_needs_only_the_c_library(target, system, tmp_path):
    made = litelower.compile(layers("int8", 8), tmp_path / "net.o", cpu=target, system=system)
    wanted = {f"net_{name}" for name in ("create", "run", "reset", "destroy", "error")}
    assert symbols(made, "--extern-only", "--defined-only") == wanted
    assert symbols(made, "--undefined-only") <= C_LIBRARY
    sections = subprocess.check_output([c_programs.tool("readelf"), "-SW", made.path], text=True)
    assert re.search(r"\.note\.GNU-stack +PROGBITS( +\w+){4} +0 ", sections)  # so not executable
    assert not re.search(r" \.(data|bss) ", sections)


def test_code_for_android_leaves_x18_alone(tmp_path):
    found = {}
    for system in ("linux", "android"):
        made = litelower.compile(layers(), tmp_path / "net.o", cpu="cortex-a76", system=system)
        command = [c_programs.tool("aarch64-linux-gnu-objdump"), "-d", made.path]
        found[system] = bool(re.search(r"\b[xw]18\b", subprocess.check_output(command, text=True)))
    assert found == {"linux": True, "android": False}


def test_the_check_knows_every_feature_that_a_row_may_use():
    for target in targets.TARGETS:
        known = (
            processor.X86_FEATURES if target.architecture == "x86_64" else processor.ARM_FEATURES
        )
        assert {*target.features, *processor.IMPLIED_FEATURES[target.cpu]} <= known.keys()


CREATES = (
    'int main(void) { void *m = net_create(2); puts(m ? "made" : net_error(m)); net_destroy(m); }'
)


@pytest.mark.parametrize(
    ("cpu", "core", "is_enough"),
    [
        *(
            pytest.param("avx2", core, False, marks=on_x86)
            for core in ("qemu64", "SandyBridge", "Haswell,-xsave", "Haswell,-movbe")
        ),
        pytest.param("avx2", "Haswell", True, marks=on_x86),
        pytest.param("avx2-vnni", "Haswell", False, marks=on_x86),
        pytest.param("avx512-vnni", "Haswell", False, marks=on_x86),
        ("cortex-a76", "cortex-a72", False),
        ("cortex-a76", "cortex-a76", True),
        ("cortex-a72", "cortex-a53", True),
        ("neon-i8mm", "cortex-a76", False),
        ("neon-i8mm", "max", True),
    ],
)
def test_create_gives_null_on_a_processor_without_the_instructions(cpu, core, is_enough, tmp_path):
    made = litelower.compile(small_models.dense(), tmp_path / "net.o", cpu=cpu)
    said = run_c(made, CREATES, core=core)
    assert said == "made\n" if is_enough else f"compiled for {made.cpu} (" in said


@pytest.mark.parametrize(
    "target", [t.name for t in targets.TARGETS if t.architecture == platform.machine()]
)
def test_create_agrees_with_jit_about_this_processor(target, tmp_path):
    said = run_c(litelower.compile(small_models.dense(), tmp_path / "net.o", cpu=target), CREATES)
    assert (said == "made\n") == (target in (each.name for each in targets.runnable_targets()))


@pytest.mark.parametrize(("kind", "system"), [("float32", "linux"), ("int8", "android")])
@pytest.mark.parametrize("core", c_programs.ARM_CORES)
def test_arm_objects_give_the_bits_of_jit_on_arm(core, kind, system, tmp_path):
    model = layers(kind, 20)
    driver = Driver(model, tmp_path, cpu=core, core=core, system=system, shared=system == "android")
    with jit.on_target(driver.made.cpu):
        calls = jit_calls(model)
    driver.assert_same_bits(calls, threads=2)


def test_the_header_describes_inputs_and_outputs_to_c_and_to_cpp(tmp_path):
    b, name = litelower.Builder(), 'a"b\\ */ ??/ \n é'
    x = b.input([2, 3], "int8", name=name, scale=0.1, zero_point=-5)
    b.input([2], "int8", scale=[0.5, 1e-13])
    b.node("DEQUANTIZE", [x], [b.output([2, 3])])
    for key in ("serving default", "serving-default", "*/"):
        b.signature(key)
    made = litelower.compile(b.build(), tmp_path / "net.o")
    assert len(made.functions) == 4
    source = """int main(void) {
      int shape[NET_INPUT0_RANK] = NET_INPUT0_SHAPE; float scales[] = NET_INPUT1_SCALES;
      NET_INPUT0_TYPE x[NET_INPUT0_LENGTH] = {0}; NET_OUTPUT0_TYPE y[NET_OUTPUT0_LENGTH];
      const void *inputs[NET_INPUT_COUNT] = {x, x}; void *outputs[NET_OUTPUT_COUNT] = {y};
      assert(sizeof y == NET_SERVING_DEFAULT_OUTPUT0_BYTES && scales[1] == 1e-13f);
      assert(net_run_serving_default(net_create(1), inputs, outputs) == NET_OK);
      assert(y[0] == NET_INPUT0_SCALE * (0 - NET_INPUT0_ZERO_POINT));
      printf("%d %d %g %s", shape[0], shape[1], y[0], NET_INPUT0_NAME);
    }"""
    assert run_c(made, source, flags=["-std=c99", "-pedantic"]) == f"2 3 0.5 {name}"
    command = [c_programs.tool("g++"), "-Wall", "-Werror", "main.c", "net.o", "-pthread"]
    subprocess.run(command, cwd=tmp_path, check=True)


@pytest.mark.parametrize(
    ("stem", "prefix"),
    [
        ("my-net.v2", "my_net_v2"),
        ("3d", "model_3d"),
        ("模型", "model"),
        ("pthread", "model_pthread"),
        ("sem", "model_sem"),
        ("_x y", "x_y"),
    ],
)
def test_any_stem_gives_names_that_link(stem, prefix, tmp_path):
    driver = Driver(model := small_models.dense(), tmp_path, name=stem)
    assert driver.made.prefix == prefix
    driver.assert_same_bits(jit_calls(model, [0]))


def test_macros_leave_those_of_the_c_library_alone(tmp_path):
    made = litelower.compile(small_models.dense(), tmp_path / "x.o")
    source = """#include <unistd.h>
    int main(void) { x_destroy(x_create(1)); printf("%d %d", X_OK, MODEL_X_OK); }"""
    assert run_c(made, source) == "1 0"


def test_the_example_of_the_manual_runs(tmp_path):
    cli.litelower("demo", "--save", tmp_path)
    made = litelower.compile(tmp_path / "digits.tflite", tmp_path / "net.o")
    page = (Path(__file__).parents[2] / "docs" / "compile.md").read_text()
    (source,) = re.findall(r"```c\n(.*?)```", page, re.DOTALL)
    run = litelower.load(tmp_path / "digits.tflite")
    (scores,) = run(*(np.zeros(value.shape, value.dtype) for value in run.inputs.values()))
    assert len(source.splitlines()) == 10
    assert float(run_c(made, source)) == pytest.approx(scores.flat[0], 1e-4)


def test_the_same_model_gives_the_same_files(tmp_path):
    contents = []
    for _ in range(2):
        made = litelower.compile(small_models.accumulator(), tmp_path / "net.o")
        contents.append((made.path.read_bytes(), made.header.read_bytes()))
    assert contents[0] == contents[1]


def strings():
    b = litelower.Builder()
    b.graph.outputs += (b.input([1], "string"),)
    return b.build()


@pytest.mark.parametrize(
    ("model", "said"),
    [
        (small_models.vocabulary, "error[not-delegated]"),
        (small_models.runtime_reshape, "error[not-delegated]: node 1 RESHAPE"),
        (strings, "C has no array for it"),
    ],
)
def test_a_model_that_jit_does_not_take_gets_diagnostics_and_no_file(model, said, tmp_path):
    (path := tmp_path / "model.tflite").write_bytes(model())
    result = cli.litelower("compile", path, "-o", tmp_path / "net.o")
    assert (result.exit_code, list(tmp_path.iterdir())) == (1, [path])
    assert said in result.stderr
    assert "allow fallback" not in result.stderr


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ("model.o -o model.o", "is an input"),
        ("other.h -o other.o", "is an input"),
        ("model.o -o mine.o", "was not written by litelower"),
        ("model.o -o folder.o", "Is a directory"),
        ("model.o -o nowhere/net.o", "No such file"),
        ("model.o -o net.h", "name it like net.o"),
        ("model.o -o net.o --cpu z80", "cortex-a76"),
        ("model.o -o net.o --input-shape nothing=1,4", "has no input"),
    ],
)
def test_bad_usage_changes_no_file(arguments, said, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    files = {"model.o": small_models.dense(), "other.h": small_models.dense(), "mine.h": b"int x;"}
    for name, content in files.items():
        Path(name).write_bytes(content)
    Path("folder.h").mkdir()
    result = cli.litelower("compile", *arguments.split())
    assert result.exit_code == 2
    assert said in result.stderr
    assert {p.name: p.read_bytes() for p in tmp_path.iterdir() if p.is_file()} == files
