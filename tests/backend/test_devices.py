"""Several devices, several processes, and programs for accelerators that are not here."""

import dataclasses
import os
import re
import socket
import subprocess
import sys
import types
from typing import Any, NamedTuple

import jax
import numpy as np
import pytest

import rpb_jax
from rpb_jax import Loss, Posteriors, Recipe, RpbError, core, presets

# Private: no public name lowers the shell's step, or divides its work, for an absent accelerator.
from rpb_jax.backend.device_examples import DeviceExamples
from rpb_jax.backend.devices import Devices
from rpb_jax.backend.scoring import Scorer
from rpb_jax.networks import CNN, MLP, build_network
from rpb_jax.posteriors import Gaussian
from rpb_jax.training import GradientLearner, loop
from rpb_jax.training.descent import BatchSchedule
from rpb_jax.training.step import RecipeStep
from tests import manual
from tests.helpers import QUICK, QUICK_FLAGS, ROOT, blobs, finish, read_json, rpb, save_npz, spawn
from tests.sampling.cases import Arrays, first_output

FOUR_DEVICES = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "4"}
HAS_FOUR = "import jax\nassert jax.device_count() == 4"
# `verify` allows for ties, but measuring again must give the very same counts.
SAME_COUNTS = """
import rpb_jax
run = rpb_jax.load_run({workdir!r})
again, stored = run.measure({data!r}), run.evidence
assert [stage.counts for stage in again.stages] == [stage.counts for stage in stored.stages]
assert (again.confusions, again.mean_network) == (stored.confusions, stored.mean_network)
"""


def assert_same_training(workdir, other):
    for one, two in zip(
        *(read_json(w / "certificate.json")["stages"] for w in (workdir, other)), strict=True
    ):
        assert one["kl"] == pytest.approx(two["kl"], rel=1e-3)
        assert one["bound"] == pytest.approx(two["bound"], abs=0.01)


@pytest.mark.slow
def test_four_devices_measure_the_same_counts(finished_run, data_file):
    verify = ("verify", f"--workdir={finished_run}", f"--dataset={data_file}")
    prelude = HAS_FOUR + SAME_COUNTS.format(workdir=str(finished_run), data=data_file)
    finish(spawn(*verify, prelude=prelude, env=FOUR_DEVICES))


@pytest.mark.slow
def test_four_devices_train_a_convolutional_network_like_one(tmp_path):
    x, y = blobs(120)
    images = save_npz(tmp_path / "images.npz", np.tile(x.reshape(-1, 2, 2, 1), (1, 5, 5, 1)), y)
    train = (
        "train",
        f"--dataset={images}",
        "--model=cnn",
        "--stages=2",
        "--epochs=2",
        "--batch_size=30",
        "--optimizer=sgd",
    )
    process = spawn(*train, f"--workdir={tmp_path / 'four'}", prelude=HAS_FOUR, env=FOUR_DEVICES)
    assert rpb(*train, f"--workdir={tmp_path / 'one'}") == 0
    finish(process)
    assert_same_training(tmp_path / "four", tmp_path / "one")


def free_port():
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        return free.getsockname()[1]


