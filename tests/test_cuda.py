"""What CUDA needs, as far as it can be shown without it, and the same on CUDA if it is present."""

import contextlib
import functools

import pytest
import torch
import zuko
from torch._subclasses import FakeTensorMode

import torchmc
from tests.checks import SCHOOLS, assert_mean, assert_moments, sample, standard_normal
from tests.exact import SIZE, random_flow
from tests.simulated import Unguarded, cuda_graphs
from tests.test_heavy_tails import tail_map
from tests.test_kernels import KERNELS
from torchmc import GHMC, WALNUTS
from torchmc.dynamics import DYNAMICS
from torchmc.execution import capture, ranks
from torchmc.kernels import Noise, Tuning, Unadjusted
from torchmc.model.density import Density
from torchmc.sampling import memory
from torchmc.trees import each, leaves
from torchmc_flows import Composed, Point, Radial, Tails

TICKING = [
    Unadjusted(),
    *(kind(dynamics) for kind in (GHMC, WALNUTS) for dynamics in DYNAMICS),
    *(kernel for kernel in KERNELS.values() if kernel.compiles),
]


def fake_tick(kernel, generator):
    """One tick through every map, on CUDA tensors that have no values to read."""
    tails = Composed(tail_map(Radial, generator), tail_map(Tails, generator))
    maps, (normals, uniforms) = Composed(random_flow(SIZE, generator), tails), kernel.noise_sizes(SIZE)
    with FakeTensorMode(), Unguarded(), torch.no_grad():
        blank = functools.partial(torch.empty, device="cuda", dtype=torch.float64)
        geometry = each(lambda t: blank(t.shape, dtype=t.dtype), maps)

        def target(latent):
            position, log_det = geometry.forward(latent)
            return Point(latent, log_det, position)

        tuning, noise = Tuning(blank(()), blank(())), Noise(blank(8, normals), blank(uniforms, 8))
        state = kernel.start(target(blank(8, SIZE)), tuning, noise)
        return {t.device.type for t in leaves(kernel.tick(state, target, tuning, noise))}


@pytest.mark.parametrize("kernel", TICKING, ids=str)
def test_a_tick_reads_no_value_and_makes_no_host_tensor(kernel, generator):
    assert fake_tick(kernel, generator) == {"cuda"}


@pytest.mark.parametrize("fault", [lambda step: step * float(step.sum()), lambda step: step * torch.ones(8)])
def test_fake_tensors_catch_both(fault, generator, monkeypatch):
    monkeypatch.setattr(GHMC, "jittered", lambda self, step, uniform: fault(step * uniform))
    with pytest.raises(RuntimeError):
        fake_tick(GHMC(), generator)


@pytest.fixture(params=["taped", *["cuda"] * torch.cuda.is_available()])
def graphs(request, monkeypatch):
    """The device to run on, and a list that grows with each replay."""
    replays, replayable = [], capture.replayable

    def counted(job, device):
        replay = replayable(job, device)
        return lambda: replays.append(None) or replay()

    monkeypatch.setattr(capture, "available", lambda device: True)
    monkeypatch.setattr(capture, "replayable", counted)
    with cuda_graphs() if request.param == "taped" else contextlib.nullcontext():
        yield "cpu" if request.param == "taped" else "cuda", replays


def test_replayed_ticks_follow_new_tuning_maps_and_arguments(graphs):
    def steps(compile):
        init, options = torch.zeros(3, device=device), {"chains": 16, "seed": 0, "progress": False}
        sampler = torchmc.Sampler(
            lambda x, s: (x * s - x.exp()).sum(), init, args=init + 1, compile=compile, **options
        )
        return torch.stack([sampler.step(init + 1 + shape / 10) for shape in range(20)])

    device, replays = graphs
    plain = steps(compile=False)
    assert not replays
    torch.testing.assert_close(steps(compile="auto"), plain)
    assert len(replays) > 100


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_flow_trains_in_a_graph(graphs, monkeypatch, dtype):
    device, replays = graphs
    monkeypatch.setattr("torchmc.adaptation.elbo._ELBO_STEPS", 300)

    def banana(x):
        return standard_normal(x[0]) + standard_normal(x[1] - x[0] ** 2)

    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        flow = zuko.flows.MAF(2, transforms=1, hidden_features=[32], activation=torch.nn.ELU)
    result = sample(banana, torch.zeros(2, device=device, dtype=dtype), flow=flow)
    assert len(replays) > 300 and result.stats["step_size"].mean() > 0.6
    assert_mean(result.draws[..., 1] > result.draws[..., 0] ** 2, 0.5)


@pytest.mark.parametrize("fault", ["refused", "stale"])
def test_a_failed_capture_falls_back_to_plain_ticks(fault, monkeypatch):
    def faulty(job, device):
        if fault == "refused":
            raise RuntimeError("operation not permitted when stream is capturing")
        outcome = job()
        return lambda: outcome + 1

    plain = sample(**SCHOOLS).draws
    monkeypatch.setattr(capture, "available", lambda device: True)
    monkeypatch.setattr(capture, "replayable", faulty)
    with pytest.warns(torchmc.PerformanceWarning, match="without CUDA graphs") as caught:
        torch.testing.assert_close(sample(**SCHOOLS).draws, plain, rtol=0, atol=0)
    assert len(caught) == 1


def test_a_training_step_that_replays_wrongly_is_run_plainly(graphs, monkeypatch):
    def stale(job, device):
        replay = real(job, device)
        return (lambda: None) if job.__name__ == "train" else replay

    real, (device, _) = capture.replayable, graphs
    monkeypatch.setattr(capture, "replayable", stale)
    monkeypatch.setattr("torchmc.adaptation.elbo._ELBO_STEPS", 30)
    flow = zuko.flows.MAF(2, transforms=1, hidden_features=[8], activation=torch.nn.ELU)
    with pytest.warns(torchmc.PerformanceWarning, match="gives other weights"):
        assert_moments(sample(standard_normal, torch.zeros(2, device=device), flow=flow).draws, 0, 1)


@pytest.mark.parametrize("observed", [False, True])
def test_a_state_saved_on_cuda_loads_on_the_cpu(observed):
    def sampler(device, **options):
        rows = torch.zeros(3, device=device) if observed else None
        init = torch.zeros(2, device=device)
        return torchmc.Sampler(
            lambda x, *_: standard_normal(x), init, observations=rows, progress=False, **options
        )

    present = torch.cuda.is_available()
    first = sampler("cuda") if present else sampler("cpu", chains=None if observed else 256)
    shape, state = first.step().shape, first.state_dict()
    if not present:
        state["content"]["engine"]["generator"] = torch.arange(16, dtype=torch.uint8)  # A seed and an offset.
    copies = sampler("cpu"), sampler("cpu")
    for copy in copies:
        copy.load_state_dict(state)
    step, again = (copy.step() for copy in copies)
    assert step.shape == shape and torch.equal(step, again)
    assert_moments(copies[0].run().draws, 0, 1)


def test_loading_onto_a_missing_device_blames_the_device(tmp_path):
    sample(standard_normal, torch.zeros(2)).save(tmp_path / "result.pt")
    with pytest.raises(ValueError, match="device must be a device of this machine"):
        torchmc.Result.load(tmp_path / "result.pt", f"cuda:{torch.cuda.device_count()}")


@pytest.mark.parametrize(
    ("backends", "chains", "wire"),
    [
        ("cuda:nccl", "cuda:3", "cuda:3"),
        ("cuda:nccl", "cpu", "cuda:1"),
        ("cpu:gloo,cuda:nccl", "cuda:3", "cpu"),
        ("cpu:gloo,cuda:gloo", "cuda:3", "cpu"),
    ],
)
def test_ranks_send_from_a_device_that_their_backend_serves(backends, chains, wire, monkeypatch):
    monkeypatch.setattr(torch.distributed, "get_backend_config", lambda group: backends)
    monkeypatch.setattr(torch.accelerator, "current_device_index", lambda: 1)
    assert ranks._wire(None, torch.device(chains)) == torch.device(wire)


@pytest.mark.parametrize(
    ("size", "elements", "key", "chains"),
    [(144, 5e4, "graph", 2048), (26, 1e6, "graph", 512), (10**6, 1e7, "graph", 16), (2, 10, None, 16)],
)
def test_cuda_gets_thousands_of_chains_if_they_fit(size, elements, key, chains, monkeypatch):
    monkeypatch.setattr(memory, "_capacity", lambda device: 24e9)
    with FakeTensorMode():
        origin = torch.empty(size, device="cuda")
    assert memory.default_chains(origin, Density(None, key=key, elements=elements), 1) == chains


def test_thousands_of_chains_warm_up_as_a_few_and_are_right():
    result = sample(**SCHOOLS, chains=2048)
    assert result.gradient_evaluations["warmup"] < 60_000
    tails = (result.draws["tau"].log() < -1.402).double().mean()
    assert abs(tails - 0.05) < 0.006