def train_in_two_processes(tmp_path, data_file):
    """The manual's command. Each has its own directory and compilation cache, as on two hosts."""
    address = f"127.0.0.1:{free_port()}"
    [command] = manual.commands(run_by="run in two processes")
    together = [word.replace("HOST:PORT", address) for word in command[1:]]
    processes = [
        spawn(
            *together,
            # Of two equal flags the last counts.
            f"--dataset={data_file}",
            f"--workdir={tmp_path / str(i)}",
            f"--process_id={i}",
            *QUICK_FLAGS,
            env={"JAX_PLATFORMS": "cpu", "JAX_COMPILATION_CACHE_DIR": str(tmp_path / f"cache{i}")},
        )
        for i in range(2)
    ]
    try:
        return [finish(process)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()


@pytest.mark.slow
def test_two_processes_train_and_resume_together_and_only_the_first_writes(
    tmp_path, data_file, finished_run
):
    outputs = train_in_two_processes(tmp_path, data_file)
    assert ["96.5% confidence" in output for output in outputs] == [True, False]
    assert not (tmp_path / "1").exists()
    workdir = tmp_path / "0"
    rpb_jax.verify(workdir, data_file)
    assert_same_training(workdir, finished_run)

    certificate = read_json(workdir / "certificate.json")
    for name in ("certificate.json", "evidence.json", "posteriors/stage_3.npz"):
        (workdir / name).unlink()
    train_in_two_processes(tmp_path, data_file)
    assert read_json(workdir / "certificate.json")["stages"] == certificate["stages"]


# Stage 1 is one call, and reports after its checkpoint.
SIGTERM_IN_STAGE_2 = """
import os, signal, rpb_jax
train, signals = rpb_jax.train, [signal.SIGTERM]
def terminate(now):
    if now.stage == 1 and signals:
        os.kill(os.getpid(), signals.pop())
rpb_jax.train = lambda *data, **settings: train(*data, **settings | {"progress": terminate})
"""


@pytest.mark.slow
def test_sigterm_to_one_of_slurms_tasks_saves_the_work_and_stops_all(
    tmp_path, data_file, finished_run
):
    train = ("train", f"--dataset={data_file}", *QUICK_FLAGS)
    port = free_port()
    step = {"SLURM_JOB_ID": "1", "SLURM_STEP_NODELIST": "127.0.0.1", "SLURM_NTASKS": "2"}
    step |= {"JAX_COORDINATOR_PORT": str(port), "JAX_COORDINATOR_BIND_ADDRESS": f"127.0.0.1:{port}"}
    processes = [
        spawn(
            *train,
            f"--workdir={tmp_path / str(i)}",
            "--cluster=slurm",
            prelude=SIGTERM_IN_STAGE_2 * i,
            env=step | {"JAX_PLATFORMS": "cpu", "SLURM_PROCID": str(i), "SLURM_LOCALID": str(i)},
        )
        for i in range(2)
    ]
    try:
        for process in processes:
            finish(process, status=143)
    finally:
        for process in processes:
            process.kill()
    with np.load(tmp_path / "0" / "checkpoint.npz") as checkpoint:
        assert "stage_2/0" in checkpoint
    assert not (tmp_path / "1").exists()
    assert rpb(*train, f"--workdir={tmp_path / '0'}") == 0
    assert_same_training(tmp_path / "0", finished_run)


@pytest.mark.slow
def test_on_eight_devices():
    """Runs the two checks below in a process that has the devices."""
    command = [sys.executable, "-m", "pytest", __file__, "-q", "-o", "python_functions=check_*"]
    command += ["-p", "no:cacheprovider"]
    env = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "8"}
    subprocess.run(command, check=True, cwd=ROOT, env=env)


class DeviceNumber(NamedTuple):
    """A posterior whose draw is the number of the device that makes it."""

    mean: Any

    def sample(self, key):
        number = jax.lax.axis_index("examples")
        return jax.tree.map(lambda leaf: number + 0 * leaf, self.mean)


def check_balance():
    network = build_network(jax.random.key(0), MLP(2, ()), (1,), 2)
    for devices in (Devices.all(), Accelerator(Devices.all().mesh)):
        scorer = Scorer(network, devices)
        feed = DeviceExamples(Arrays(np.zeros((scorer.block, 1), np.float32)), devices)
        for n in (scorer.block, 8192):
            work = jax.random.key(0), DeviceNumber(network.mean), feed, range(n), first_output
            assert np.bincount(scorer.score_once(*work).astype(int)).tolist() == [n // 8] * 8


def check_explicit_axes():
    x, y = blobs(64)
    key = jax.random.key(0)
    mesh = jax.make_mesh((8,), ("batch",))
    with jax.set_mesh(mesh):
        run = rpb_jax.train(blobs(), **QUICK)
        assert np.mean(run.predict(key, x) == y) > 0.8


@pytest.mark.slow
@pytest.mark.parametrize("processes", [1, 2])
def test_several_processes_compile_without_their_call_stacks(monkeypatch, finished_run, processes):
    def names_this_file():
        program = jax.jit(lambda x: x + 1).lower(np.float32(0))
        return "test_devices.py" in program.as_text(debug_info=True)

    class Witness(NamedTuple):
        """A posterior that looks around while it is compiled."""

        mean: Any

        def sample(self, key):
            seen.add(names_this_file())
            return self.mean

    run = rpb_jax.load_run(finished_run)
    seen = set()
    stages = [Witness(stage.mean) for stage in run.posteriors.stages]
    run = dataclasses.replace(run, posteriors=Posteriors.from_outside(stages, kept_to_plan=True))
    monkeypatch.setattr(jax, "process_count", lambda: processes)
    run.predict(jax.random.key(0), blobs(20)[0])
    assert seen == {processes == 1}
    assert names_this_file()


@dataclasses.dataclass(frozen=True)
class Accelerator(Devices):
    platform = "tpu"


def lower_function(function, *arguments):
    text = jax.export.export(jax.jit(function), platforms=["tpu", "cuda"])(*arguments).mlir_module()
    assert "f64" not in text
    assert "callback" not in text
    return text


@pytest.fixture(scope="module")
def network():
    return build_network(jax.random.key(0), CNN(3, (2,), 3, hidden=5), (16, 16, 1), 3)


def lower_training(network, recipe):
    devices = Accelerator(Devices.all().mesh)
    step = RecipeStep.of(network, recipe, Loss.named("zero_one"), devices, point=False)
    prior = Gaussian.around(network.mean, 0.1)
    state = jax.eval_shape(RecipeStep.init, step, prior, core.Goal(100, 10))
    pool = np.zeros((50, 16, 16, 1), np.float32), np.zeros(50, np.int32)
    schedule = BatchSchedule(
        np.zeros((4, 8), np.int32), np.ones((4, 8), np.float32), np.ones((4, 8), np.float32)
    )
    return lower_function(
        lambda state: jax.jit(loop.run_steps)(
            state, np.zeros(2, np.uint32), step, prior, pool, schedule, 4
        ),
        state,
    )


def products_in(text):
    return re.findall(r"stablehlo\.(?:dot_general|convolution).*", text)


@pytest.mark.parametrize("preset", ["fast", "tight", "paper", "neurips"])
def test_training_lowers_for_tpu_and_cuda(network, preset):
    recipe = getattr(presets, preset)(presets.Problem(n=1000, input_shape=(16, 16, 1))).recipe
    # XLA's own, not the CPU's.
    assert "stablehlo.convolution" in lower_training(network, recipe)


@pytest.mark.parametrize("bfloat16", [True, False])
def test_bfloat16_reaches_every_product_of_a_step(network, bfloat16):
    products = products_in(lower_training(network, Recipe(bfloat16=bfloat16)))
    # The KL sums each array by a product with a vector, in full precision.
    products = [p for p in products if not re.search(r"HIGHEST.*, tensor<\d+xf32>\) ->", p)]
    assert len(products) > 10
    assert {"bf16" in product for product in products} == {bfloat16}


def test_measuring_lowers_for_tpu_and_cuda_in_full_precision(network, monkeypatch):
    def measure(x):
        key = jax.random.key(0)
        gaussian = Gaussian.around(network.mean, 0.1)
        return core.measure_stage(key, network, gaussian, None, x, np.zeros(8, np.int32), start=0)

    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")
    text = lower_function(measure, np.zeros((8, 16, 16, 1), np.float32))
    products = products_in(text)
    assert len(products) >= 5
    assert "stablehlo.convolution" not in text  # It would have a group for each example.
    assert all("HIGHEST" in product for product in products)


@pytest.mark.parametrize("capability", ["7.5", "8.0", "10.0", "gfx90a"])
def test_bfloat16_is_refused_before_ampere(network, capability, monkeypatch):
    card = types.SimpleNamespace(compute_capability=capability, device_kind="Tesla T4")
    monkeypatch.setattr(jax.sharding.Mesh, "local_devices", property(lambda mesh: [card]))
    learner = GradientLearner(network, Recipe(bfloat16=True))
    if capability == "7.5":
        with pytest.raises(RpbError, match=r"Ampere.*Tesla T4"):
            learner.check()
    else:
        learner.check()


@pytest.mark.slow
@pytest.mark.skipif(jax.default_backend() != "cpu", reason="needs a machine without a GPU")
@pytest.mark.parametrize("command", ["train", "update", "certify", "predict", "verify"])
def test_a_missing_platform_is_named_before_any_file_is_read(command, tmp_path):
    flags = [f"--workdir={tmp_path / 'run'}", "--dataset=absent.csv"]
    if command == "predict":
        flags += [f"--output={tmp_path / 'out.csv'}"]
    done = subprocess.run(
        [sys.executable, "-m", "rpb_jax", command, *flags],
        env=os.environ | {"JAX_PLATFORMS": "cuda"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 1 and "JAX_PLATFORMS=cuda" in done.stderr
    assert "Traceback" not in done.stderr and not any(tmp_path.iterdir())
